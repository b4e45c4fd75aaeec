"""How the time and memory of `mfu-exporter perplexity`'s tokenizing grow with a sample's turns and length.

    python -m benchmarks.long_samples

Each case runs in its own process, from reading the file to the tokens, with SmolLM2's tokenizer and chat template.
"""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

from transformers import AutoTokenizer

from exporter.tools.perplexity.datasets import Dataset
from exporter.tools.perplexity.job import Job
from tests.support.processes import run

SENTENCE = "The harbour froze early that year. "


def chat(exchanges, sentences):
    turns = [{"role": role, "content": SENTENCE * sentences} for role in ("user", "assistant")]
    return {"messages": turns * exchanges}


def text(megabytes):
    return SENTENCE * int(megabytes * 1e6 / len(SENTENCE))


# The record, the stage, the template and the cutoff.
CASES = {
    "200 exchanges, all scored": lambda: (chat(200, 6), "sft", None, 10**9),
    "2,000 exchanges, all scored": lambda: (chat(2000, 6), "sft", None, 10**9),
    "a response of 5 MB, cut": lambda: ({"instruction": "Go.", "output": text(5)}, "sft", None, 1024),
    "the same, as LLaMA-Factory cuts": lambda: ({"instruction": "Go.", "output": text(5)}, "sft", "default", 1024),
    "a text of 5 MB, cut": lambda: ({"text": text(5)}, "pt", None, 1024),
    "a text of 0.5 MB, packed": lambda: ({"text": text(0.5)}, "pt", "default", 1024),
    "a text of 5 MB, packed": lambda: ({"text": text(5)}, "pt", "default", 1024),
}


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def measure(name, path):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.apply_chat_template(chat(1, 1)["messages"])
    record, stage, template, cutoff = CASES[name]()
    path.write_text(json.dumps(record))
    job, before, began = Job(stage, template, cutoff, None, False), peak_megabytes(), time.process_time()
    found = job.encode(job.read([Dataset([path])]), tokenizer, None, lambda done: None)
    seconds, tokens = time.process_time() - began, sum(sum(each.scored) for each in found)
    print(f"{name:32} {tokens:9,} scored tokens {seconds:6.2f} s, {peak_megabytes() - before:4.0f} MB more at the peak")


if __name__ == "__main__":
    if sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            measure(sys.argv[1], Path(folder, "data.jsonl"))
    else:
        for name in CASES:
            print(run(sys.executable, "-m", "benchmarks.long_samples", name).stdout, end="")
