import json
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from exporter.tools.planning import allocator
from exporter.tools.planning.job import Job
from exporter.tools.planning.replay import Replay, Steps
from exporter.tools.planning.source import find_model
from tests.support.models import T, t_flops, tokens
from tests.support.oracle import executed_flops
from tests.support.tiny import tiny_config

A100 = "--device", "NVIDIA A100-SXM4-80GB"
WEIGHTS = 210_240  # of T
# 2.0 billion weights, nearly all in two layers, so that it is quick to replay.
WIDE = T | {"hidden_size": 8192, "intermediate_size": 32_768, "num_attention_heads": 64, "num_key_value_heads": 8}


def saved(config):
    Path("config.json").write_text(json.dumps(config))
    return "config.json"


@pytest.mark.parametrize(
    ("flags", "bytes_a_weight"),
    [
        ("--precision fp32", {"weights": 4, "gradients": 4, "optimizer": 12}),
        ("--precision mixed", {"weights": 4, "gradients": 4, "optimizer": 12}),
        ("--precision bf16", {"weights": 2, "gradients": 2, "optimizer": 6}),
        ("--devices 2", {"weights": 4, "gradients": 4, "optimizer": 12, "communication": 4}),
        ("--sharding full", {"weights": 4, "gradients": 4, "optimizer": 12}),
    ],
)
def test_with_a_small_batch_the_peak_is_in_the_update(command, flags, bytes_a_weight):
    figures = command.json("plan", saved(T), *A100, "--seq-length", 8, *flags.split())
    found = {part: size / WEIGHTS for part, size in figures["memory"].items() if size}
    assert found == pytest.approx(bytes_a_weight, rel=0.001)
    assert figures["peak_memory_bytes"] == sum(figures["memory"].values())


def test_the_figures_follow_from_each_other(command):
    flags = "--batch-size", 4, "--seq-length", 128, "--devices", 2, "--accumulation", 3, "--tokens", "2B"
    figures = command.json("plan", saved(T), *A100, *flags)
    rate = figures["tokens_per_second_per_device"]
    assert rate == pytest.approx(3 * 4 * 128 / figures["step_seconds"])
    assert figures["mfu"] == pytest.approx(rate / 128 * t_flops(128) / 312e12)
    assert (figures["seconds"], figures["gpu_hours"]) == pytest.approx((1e9 / rate, 2e9 / rate / 3600))
    assert figures["mfu"] < figures["attainable_mfu"] < 1
    text = command("plan", "config.json", *A100, *flags).out
    assert all(words in text for words in ("It fits.", "of an attainable", "GPU-hours", "error"))


def test_long_rows_show_their_own_larger_error_of_speed(command):
    short, long = (command.json("plan", saved(T), *A100, "--seq-length", each)["errors"] for each in (2048, 2049))
    speed = long.pop("tokens_per_second_per_device")
    assert speed["median"] > short.pop("tokens_per_second_per_device")["median"]
    assert short == long
    assert f"{speed['median']:.0%}, " in command("plan", "config.json", *A100, "--seq-length", 2049).out


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral", "deepseek_v3", "falcon", "bloom", "llama4_text"])
def test_a_replay_multiplies_what_the_real_model_does(tmp_path, model_type):
    config = tiny_config(model_type)
    config.save_pretrained(tmp_path)
    job = Job(3, 200, precision="fp32")
    kernels = Steps(Replay(find_model(str(tmp_path), None), job, False), job).at(5).kernels
    products = sum(2 * torch.tensor(each.sizes).double().prod() for each in kernels if each.kind == "product")
    # A fused attention does half of the pairs, and 3.5 forwards where the eager one does 3.
    attention = sum(each.sizes[0] for each in kernels if each.kind == "attention") * 2 * 3 / 3.5
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")
    batch = tokens(5, 200, 500)
    assert products + attention == pytest.approx(
        executed_flops(lambda: model(batch, labels=batch).loss.backward()), 0.01
    )


