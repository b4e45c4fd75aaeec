"""Each case runs twice: priced by the formula table, and by a trace."""

import pytest
import torch
from torch import nn

from tests.support.models import T_TOKEN, Loop, SmallGPT, gpt_flops, llama, mask_of, t_flops, tokens, untabled_llama


@pytest.fixture(params=[llama, untabled_llama])
def loop(request):
    return Loop(request.param())


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("dtype", [torch.long, torch.bool, torch.float32])
def test_padding(loop, left, dtype):
    grown = loop.step(input_ids=tokens(2, 8), attention_mask=mask_of([8, 3], 8, left).to(dtype))
    assert (grown.tokens, grown.padding_tokens, grown.samples) == (11, 5, 2)
    assert (grown.model_flops, grown.padding_flops) == pytest.approx((t_flops(8, 3), t_flops(8) - t_flops(3)))


def test_a_mask_too_large_to_list(loop):
    assert loop.step(tokens(30, 80), mask_of([79] * 29 + [1], 80)).tokens == 29 * 79 + 1


def test_ignored_labels_are_not_padding(loop):
    ids = tokens(1, 12)
    labels = ids.masked_fill((torch.arange(12) < 4) | (torch.arange(12) >= 10), -100)
    assert loop.step(input_ids=ids, attention_mask=mask_of([10], 12), labels=labels).tokens == 10


SEGMENTS = torch.tensor([[1] * 32 + [2] * 96])
BLOCKS = (SEGMENTS.T == SEGMENTS).tril()[None, None]


@pytest.mark.parametrize(
    "packing",
    [
        {"position_ids": torch.cat([torch.arange(32), torch.arange(96)])[None]},
        {"cu_seq_lens_q": torch.tensor([0, 32, 128, 128, 128], dtype=torch.int32)},
        {"attention_mask": SEGMENTS},
        {"attention_mask": BLOCKS},
        {"attention_mask": torch.zeros(1, 1, 128, 128).masked_fill(~BLOCKS, -1e30)},
    ],
)
def test_packing(loop, packing):
    grown = loop.step(input_ids=tokens(1, 128), **packing)
    assert (grown.tokens, grown.samples, grown.padding_flops) == (128, 2, 0)
    assert grown.model_flops == pytest.approx(128 * T_TOKEN + 7_864_320)


def test_changing_batch_size_and_length(loop):
    totals = []
    for rows, width in [(3, 16), (5, 64), (2, 7)]:  # 16 and 64 are also the model's own sizes
        grown = loop.step(tokens(rows, width))
        assert grown.model_flops == pytest.approx(t_flops(*[width] * rows))
        totals.append(grown.now.samples)
    assert totals == [3, 8, 10]


def test_embeddings_as_input(loop):
    grown = loop.step(inputs_embeds=torch.randn(2, 8, 64, requires_grad=True), attention_mask=mask_of([8, 3], 8))
    assert (grown.tokens, grown.model_flops) == (11, pytest.approx(t_flops(8, 3)))


def test_the_head_is_billed_only_for_the_logits_kept(loop):
    assert loop.step(tokens(2, 8), logits_to_keep=3).model_flops == pytest.approx(t_flops(8, 8) - 10 * 6 * 64_000)


@pytest.mark.parametrize("model_type", ["mistral", "ministral3"])
def test_a_sliding_window(model_type):
    grown = Loop(llama(model_type, sliding_window=32)).step(tokens(1, 128))
    assert grown.model_flops == pytest.approx(128 * T_TOKEN + 5_505_024)


def test_a_mask_is_read_inside_a_functional_gradient():
    loop = Loop(llama())
    batch = {"input_ids": tokens(2, 8), "attention_mask": mask_of([8, 3], 8)}

    def loss(weights, given):
        return torch.func.functional_call(loop.model, weights, (), given).logits.sum()

    assert loop.run(lambda: torch.func.grad(loss)(dict(loop.model.named_parameters()), batch)).tokens == 11


def test_a_batch_given_as_one_dict():
    class TakesDict(nn.Module):
        def __init__(self):
            super().__init__()
            self.gpt = SmallGPT()

        def forward(self, batch):
            return self.gpt(batch["input_ids"])

    grown = Loop(TakesDict()).step({"attention_mask": mask_of([8, 3], 8), "input_ids": tokens(2, 8)})
    assert (grown.tokens, grown.model_flops) == (11, pytest.approx(gpt_flops(8, 3)))
