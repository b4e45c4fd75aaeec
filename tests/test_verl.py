import math
from types import SimpleNamespace

import pytest

from exporter import FlopsCounter, get_device_flops
from tests.support.models import T_PAIR, T_TOKEN, T


def test_it_answers_in_teraflops_as_verl_did_in_2025():
    achieved, promised = FlopsCounter(SimpleNamespace(**T)).estimate_flops([10, 20], 0.5, anything=1)
    assert achieved == pytest.approx((30 * (T_TOKEN + 6 * 64_000) + 500 * T_PAIR) / 0.5 / 1e12)
    assert promised == get_device_flops()
    assert 0 < promised < math.inf


@pytest.mark.parametrize(("unit", "peak"), [("T", 989.4), ("P", 0.9894), ("G", 989_400), ("B", 989.4e12)])
def test_an_h200_is_not_an_h20(unit, peak):
    assert get_device_flops(unit, "NVIDIA H200") == pytest.approx(peak)


def test_unknowns_are_zero_and_infinity_with_one_warning_each(said):
    for _ in range(3):
        assert FlopsCounter({"model_type": "acme-lm"}).estimate_flops([5], 1)[0] == 0
        assert get_device_flops(device_name="Acme Z9") == math.inf
    assert len(said()) == 2


@pytest.mark.parametrize(("lengths", "seconds", "named"), [([1], 0, "delta_time"), ([-1], 1, "batch_seqlens")])
def test_bad_input_is_named(lengths, seconds, named):
    with pytest.raises(ValueError, match=named):
        FlopsCounter(T).estimate_flops(lengths, seconds)
