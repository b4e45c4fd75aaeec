"""Times `mfu-exporter summary --html` on the record of a large job's day. It needs 4 MB of disk for each rank.

python -m benchmarks.record [RANKS]
"""

import os
import sys
import tempfile
from pathlib import Path

from benchmarks.traces import once
from tests.support.records import PEAK, RankFile, slowdown

DAY_SECONDS, FINDINGS_EVERY = 86400, 60  # rows
STEP = {"data": 0.0123, "communication": 0.0617, "waited": 0.0617, "padding_flops": 0.0123 * PEAK}


def write(folder, ranks):
    """The ranks' rows are the same, but for the first."""
    file = RankFile(folder, 0, ranks, warm_up=90)
    while file.totals["seconds"] < DAY_SECONDS:
        is_slow = file.totals["steps"] // (8 * FINDINGS_EVERY) % 10 == 5
        file.train(FINDINGS_EVERY, **STEP, other=1.0 * is_slow)
        file.write("findings", shares={"padding": 0.06}, slowdown=slowdown(seconds=1000) if is_slow else None)
    text = file.path.read_text()
    for rank in range(1, ranks):
        (folder / f"rank-{rank:05}-copy.jsonl").write_text(text.replace('"rank":0', f'"rank":{rank}', 1))
    return ranks * len(text)


def forget_cached_pages(folder):
    os.sync()
    for path in folder.iterdir():
        with path.open() as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(ranks="1024"):
    with tempfile.TemporaryDirectory() as name:
        size = write(folder := Path(name), int(ranks))
        forget_cached_pages(folder)
        command = [sys.executable, "-m", "exporter", "summary", name, "--html", f"{name}/page.html"]
        for way in ("from disk", "cached"):
            seconds, megabytes, _ = once(command)
            print(f"{ranks} ranks, {size / 1e9:.2f} GB, {way}: {seconds:.1f} s, {megabytes:.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
