"""Small models, and loops over them."""

import math

import torch
from torch import nn
from torch.nn import functional

import exporter

# T has 145,920 weights in matrix products.
T = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "intermediate_size": 128,
    "vocab_size": 1000,
}
T_TOKEN = 875_520
T_PAIR = 1_536
PEAK = 1e12
JIT = hasattr(torch.jit, "script")  # torch 2.16 has no TorchScript


def t_flops(*lengths):
    return sum(T_TOKEN * length + T_PAIR * length * length // 2 for length in lengths)


def llama(model_type="llama", **overrides):
    from transformers import AutoConfig, AutoModelForCausalLM

    fields = {**T, "num_key_value_heads": 4, "head_dim": 16, "use_cache": False, **overrides}
    del fields["model_type"]
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **fields)).train()


def untabled_llama(**overrides):
    """T under a name that the formula table lacks, so that it is traced."""
    return llama("helium", **overrides)


def tokens(rows, width, vocabulary=1000):
    return torch.randint(3, vocabulary, (rows, width))


def mask_of(lengths, width, left=False):
    mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).long()
    return mask.flip(1) if left else mask


class SelfAttention(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.c_attn, self.c_proj, self.fused = nn.Linear(64, 192), nn.Linear(64, 64), fused

    def forward(self, hidden):
        query, key, value = (part.unflatten(-1, (4, 16)).transpose(1, 2) for part in self.c_attn(hidden).chunk(3, -1))
        if self.fused:
            mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        else:
            scores = query @ key.mT / 4
            mixed = (scores + torch.full_like(scores, -math.inf).triu(1)).softmax(-1) @ value
        return self.c_proj(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.ln_1, self.attn = nn.LayerNorm(64), SelfAttention(fused)
        self.mlp = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))

    def forward(self, hidden):
        hidden = hidden + self.attn(self.ln_1(hidden))
        return hidden + self.mlp(hidden)


class SmallGPT(nn.Module):
    """In nanoGPT's style: no config, positional inputs, a tied head, and (logits, loss) out."""

    def __init__(self, fused=True):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(1000, 64), nn.Embedding(256, 64)
        self.h = nn.ModuleList(Block(fused) for _ in range(2))
        self.lm_head = nn.Linear(64, 1000, bias=False)
        self.lm_head.weight = self.wte.weight

    def forward(self, idx, targets=None):
        hidden = self.wte(idx) + self.wpe(torch.arange(idx.shape[1]))
        for block in self.h:
            hidden = block(hidden)
        logits = self.lm_head(hidden)
        return logits, None if targets is None else functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def gpt_flops(*lengths):
    return sum(6 * (2 * 12 * 64 * 64 + 64_000) * length + T_PAIR * length * length // 2 for length in lengths)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.time = nn.Sequential(nn.Linear(1, 64), nn.SiLU(), nn.Linear(64, 16))
        self.first, self.down = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 16, 3, 2, 1, groups=2)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.up, self.last = nn.ConvTranspose2d(16, 8, 2, 2), nn.Conv2d(16, 3, 1)

    def forward(self, image, time):
        skip = self.first(image)
        low = self.down(skip) + self.time(time[:, None])[..., None, None]
        flat = low.flatten(2).mT
        low = low + self.attention(flat, flat, flat)[0].mT.reshape(low.shape)
        return self.last(torch.cat([self.up(low), skip], 1))


def module(forward, **parts):
    made = type("Own", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        made.add_module(name, part)
    return made


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))


MLP_SAMPLE = 4 * 16 * 32 + 6 * 32 * 4  # its input needs no gradient


def scalar(output):
    """A loss, from whatever a model returns."""
    if not isinstance(output, torch.Tensor):
        output = output[0]
    return output.float().square().mean()


class Loop:
    """A training loop under an agent. `step` returns how much each counter grew."""

    def __init__(self, model, bare=False, lr=1e-3, **options):
        self.model = model
        self.optimizer = torch.optim.SGD(model.parameters(), lr=lr)
        self.agent = exporter.start(None if bare else model, **{"peak_flops": PEAK, **options})

    def step(self, *args, **kwargs):
        return self.run(lambda: scalar(self.model(*args, **kwargs)).backward())

    def run(self, work):
        before = self.agent.snapshot()
        work()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return Growth(before, self.agent.snapshot())


class Growth:
    def __init__(self, before, after):
        assert not after.errors
        self._before, self.now = before, after
        self.source = after.info["flops_source"]

    def __getattr__(self, name):
        now = getattr(self.now, name)
        return None if now is None else now - (getattr(self._before, name) or 0)
