"""The published trainings in `../shared/data/runs`, as configs and the flags of `mfu-exporter plan`."""

import csv
import re
from dataclasses import dataclass

from exporter.tools.planning.job import Job
from exporter.tools.planning.source import lora

A100, H100 = "A100-80GB-SXM", "H100-SXM"
CARDS = {"A100-80GB": A100, "a100_80gb": A100, "a100_40gb": "A100-40GB", "h100_80gb": H100}


def llama(hidden, intermediate, layers, heads, vocabulary=128_256, **more):
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": 8, "vocab_size": vocabulary}
    return {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **sizes, **more}


# Each with the length of its rows. The defaults of transformers' config are Mistral 7B's.
FINE_TUNED = {
    "mistralai/Mistral-7B-v0.1": ({"model_type": "mistral", "architectures": ["MistralForCausalLM"]}, 4096),
    "bigcode/gpt_bigcode-santacoder": (
        {"model_type": "gpt_bigcode", "n_embd": 2048, "n_head": 16, "n_layer": 24, "n_positions": 2048}
        | {"vocab_size": 49_280, "architectures": ["GPTBigCodeForCausalLM"]},
        2048,
    ),
}
LLAMAS = {"8B": (4096, 14_336, 32, 32), "70B": (8192, 28_672, 80, 64), "405B": (16_384, 53_248, 126, 128)}


@dataclass(frozen=True)
class Run:
    source: str
    name: str
    config: dict
    card: str
    job: Job
    tokens_per_second: float  # of one device
    peak_bytes: float | None = None
    is_plain: bool = True  # `plan`'s options describe it


def rows_of(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def fine_tunes(folder):
    """Those with a plugin are kept for the attainable MFU, unless they quantise the weights."""
    for row in rows_of(folder / "fms-acceleration.csv"):
        if row["model"] in FINE_TUNED and row["finished"] == "1" and not re.search("bnb|gptq", row["plugin"]):
            config, length = FINE_TUNED[row["model"]]
            adapter = lora(int(float(row["lora_r"])), row["lora_targets"].replace(" ", ",")) if row["peft"] else None
            job = Job(int(row["batch_per_gpu"]), length, int(row["gpus"]), "full", "bf16", True, 1, adapter)
            name = f"{row['model'].partition('/')[2]} {row['peft'] or 'full'}"
            figures = float(row["tokens_per_s_per_gpu"]), float(row["peak_allocated_bytes"] or 0) or None
            yield Run("fms-acceleration", name, config, CARDS[row["gpu"]], job, *figures, row["plugin"] == "none")


def pre_trainings(folder):
    """Their model is GPT-2's, with an exact GELU and no dropout."""
    for row in rows_of(folder / "llm-foundry.csv"):
        if "fp8" in row["precision"]:
            continue
        length, devices = int(row["seq_len"]), int(row["gpus"])
        config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "activation_function": "gelu"}
        config |= {"n_embd": int(row["hidden"]), "n_head": int(row["heads"]), "n_layer": int(row["layers"])}
        config |= {"n_positions": length, "vocab_size": 50_368, "attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}
        options = "full", "mixed", row["activation_checkpointing"] == "True", int(row["grad_accum"])
        job = Job(int(row["micro_batch"]), length, devices, *options)
        is_plain = devices <= 8 and row["sharding"] == "FULL_SHARD"
        rate = float(row["tokens_per_s_per_gpu"])
        yield Run("llm-foundry", row["model"], config, CARDS[row["gpu"]], job, rate, is_plain=is_plain)


def with_other_layouts(folder):
    """Dense models in bf16 under torchtitan and Megatron, which only the attainable MFU is set against."""
    for row in rows_of(folder / "torchtitan.csv"):
        if "Float8" not in row["common"] + row["variant"]:
            job = Job(int(row["local_batch"]), 8192, int(row["gpus"]))
            config = llama(*LLAMAS[row["model"].rpartition("-")[2]])
            yield Run("torchtitan", row["variant"], config, H100, job, float(row["tokens_per_s_per_gpu"]), None, False)
    for row in rows_of(folder / "simumax-b200.csv"):
        if size := re.match(r"llama3_(\d+b)", row["case"]):
            named = {key: int(value) for key, value in re.findall(r"_(l|dp|mbc|seq)(\d+)", row["case"])}
            hidden, intermediate, _, heads = LLAMAS[size[1].upper()]
            job = Job(1, named.get("seq", 4096), 8, accumulation=named["mbc"])
            rate = named["dp"] * named["mbc"] * job.seq_length / (float(row["step_ms"]) / 1000) / 8
            yield Run(
                "simumax", row["case"], llama(hidden, intermediate, named["l"], heads), "B200", job, rate, None, False
            )


def published_runs(folder):
    return [*fine_tunes(folder), *pre_trainings(folder), *with_other_layouts(folder)]
