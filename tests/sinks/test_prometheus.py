import time
from collections import Counter

import prometheus_client
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import exporter
from tests.support.models import Loop, llama, mlp, tokens
from tests.support.processes import Scrape, eventually, get, program, prometheus, python, run, scraping

AWKWARD = 'a "run"\\\nof naïve 模型 {x="1"} 100%r'


@pytest.mark.servers
def test_promtool_is_silent_and_labels_stay_text():
    loop = Loop(llama(), run=AWKWARD)
    for batch in tokens(3, 8).split(1):
        loop.step(batch, labels=batch)
    scrape = Scrape(loop.agent.port)
    checked = run(program("promtool"), "check", "metrics", stdin=scrape.text)
    assert checked.stdout + checked.stderr == ""
    assert {(sample.labels["run"], sample.labels["rank"]) for sample in scrape.samples} == {(AWKWARD, "0")}
    assert not {"job", "instance", "namespace", "pod", "container"} & {k for s in scrape.samples for k in s.labels}
    assert scrape.value("training_step_duration_seconds_bucket", le="+Inf") == scrape.value("training_steps_total") == 3
    assert not scrape.all("training_mfu_unavailable")
    assert scrape.value("training_mfu_implausible") == 0
    assert scrape.value("training_last_step_timestamp_seconds") == pytest.approx(time.time(), abs=30)
    with pytest.raises(OSError, match="404"):
        get(f"http://127.0.0.1:{loop.agent.port}/other")


def test_an_impossible_value_is_flagged_with_one_warning(said):
    loop = Loop(mlp(), peak_flops=1e6, flops_per_token=1e9)
    for _ in range(4):
        loop.step(torch.ones(2, 16))
    scrape = Scrape(loop.agent.port)
    assert scrape.value("training_mfu_ratio") > 1 == scrape.value("training_mfu_implausible") == len(said())


def test_a_hung_rank_stops_reading_its_last_mfu():
    loop = Loop(mlp())
    healthy = [loop.step(torch.ones(2, 16)) for _ in range(5)][-1].now.mfu
    assert eventually(lambda: Scrape(loop.agent.port).value("training_mfu_ratio") < healthy / 10)


def test_the_hosts_own_registry_is_left_alone():
    counter = prometheus_client.Counter("host_requests", "The host program's own")
    try:
        names = Counter((s.name, *s.labels.values()) for s in Scrape(exporter.start().port).samples)
        assert set(names.values()) == {1}
        assert all(name[0].startswith("training_") for name in names)
        assert b"training_" not in prometheus_client.generate_latest()
    finally:
        prometheus_client.REGISTRY.unregister(counter)


@pytest.mark.slow
def test_multiprocess_mode_changes_nothing(tmp_path):
    code = "import exporter; from tests.support.processes import Scrape; print(Scrape(exporter.start().port).states())"
    assert python(code, PROMETHEUS_MULTIPROC_DIR=tmp_path).stdout == "{0: 'starting'}\n"
    assert not list(tmp_path.iterdir())


@pytest.mark.servers
@pytest.mark.network
@pytest.mark.slow
def test_prometheus_returns_the_true_mfu_of_a_distilgpt2_fine_tune(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    agent = exporter.start()
    with prometheus(tmp_path, scraping(agent.port, interval="250ms")) as server:
        ends, flops = [], []
        for step in range(7):
            batch = tokenizer(
                ["The peak is a promise. " * (step + 3), "Few keep it."], padding=True, return_tensors="pt"
            )
            model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.backward()
            optimizer.step()
            ends.append(time.perf_counter())
            optimizer.zero_grad()
            weights, lengths = 6 * 12 * 768**2 + 768 * 50_257, batch.attention_mask.sum(1).tolist()
            flops.append(sum(6 * weights * length + 6 * 6 * 2 * 768 * length**2 / 2 for length in lengths))
        # The gauge as the first scrape after the last step had it, before the next step could be overdue.
        counted = eventually(
            lambda: [at for at, steps in server.query("training_steps_total[1m]")[0]["values"] if steps == "6"]
        )
        gauge = float(server.api("query", query="training_mfu_ratio", time=counted[0])["result"][0]["value"][1])
        expected = sum(flops[1:]) / (ends[-1] - ends[0]) / server.value("training_peak_flops_per_second")
        assert gauge == pytest.approx(expected, rel=0.02)
        assert server.value("training_model_flops_total / training_promised_flops_total") == pytest.approx(
            expected, rel=0.02
        )
        assert server.query('training_info{model="gpt2",flops_source="formula",peak_source="measured"}')
