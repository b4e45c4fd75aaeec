"""Attention is billed by the pairs that its mask keeps."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tests.support.models import T_PAIR, T_TOKEN, Loop, llama, mask_of, tokens

WIDTH = 192
TOKEN, PAIR = 6 * (4 * 32 * 32 + 32 * 1000), 12 * 32
DOCUMENTS = [50, 100, 42]
QUERY, KEY = torch.arange(WIDTH)[:, None], torch.arange(WIDTH)
DOCUMENT = torch.repeat_interleave(torch.arange(3), torch.tensor(DOCUMENTS))
PACKED = sum(length**2 / 2 for length in DOCUMENTS)
CAUSAL = QUERY >= KEY
SAME_DOCUMENT = DOCUMENT[:, None] == DOCUMENT
MASKS = {
    "causal": (CAUSAL, WIDTH**2 / 2),
    "all": (KEY + QUERY >= 0, WIDTH**2),
    "window": (CAUSAL & (QUERY - KEY < 32), WIDTH * 32 - 32**2 / 2),
    "both sides": ((QUERY - KEY).abs() <= 16, 2 * WIDTH * 16 - 16**2),
    "chunks": (CAUSAL & (QUERY // 48 == KEY // 48), 4 * 48**2 / 2),
    "documents": (CAUSAL & SAME_DOCUMENT, PACKED),
    "prefix": (CAUSAL | (KEY < 100), WIDTH**2 / 2 + 100**2 / 2),
}


def fused(query, key, value, mask):
    return functional.scaled_dot_product_attention(
        query=query, key=key, value=value, attn_mask=mask, is_causal=mask is None
    )


def additive(query, key, value, mask):
    return fused(query, key, value, torch.zeros(mask.shape).masked_fill(~mask, torch.finfo().min))


def unfused(query, key, value, mask):
    return (query @ key.mT).masked_fill(~mask, -math.inf).softmax(-1) @ value


class OneLayer(nn.Module):
    """None of its names says that it attends."""

    def __init__(self, mix, mask_of):
        super().__init__()
        self.mix, self.mask_of = mix, mask_of
        self.a, self.b = nn.Embedding(1000, 32), nn.Linear(32, 96, bias=False)
        self.c, self.d = nn.Linear(32, 32, bias=False), nn.Linear(32, 1000, bias=False)

    def forward(self, ids, layout=None):
        parts = self.b(self.a(ids)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return self.d(self.c(self.mix(*parts, self.mask_of(layout)).transpose(1, 2).flatten(2)))


def pairs_in(grown, token=TOKEN):
    assert grown.source in ("trace", "observed")
    return (grown.model_flops - grown.tokens * token) / PAIR


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("mix", [fused, additive, unfused])
@pytest.mark.parametrize("trace", [True, False])
def test_a_mask_that_the_model_builds(name, mix, trace):
    mask, pairs = MASKS[name]
    assert pairs_in(Loop(OneLayer(mix, lambda _: mask), trace=trace).step(tokens(2, WIDTH))) == pytest.approx(
        2 * pairs, rel=0.02
    )


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "mix"), [("eager", unfused), ("aot_eager", fused), ("inductor", unfused)])
def test_a_mask_inside_compiled_code(backend, mix):
    torch._dynamo.reset()
    mask, pairs = MASKS["window"]
    loop = Loop(torch.compile(OneLayer(mix, lambda _: mask), backend=backend))
    assert [pairs_in(loop.step(tokens(2, WIDTH))) for _ in range(2)] == pytest.approx([2 * pairs] * 2)


def test_a_mask_that_is_too_large_to_read_whole(monkeypatch):
    monkeypatch.setattr("exporter.counting.products.attention_masks.MAX_READ_PAIRS", WIDTH**2 // 4)
    mask, pairs = MASKS["window"]
    assert pairs_in(Loop(OneLayer(fused, lambda _: mask)).step(tokens(1, WIDTH))) == pytest.approx(pairs)


def test_the_full_convention_bills_every_pair():
    model = OneLayer(fused, lambda _: MASKS["chunks"][0])
    assert pairs_in(Loop(model, convention="full").step(tokens(1, WIDTH))) == pytest.approx(WIDTH**2)


def positions_of(lengths):
    return torch.cat([torch.arange(length) for length in lengths])[None]


def by_positions(positions):
    document = (positions[0] == 0).cumsum(0)
    return CAUSAL & (document[:, None] == document)


def by_bounds(bounds):
    document = torch.bucketize(KEY, bounds, right=True)
    return CAUSAL & (document[:, None] == document)


@pytest.mark.parametrize(
    ("layout_of", "mask_of"),
    [(positions_of, by_positions), (lambda each: torch.tensor([0, *each]).cumsum(0), by_bounds)],
)
def test_documents_are_found_by_the_values_of_an_argument_of_any_name(layout_of, mask_of):
    loop = Loop(OneLayer(fused, mask_of))
    for lengths in (DOCUMENTS, [WIDTH], [2, 190], [24] * 8, [90, 100, 2], [96, 96]):
        grown = loop.step(tokens(1, WIDTH), layout_of(lengths))
        assert (pairs_in(grown), grown.samples) == (pytest.approx(sum(each**2 / 2 for each in lengths)), len(lengths))


def test_documents_that_attention_ignores_are_not_billed_apart():
    grown = Loop(OneLayer(fused, lambda _: None)).step(tokens(1, WIDTH), positions_of(DOCUMENTS))
    assert (pairs_in(grown), grown.samples) == (pytest.approx(WIDTH**2 / 2), 3)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_block_mask_gives_the_documents_of_each_batch():
    model = OneLayer(lambda *operands: flex_attention(*operands[:3], block_mask=operands[3]), lambda mask: mask)
    model.requires_grad_(False).d.requires_grad_()  # a CPU has no backward for it
    loop = Loop(model)
    for lengths in (DOCUMENTS, [WIDTH], [24] * 8, [90, 102]):
        own = torch.repeat_interleave(torch.arange(len(lengths)), torch.tensor(lengths))
        mask = create_block_mask(lambda b, h, q, k, own=own: (q >= k) & (own[q] == own[k]), 1, 1, WIDTH, WIDTH, "cpu")
        pairs = pairs_in(loop.step(tokens(1, WIDTH), mask), token=2 * 4 * 32 * 32 + 4 * 32 * 1000)
        assert 3 * pairs == pytest.approx(sum(length**2 / 2 for length in lengths))


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
def test_a_decoder_that_is_made_bidirectional(kernel):
    model = llama(is_causal=False)
    model.set_attn_implementation(kernel)
    grown = Loop(model).step(input_ids=tokens(2, 128), attention_mask=mask_of([128, 50], 128))
    assert (grown.model_flops, grown.source) == (pytest.approx(178 * T_TOKEN + T_PAIR * (128**2 + 50**2)), "observed")


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
@pytest.mark.parametrize("left", [False, True])
def test_padding_is_not_taken_for_a_pattern(kernel, left):
    model = llama("mistral", sliding_window=40)
    model.set_attn_implementation(kernel)
    grown = Loop(model).step(input_ids=tokens(3, 128), attention_mask=mask_of([128, 50, 7], 128, left))
    assert (grown.source, grown.now.audit_ratio) == ("formula", pytest.approx(1))
