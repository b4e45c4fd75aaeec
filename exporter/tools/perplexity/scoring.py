"""Each sample's next-token loss, and the FLOPs that finding it took."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...counting.priors.from_modules import ModuleTreeCounter
from ...counting.priors.prior_costs import known_architecture
from ...flops.conventions import CONVENTIONS
from ...flops.cost import TEXT, text_batch
from ..loading import loading
from .encoding import Encoded

LOSS_ROWS = 64  # logits turned into losses at a time


@dataclass(frozen=True)
class Scores:
    """The losses of a data set's samples."""

    losses: list[float]  # summed over each sample's scored tokens
    counts: list[int]
    seconds: float
    flops: float | None
    flops_source: str | None


def load(name: str, trust_remote_code: bool) -> tuple[Any, Any]:
    """(tokenizer, model), in fp32 on a CPU, and in the stored precision on a GPU."""
    with loading(name):
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
        precision = {
            "torch_dtype" if transformers.__version__ < "4.56" else "dtype": "auto"
            if torch.cuda.is_available()
            else torch.float32
        }
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, trust_remote_code=trust_remote_code, **precision
        )
    return tokenizer, model.to("cuda" if torch.cuda.is_available() else "cpu").eval()


def _token_losses(model: Any, batch: list[Encoded]) -> Tensor:
    """Padding is on the right, where causal attention never looks, so a sample scores the same in any batch."""

    def padded(rows: list[list[Any]]) -> Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(model.device)

    inputs, targets = padded([each.ids[:-1] for each in batch]), padded([each.ids[1:] for each in batch])
    wanted, mask = padded([each.scored[1:] for each in batch]), padded([[1] * (len(each.ids) - 1) for each in batch])
    # Only scored positions go through the head. Doing that inside the model keeps its own scaling of the logits.
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, hidden: (hidden[0][wanted][None],)):
        logits = model(input_ids=inputs, attention_mask=mask, use_cache=False).logits
    logits = logits[wanted] if logits.shape[:2] == wanted.shape and not wanted.all() else logits.flatten(0, 1)
    pieces = zip(logits.split(LOSS_ROWS), targets[wanted].split(LOSS_ROWS), strict=True)
    return torch.cat([torch.nn.functional.cross_entropy(part.float(), true, reduction="none") for part, true in pieces])


def score(model: Any, samples: list[Encoded], batch_size: int, advance: Callable[[int], None]) -> Scores:
    counts, losses = [sum(each.scored) for each in samples], [0.0] * len(samples)
    # Like lengths together need little padding. Longest first, so that too little memory shows at once.
    order = sorted((index for index, count in enumerate(counts) if count), key=lambda index: -len(samples[index].ids))
    advance(len(samples) - len(order))
    began = time.perf_counter()
    with torch.inference_mode():
        for first in range(0, len(order), batch_size):
            indices = order[first : first + batch_size]
            found = _token_losses(model, [samples[index] for index in indices]).double().cpu()
            for index, own in zip(indices, found.split([counts[index] for index in indices]), strict=True):
                losses[index] = own.sum().item()
            advance(len(indices))
    seconds, lengths = time.perf_counter() - began, [len(samples[index].ids) - 1 for index in order]
    cost = ModuleTreeCounter(model, (TEXT,), known_architecture(model)).cost_model()
    if cost is None:
        return Scores(losses, counts, seconds, None, None)
    skipped_head = 2 * model.get_output_embeddings().weight.numel() * (sum(lengths) - sum(counts))
    flops = cost.flops(text_batch(lengths), CONVENTIONS["masked"]) / 3 - skipped_head
    return Scores(losses, counts, seconds, flops, cost.source)
