"""What the tests of `perplexity` share: a saved model that judges, and data files."""

import json
import math
from pathlib import Path

import pytest
import torch
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.tiny import tiny_config


class Judge:
    """A saved model, and perplexities from its own loss. Gemma 2 caps its logits after the head."""

    def __init__(self, folder, template=None):
        self.folder, self.tokenizer = folder, AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        config = tiny_config("gemma2", vocab_size=50_257, final_logit_softcapping=2.0, initializer_range=0.3)
        self.model, self.tokenizer.chat_template = AutoModelForCausalLM.from_config(config).eval(), template
        self.model.save_pretrained(folder), self.tokenizer.save_pretrained(folder)

    def __call__(self, *pieces, cutoff=None):
        """The pieces are, in turn, unscored and scored."""
        encoded = [self.tokenizer(piece)["input_ids"] for piece in pieces]
        labels = [token if number % 2 else -100 for number, ids in enumerate(encoded) for token in ids][:cutoff]
        ids = [token for each in encoded for token in each][:cutoff]
        return pytest.approx(
            math.exp(self.model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()), rel=1e-4
        )


def template(name):
    """A real model's chat template, as TRL ships it."""
    return (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()


def lines(records):
    return "\n".join(json.dumps(record, ensure_ascii=False) for record in records)
