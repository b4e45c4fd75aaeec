"""What a well-tuned job gets, from each way of counting, and how that is shown."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import exporter
from exporter.core.attainable import Attainable, TunedStep, combined
from exporter.core.ledger import Row, with_attainable
from exporter.devices.peaks import table_peak, whole_card
from exporter.devices.speeds import card_named, cards
from exporter.diagnosis.job_ledger import job_ledger
from exporter.diagnosis.rank_evidence import RankEvidence
from exporter.flops.cost import CAUSAL, CostModel, Matrix, Term, merged, text_batch
from tests.support.models import Loop, SmallGPT, llama, mlp, tokens, untabled_llama
from tests.support.nvml import pretend_gpu
from tests.support.processes import Scrape, cli

H100 = card_named("NVIDIA H100 80GB HBM3").speeds("bf16")
sides = st.integers(1, 512).map(lambda tiles: 64 * tiles)


def least_time(width, rows, share_of_rows=1, speeds=H100, layers=8):
    matrices = ((Matrix(width, width, share_of_rows), 1),)
    step = TunedStep(speeds)
    step.add(CostModel((Term("token", 6 * layers * width**2, matrices=matrices),), "trace"), text_batch([rows]))
    return step.least_time(ranks=1)


def share_of_peak(width, rows, speeds=H100):
    return 6 * 8 * width**2 * rows / speeds.peak_flops_per_second / least_time(width, rows, speeds=speeds).seconds


@pytest.fixture
def on_card(monkeypatch):
    def pretend(name, sm_count=132):
        monkeypatch.setattr(torch.version, "hip", "6.4")  # so that NVML is not asked
        pretend_gpu(name=name, sm_count=sm_count, replace=monkeypatch.setattr)

    return pretend


def trained(model, batch, **options):
    loop = Loop(model, **{"peak_flops": None, **options})
    return [loop.step(batch).now for _ in range(4)][-1], loop


@given(st.sampled_from(sorted(cards())), sides, sides)
def test_it_stays_below_the_best_product_and_grows_with_the_batch(card, width, rows):
    speeds = cards()[card].speeds("bf16")
    assert (
        0 < share_of_peak(width, rows, speeds) < share_of_peak(width, 2 * rows, speeds) < speeds.kernels.product_share
    )


def test_large_products_stay_below_the_best_that_anyone_has_timed():
    assert 0.55 < share_of_peak(16_384, 32_768) < 794.5 / 989  # stas00/ml-engineering's search on an H100


@pytest.mark.parametrize(
    ("width", "rows", "share_of_rows", "limit"),
    [
        (8192, 16_384, 1, None),
        (8192, 128, 1, "small_batch"),
        (128, 2**20, 1, "narrow_matrices"),
        (4096, 8192, 1 / 64, "small_experts"),
    ],
)
def test_a_low_figure_has_its_reason(width, rows, share_of_rows, limit):
    assert least_time(width, rows, share_of_rows).limit == limit


def test_attention_on_short_rows_is_slower_than_on_long_ones():
    def rate(length):
        step, cost = TunedStep(H100), CostModel((Term("pair", 12 * 4096, pattern=CAUSAL),), "formula")
        step.add(cost, text_batch([length]))
        return length**2 / step.least_time(1).seconds

    assert rate(256) < rate(16_384) / 3


@given(st.lists(st.tuples(st.sampled_from([64, 128, 256]), st.integers(1, 1000)), min_size=1))
def test_merging_terms_keeps_the_flops_of_each_shape(products):
    (total,) = merged(Term("token", flops, matrices=((Matrix(side, side), 1),)) for side, flops in products)
    expected = {side: sum(flops for other, flops in products if other == side) for side, _ in products}
    assert {matrix.inner: share * total.flops for matrix, share in total.matrices} == pytest.approx(expected)


def test_each_card_is_in_the_table_of_peaks_with_both_precisions():
    assert all(whole_card(name) == name and table_peak(name, "bf16") and table_peak(name, "fp32") for name in cards())


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_the_formula_the_trace_and_the_audit_give_the_same_figure(on_card, monkeypatch, model_type):
    on_card("NVIDIA H100 80GB HBM3")
    figures = {}
    for options in ({}, {"audit": False}, {"trace": False}):
        if options:
            monkeypatch.setattr("exporter.counting.resolver.known_architecture", lambda _: None)
        last, _ = trained(llama(model_type), tokens(4, 32), **options)
        figures[last.info["flops_source"]] = last.attainable_mfu
        exporter.stop()
    assert list(figures) == ["formula", "trace", "observed"]
    assert list(figures.values()) == pytest.approx([figures["formula"]] * 3, rel=0.05)


def test_a_larger_micro_batch_attains_more_and_accumulation_does_not_stand_in_for_it(on_card):
    on_card("NVIDIA H100 80GB HBM3")

    def attainable(rows, micro_batches):
        loop = Loop(untabled_llama(), peak_flops=None)

        def work():
            for _ in range(micro_batches):
                loop.model(tokens(rows, 32)).logits.sum().backward()

        last = [loop.run(work).now for _ in range(3)][-1]
        exporter.stop()
        return last.attainable_mfu

    assert attainable(1, 1) < attainable(1, 8) < attainable(8, 1) / 4


@pytest.mark.parametrize(
    ("name", "sm_count", "options", "labels"),
    [
        ("NVIDIA H100 80GB HBM3", 132, {}, ("table", "small_batch", "")),
        ("NVIDIA H100 PCIe", 114, {}, ("scaled from H100-SXM", "small_batch", "")),
        ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", 60, {}, ("", "", "unknown_device")),
        ("AMD Instinct MI300X", 304, {}, ("", "", "unknown_device")),
        ("Acme Z1", 1, {"peak_flops": 1e15}, ("", "", "unknown_device")),
        ("NVIDIA H200", 132, {"peak_flops": 1e9}, ("", "", "above_peak")),
        ("NVIDIA H200", 132, {"flops_per_token": 1e3}, ("", "", "unknown_shapes")),
    ],
)
def test_it_is_exported_with_its_source_or_absent_with_its_reason(on_card, name, sm_count, options, labels):
    on_card(name, sm_count)
    last, loop = trained(llama(), tokens(2, 16), **options)
    samples = {sample.name: sample for sample in Scrape(loop.agent.port).samples}
    info = samples["training_attainable_mfu_info"].labels
    assert (info["source"], info["limit"], info["reason"]) == labels
    assert last.mfu > 0
    if labels[2]:
        assert last.attainable_mfu is None
        assert "training_attainable_mfu_ratio" not in samples
    else:
        assert last.mfu < last.attainable_mfu == pytest.approx(samples["training_attainable_mfu_ratio"].value)


def test_a_job_that_beats_it_has_none(on_card, monkeypatch):
    on_card("NVIDIA H200")
    monkeypatch.setattr("exporter.devices.speeds.STREAMING_SHARE", 1e-9)
    last, _ = trained(mlp(), torch.ones(4, 16))
    assert (last.attainable_mfu, last.attainable["unavailable"]) == (None, "exceeded")


@pytest.mark.parametrize("kind", ["text", "images"])
def test_a_cpus_rates_are_measured(idle_machine, kind):
    model, batch = (SmallGPT(), tokens(2, 16)) if kind == "text" else (nn.Conv2d(3, 8, 3), torch.ones(2, 3, 16, 16))
    last, _ = trained(model, batch)
    assert last.attainable["source"] == "measured"
    assert last.mfu < last.attainable_mfu < 1


def test_the_record_its_page_and_the_closing_lines_have_it(on_card, tmp_path, capfd):
    on_card("NVIDIA GeForce RTX 4090", 128)
    last, _ = trained(nn.Linear(256, 256), torch.ones(8, 256), record=tmp_path)
    exporter.stop()
    summary = json.loads(cli("summary", tmp_path, "--json", "--html", tmp_path / "page.html").stdout)
    assert summary["attainable_mfu"] == pytest.approx(last.attainable_mfu)
    (row,) = (row for row in summary["ledger"] if row["part"] == "attainable")
    assert row["share"] == pytest.approx(summary["steady_mfu"] / summary["attainable_mfu"])
    for text in (capfd.readouterr().err, (tmp_path / "page.html").read_text()):
        assert f"of an attainable {100 * last.attainable_mfu:.2g}%" in text
        assert "because the batch is small" in text
        assert "scaled from A100-80GB-SXM" in text


seconds = st.floats(0.001, 1000)


@given(seconds, seconds, seconds, st.floats(0.001, 1))
def test_its_row_comes_out_of_the_models_own_and_the_ledger_keeps_its_sum(forward, backward, data, share):
    ledger = with_attainable({Row("forward"): forward, Row("backward"): backward, Row("data"): data}, share)
    assert sum(ledger.values()) == pytest.approx(forward + backward + data)
    assert ledger[Row("data")] == data
    assert ledger[Row("attainable")] == pytest.approx(min(forward + backward, share * sum(ledger.values())))


def test_in_a_slowdown_its_row_is_of_the_slow_steps_alone():
    """A step needs 0.5 s. The last minute's took 1 s on average, and the ledger has ten of 2 s."""
    attainable = Attainable(mfu=0.4, unavailable=None, source="table", limit=None)
    recent = {"ledger": [("forward", None, None, 8.0), ("data", None, None, 12.0)], "steps": 10, "compared_steps": []}
    rates = {"mfu": 0.2, "step_seconds": 1.0, "attainable": attainable}
    rank = RankEvidence.of(exporter.Snapshot("sft", 0, 1, "training", evidence={"recent": recent}, **rates))
    assert job_ledger([rank])[Row("attainable")] == pytest.approx(5)


def test_the_least_times_of_ranks_add_up():
    def rank(mfu):
        return Attainable(mfu=mfu, unavailable=None if mfu else "unknown_device", source="table", limit=None)

    assert combined([(1, rank(0.2)), (3, rank(0.6))], 0.1)["mfu"] == pytest.approx(4 / (5 + 5))
    assert combined([(1, rank(0.2)), (3, rank(None))], 0.1)["unavailable"] == "unknown_device"
    assert combined([(1, rank(0.2)), (3, None)], 0.1) is None
