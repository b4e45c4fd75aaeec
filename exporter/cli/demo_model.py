"""The demo's model and data: a small GPT that learns to spell the Python standard library's docstrings."""

import argparse
import collections
import decimal
import pydoc
import random
import statistics
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset

VOCABULARY = 256  # bytes
CONTEXT = 128
HEAD_DIM = 64


class Block(nn.Module):
    """One layer of the demo's transformer."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, hidden: Tensor) -> Tensor:
        heads = self.qkv(self.before_attention(hidden)).unflatten(-1, (3, -1, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(heads[0], heads[1], heads[2], is_causal=True)
        hidden = hidden + self.out(mixed.transpose(1, 2).flatten(2))
        result: Tensor = hidden + self.mlp(self.before_mlp(hidden))
        return result


class ByteGPT(nn.Module):
    """The demo's model, which predicts the next byte."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)), nn.LayerNorm(width))
        self.lm_head = nn.Linear(width, VOCABULARY)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Returns the loss. Padding is on the right, where causal attention never looks."""
        logits = self.lm_head(self.blocks(self.tokens(input_ids) + self.positions.weight[: input_ids.shape[1]]))
        targets = input_ids.masked_fill(attention_mask == 0, -100)[:, 1:]
        return functional.cross_entropy(logits[:, :-1].flatten(0, 1), targets.flatten())


class Passages(IterableDataset[tuple[Tensor, Tensor]]):
    """The demo's data: padded passages of Python's own library."""

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        modules = (argparse, collections, decimal, statistics)
        text = " ".join(" ".join(pydoc.plain(pydoc.render_doc(module)) for module in modules).split()).encode()
        chooser = random.Random(0)
        while True:
            length, begin = chooser.randint(CONTEXT // 2, CONTEXT), chooser.randrange(len(text) - CONTEXT)
            yield torch.tensor(list(text[begin : begin + length].ljust(CONTEXT))), torch.arange(CONTEXT) < length


def train() -> Iterator[None]:
    """An ordinary loop that knows nothing of the agent. It yields after each step."""
    on_gpu = torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    torch.manual_seed(0)
    model = (ByteGPT(1024, 8) if on_gpu else ByteGPT(256, 3)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4 if on_gpu else 1e-3)
    for ids, mask in DataLoader(Passages(), batch_size=64 if on_gpu else 8):
        with torch.autocast(device, torch.bfloat16, enabled=on_gpu and torch.cuda.is_bf16_supported()):
            loss = model(ids.to(device), mask.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield
