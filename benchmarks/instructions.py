"""The instructions that the agent adds to a training step. Unlike times, they do not depend on the machine's load.

    python -m tests.support.cuda_sim -m benchmarks.instructions [masked | fsdp2]

It runs the loops of `overhead` under valgrind's callgrind, and counts the training thread and autograd's. The
accounting is done on the training thread, so it is counted too. The agent samples by the clock, so it is given one on
which a step takes as long as it does without valgrind.
"""

import gc
import os
import re
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import warnings
from pathlib import Path

# In these the simulator moves bytes, as a GPU does without the host. They are left out of every variant.
COPY_ENGINE = ("cudaMemcpyAsync", "Call::finish_transfers()")
BLOCKS = {"masked": 9, "fsdp2": 3}  # of each variant, which together hold a fair share of the sampled steps


def take_last_dump(folder):
    """Each dump of callgrind's holds the instructions since the one before."""
    dumps = sorted(folder.glob("out.*"), key=lambda path: int(path.suffix[1:]))
    instructions = int(re.search(r"^totals: (\d+)", dumps[-1].read_text(), re.M)[1])
    for path in dumps:
        path.unlink()
    return instructions


def under_callgrind(case, folder, step_seconds):
    sys.path.append(str(folder))
    import callgrind

    time.perf_counter = callgrind.perf_counter  # before the agent is imported
    import torch

    from benchmarks import overhead

    loop = getattr(overhead, f"{case}_loop")()
    variants = {"bare": loop.bare, overhead.AGENT: overhead.with_agent(loop)}
    if case == "masked":
        variants[overhead.BY_HAND] = overhead.by_hand(loop)
    gc.collect()
    gc.freeze()
    callgrind.instrument()
    callgrind.count_this_thread()
    weight = torch.ones(1, device="cuda", requires_grad=True)
    weight.register_hook(lambda _: callgrind.count_this_thread())
    weight.sum().backward()
    loop.bare()
    callgrind.slow_the_clock(loop.bare() / step_seconds)

    loop.meter = lambda: callgrind.dump() or 0  # at both ends of a block
    counts = {}
    for name, run in variants.items():
        run()
        blocks = []
        for _ in range(BLOCKS[case]):
            run()
            blocks.append(take_last_dump(folder) / loop.block_steps)
        counts[name] = statistics.mean(blocks)
        print(f"{name:14}{counts[name]:12,.0f} instructions a step ({min(blocks):,.0f} to {max(blocks):,.0f})")
    added = counts[overhead.AGENT] - counts["bare"]
    print(f"the agent adds {added:,.0f}, which is {added / counts['bare']:.1%} of a bare step")
    if case == "masked":
        print(f"that is {added / (counts[overhead.BY_HAND] - counts['bare']):.2f} times what the gauges by hand add")


def main(case="masked"):
    from benchmarks import overhead

    loop = getattr(overhead, f"{case}_loop")()
    step_seconds = statistics.median(loop.bare() for _ in range(5))
    with tempfile.TemporaryDirectory() as folder:
        source, headers = Path(__file__).with_name("callgrind.c"), sysconfig.get_path("include")
        subprocess.run(
            ["gcc", "-O2", "-shared", "-fPIC", f"-I{headers}", source, "-o", f"{folder}/callgrind.so"], check=True
        )
        options = ["--quiet", "--instr-atstart=no", "--collect-atstart=no", f"--callgrind-out-file={folder}/out"]
        options += [f"--toggle-collect={function}" for function in COPY_ENGINE]
        child = [sys.executable, "-m", __spec__.name, case, folder, str(step_seconds)]
        subprocess.run(["valgrind", "--tool=callgrind", *options, *child], check=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if len(sys.argv) > 2:
        under_callgrind(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]))
    else:
        main(*sys.argv[1:])
    sys.stdout.flush()
    os._exit(0)  # a process group would wait for the rank that is not there