def test_what_saves_memory_allows_a_larger_batch(command):
    config = saved(WIDE | {"num_hidden_layers": 3})

    def plan(flags=""):
        return command.json("plan", config, *A100, "--seq-length", 2048, *flags.split())

    plain, recomputed = plan(), plan("--checkpointing")
    assert recomputed["tokens_per_second_per_device"] < 0.9 * plain["tokens_per_second_per_device"]
    for other in (recomputed, plan("--precision bf16"), plan("--devices 8 --sharding full")):
        assert other["largest_batch_size"] > plain["largest_batch_size"] > 1
    assert plan("--accumulation 2")["largest_batch_size"] < plain["largest_batch_size"]
    assert plan(f"--batch-size {plain['largest_batch_size']}")["fits"]
    assert not plan(f"--batch-size {plain['largest_batch_size'] + 1}")["fits"]


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        (tiny_config("mixtral").to_dict(), ["--lora-rank", 8]),
        (T | {"architectures": ["LlamaForSequenceClassification"]}, []),
        (tiny_config("bert", is_decoder=False).to_dict() | {"architectures": ["BertForPreTraining"]}, []),
        (tiny_config("t5", decoder_start_token_id=0).to_dict(), []),
    ],
    ids=["LoRA on experts", "a classifier", "no loss of its own", "an encoder and a decoder"],
)
def test_other_models_of_text(command, config, flags):
    figures = command.json("plan", saved(config), *A100, *flags)
    assert figures["fits"]
    assert 0 < figures["mfu"] < 1


def test_lora_keeps_its_adapters_in_fp32(command):
    flags = "--seq-length", 2, "--precision", "bf16", "--lora-rank", 64, "--lora-target", "q_proj"
    memory = command.json("plan", saved(T), *A100, *flags)["memory"]
    adapters = 2 * 64 * (64 + 64)
    assert (memory["weights"], memory["optimizer"]) == pytest.approx((2 * WEIGHTS + 4 * adapters, 12 * adapters), 0.001)


@pytest.mark.parametrize(
    ("layers", "flags", "first_change"),
    [
        (2, "--batch-size 96 --seq-length 2048", {"batch_size", "accumulation"}),
        (4, "--seq-length 32768", {"checkpointing"}),
        (6, "--devices 4", {"sharding"}),
        (6, "", {"precision"}),
        (12, "--precision bf16", {"lora_rank"}),
    ],
)
def test_each_change_that_it_advises_makes_the_job_fit(command, layers, flags, first_change):
    asked = "plan", saved(WIDE | {"num_hidden_layers": layers}), *A100, *flags.split()
    figures = command.json(*asked)
    assert not figures["fits"]
    assert figures["tokens_per_second_per_device"] > 0
    assert set(figures["changes"][0]) == first_change
    advice = command(*asked).out.partition("It fits with ")[2].splitlines()[0]
    for change in advice.split(", or with "):
        assert command.json(*asked, *change.split())["fits"]


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        (T, ["--device", "Acme Z1"], "the speed of --device 'Acme Z1' is not known. These are: A100"),
        (T, ["--device", "NVIDIA A100-SXM4-40GB MIG 1g.5gb"], "is not known"),
        (T, [*A100, "--devices", 9], "--devices"),
        (T, [*A100, "--batch-size", 10**9], "over the limit of 8,388,608 tokens"),
        (T, [*A100, "--precision", "fp8"], "--precision"),
        (T, [*A100, "--tokens", "many"], "--tokens must be"),
        (T, [*A100, "--lora-target", "q_proj"], "needs --lora-rank"),
        (T, [*A100, "--lora-rank", 8, "--lora-target", "nothing"], "nothing"),
        (T | {"num_hidden_layers": 10**6}, A100, "over the limit"),
        ({"model_type": "resnet"}, A100, "takes models of text"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "code.Own"}}, A100, "--trust-remote-code"),
        ({"model_type": "gpt2", "n_layer": 1}, [*A100, "--seq-length", 2048], "over 1024, this model's longest"),
        (T | {"quantization_config": {"load_in_4bit": True}}, A100, "is quantised"),
    ],
)
def test_what_it_cannot_plan_is_one_line_that_names_the_cause(command, config, flags, cause):
    Path("code.py").write_text("raise SystemExit(3)")
    assert cause in command.error("plan", saved(config), *flags)


def test_a_model_that_looks_at_its_activations_cannot_be_replayed(command, monkeypatch):
    monkeypatch.setattr(hf.models.llama.modeling_llama.LlamaMLP, "forward", lambda _, x: x if x.sum() > 0 else -x)
    assert "depends on the values of its activations" in command.error("plan", saved(T), *A100)


@given(st.lists(st.tuples(st.integers(1, 64 * allocator.MIB), st.integers(0, 9)), max_size=40))
def test_the_allocators_blocks_never_overlap_and_all_room_comes_back(requests):
    room = 4096 * allocator.MIB
    own, alive = allocator.Allocator(room), []
    for size, freed in requests:
        alive.append(own.take(size))
        assert alive[-1].size >= size
        if freed < len(alive):
            own.free(alive.pop(freed))
        ordered = sorted(alive, key=lambda block: block.address)
        assert all(one.address + one.size <= other.address for one, other in pairwise(ordered))
    for block in alive:
        own.free(block)
    own.take(room)
    with pytest.raises(allocator.OutOfRoomError):
        own.take(1)
