"""Records of jobs that never ran, written as docs/record.md describes them and with none of the product's code."""

import json
import secrets
from collections import Counter

BEGAN, PEAK = 1_700_000_000.0, 1e12
INFO = {"model": "llama", "convention": "masked", "flops_source": "formula", "peak_source": "table", "dtype": "bf16"}
INFO |= {"peak_dtype": "bf16", "device": "NVIDIA H100 80GB HBM3", "version": "0.1.0"}


class RankFile:
    """A step does 0.4 s of useful work at the peak, in 0.8 s of compute and 0.2 s of the optimizer."""

    def __init__(self, folder, rank=0, world_size=1, began=BEGAN, warm_up=0.0, peak=PEAK, info=(), **setup):
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / f"rank-{rank:05}-{began:.0f}-{secrets.token_hex(4)}.jsonl"
        self.now, self.totals, self._peak = began, Counter(), peak
        place = {"run": "sft", "rank": rank, "world_size": world_size, "host": f"node{rank // 8}", "pid": 1}
        self.setup = dict(version=1, info=INFO | dict(info), devices=1, peak_flops_per_second=peak, **place | setup)
        self.write("setup", **self.setup)
        if warm_up:
            self._add(1, {"compute": warm_up})
        self.write("warm_up", **self.totals)

    def write(self, kind, **fields):
        with self.path.open("a") as file:
            print(json.dumps({"kind": kind, "timestamp": self.now, **fields}, separators=",:"), file=file)
        return self

    def _add(self, steps, parts):
        seconds = steps * sum(amount for part, amount in parts.items() if part not in ("waited", "padding_flops"))
        self.totals.update({part: steps * amount for part, amount in parts.items() if part != "other"})
        self.totals.update(steps=steps, seconds=seconds, tokens=1000 * steps, model_flops=0.4 * PEAK * steps)
        self.totals.update({"promised_flops": self._peak * seconds} if self._peak else {})
        self.now += seconds

    def train(self, rows, loss=None, **parts):
        """Each row is of 8 steps, and `parts` are the seconds of one."""
        for _ in range(rows):
            self._add(8, {"compute": 0.8, "optimizer": 0.2} | parts)
            self.write("interval", **self.totals, **{} if loss is None else {"loss": loss})
        return self

    def wait(self, seconds):
        self.now += seconds
        return self.write("alive", state="training")


def failed_at_once(folder, rank=0, world_size=1, began=BEGAN, failure="OutOfMemoryError", **setup):
    """A rank that ended no step. Its process had run for 10 s."""
    file = RankFile(folder, rank, world_size, began, peak=None, process_started=began - 10, **setup)
    file.path.write_text(file.path.read_text().splitlines(keepends=True)[0])
    return file.write("end", failure=failure)


DIVERGENCE = {"step": 41, "value": "nan", "last_good_loss": 2.5, "bad_steps": 16}


def slowdown(activity="running", location="train.py:88 upload", seconds=16):
    hotspots = {location: 0.5} if activity == "running" else {}
    found = {"lost_ratio": 0.5, "activity": activity, "phase": "other", "hotspots": hotspots, "waits_at": None}
    return found | {"seconds": seconds}


def job_with_a_slowdown(folder, location="train.py:88 upload", began=BEGAN, **setup):
    """Two ranks, of which rank 1 takes twice as long over 160 steps of 800. Its recovery is noticed late."""
    for rank, added in enumerate(({"communication": 1.0, "waited": 1.0}, {"other": 1.0, "waited": 0.0})):
        file = RankFile(folder, rank, 2, began, **setup).train(40, waited=0.0).train(1, **added)
        file.write("findings", slowdown=slowdown("running" if rank else "awaiting_ranks", location))
        file.train(19, **added).train(3).write("findings").train(37).write("end")
    return folder
