"""One run of `perplexity`: from the data sets to a perplexity for each sample."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from . import llamafactory
from .chats import Chat
from .datasets import Dataset
from .encoding import Encoded, Encoder
from .samples import Sample, read_samples
from .templates import PlainTemplate, TokenizerTemplate

DEFAULT_CUTOFF = 1024
_MAX_EXPONENT = 700.0


def perplexity_of(loss: float, count: int) -> float | None:
    return math.exp(loss / count) if count and loss / count < _MAX_EXPONENT else None


def some_of(places: list[str]) -> str:
    return "; ".join(places[:5])


@dataclass(frozen=True)
class Job:
    """How samples are chosen, written and cut."""

    stage: str
    template: str | None  # "plain", None for the tokenizer's, or else a name of LLaMA-Factory's, whose ways then apply
    cutoff: int | None
    max_samples: int | None  # of each data set
    score_prompts: bool
    notes: dict[str, None] = field(default_factory=dict)  # for the user, each once and in order

    def note(self, message: str) -> None:
        self.notes[message] = None

    @property
    def as_llamafactory(self) -> bool:
        return self.template not in (None, "plain")

    def read(self, datasets: list[Dataset]) -> list[Sample]:
        each: Iterable[Iterable[Sample]] = [
            read_samples(dataset, self.stage, self.note, self.as_llamafactory) for dataset in datasets
        ]
        if self.as_llamafactory:
            each = llamafactory.drawn(zip(datasets, each, strict=True), self.note)
        return [sample for samples in each for sample in islice(samples, self.max_samples)]

    def encode(
        self, samples: list[Sample], tokenizer: Any, longest_input: int | None, advance: Callable[[int], None]
    ) -> list[Encoded]:
        cutoff = self.cutoff or (llamafactory.DEFAULT_CUTOFF if self.as_llamafactory else DEFAULT_CUTOFF)
        if longest_input and longest_input < cutoff:
            self.note(f"samples are cut at {longest_input} tokens, the model's longest input")
            cutoff = longest_input
        if self.as_llamafactory:
            return self._encode_as_llamafactory(samples, tokenizer, cutoff, advance)
        is_plain = self.template == "plain" or not tokenizer.chat_template
        template = PlainTemplate(tokenizer) if is_plain else TokenizerTemplate(tokenizer, self.note)
        encoder, found = Encoder(tokenizer, template, cutoff, self.score_prompts), []
        for sample in samples:
            found.append(encoder.encode(sample))
            advance(1)
        return found

    def _encode_as_llamafactory(
        self, samples: list[Sample], tokenizer: Any, cutoff: int, advance: Callable[[int], None]
    ) -> list[Encoded]:
        encoder = llamafactory.LlamaFactoryEncoder(tokenizer, str(self.template), cutoff, self.score_prompts, self.note)
        if self.stage == "pt":
            if not (blocks := list(encoder.packed(samples))):
                raise ValueError(f"the texts are too few to fill a packed block of {cutoff} tokens; lower --cutoff_len")
            return blocks
        found, skipped = [], []
        for sample in samples:
            if isinstance(sample.content, Chat) and (own := encoder.encode(sample.place, sample.content)):
                found.append(own)
            else:
                skipped.append(sample.place)
            advance(1)
        if not found:
            raise ValueError(
                f"in no sample do prompts and responses alternate, as LLaMA-Factory needs: {some_of(skipped)}"
            )
        if skipped:
            self.note(f"{len(skipped)} sample(s) are skipped, since their turns do not alternate: {some_of(skipped)}")
        return found
