"""The host's memory in real jobs, and the messages of other allocators."""

import gc
import json
import mmap
import sys

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from exporter.core.memory import OutOfMemory
from exporter.diagnosis import memory as watching
from exporter.diagnosis.memory_words import is_near_limit, near_limit, out_of_memory_lines
from exporter.diagnosis.rank_evidence import RankEvidence
from exporter.diagnosis.rules import memory_growth
from exporter.recording import active
from exporter.runtime import memory as system
from tests.support.memory import failure_of, watch
from tests.support.processes import python

MIB, GIB = 2**20, 2**30
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


class Job:
    def __init__(self):
        self.model = torch.nn.Linear(32, 32)
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def step(self, rows=8):
        self.model(torch.ones(rows, 32)).sum().backward()
        self.optimizer.step()


def touched(size):
    """Pages of its own, whatever the heap has free."""
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    pages[:: mmap.PAGESIZE] = bytes(size // mmap.PAGESIZE)
    return pages


@pytest.fixture
def container(monkeypatch, tmp_path):
    """A function that sets the use of a stand-in container of 1 GiB, besides its cached files."""
    (tmp_path / "own").write_text("0::/\n")
    (tmp_path / "memory.max").write_text(f"{GIB}\n")
    (tmp_path / "memory.stat").write_text(f"inactive_file {MIB}\nactive_file {2 * MIB}\n")
    monkeypatch.setattr(system, "CGROUPS", tmp_path)
    monkeypatch.setattr(system, "OWN_CGROUPS", tmp_path / "own")
    return lambda used: (tmp_path / "memory.current").write_text(f"{used + 3 * MIB}\n")


def test_the_host_is_near_its_limit_if_it_is_nearly_full_or_about_to_be(container):
    memory, near = watch(), []
    for used in (100, 300, 700, 710, 1000):
        container(used * MIB)
        memory.review()
        near.append(is_near_limit(memory.host))
    assert near[1:] == [False, True, False, True]
    assert "1000 MiB of the host's memory limit of 1 GiB was in use (98%)" in near_limit(memory.host)


def test_a_killed_worker_is_out_of_memory_only_near_the_limit(container):
    memory, error = watch(), RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed. ")
    container(500 * MIB)
    memory.review()
    assert memory.out_of_memory(error) is None
    container(1000 * MIB)
    memory.review()
    container(500 * MIB)
    assert memory.out_of_memory(error)["free_bytes"] == 24 * MIB


@linux
@pytest.mark.parametrize(
    ("used", "planned", "is_said"),
    [(900, None, True), (0, None, False), (900, 31, False)],
    ids=["with little room", "while it may be a cache", "in a job that ends first"],
)
def test_a_leak_on_the_host_is_said_once_it_is_a_threat(container, said, monkeypatch, used, planned, is_said):
    monkeypatch.setattr(watching, "SHARE_SECONDS", 1e6)  # however slow the machine
    container(used * MIB)
    memory, job, kept = watch(), Job(), []
    monkeypatch.setattr(active.recorder.trainings, "planned_steps", lambda: planned)
    for _ in range(30):
        job.step()
        kept.append(touched(2 * MIB))
    memory.review()
    memory.review()
    assert len([each for each in said() if "Host memory grows steadily" in each]) == is_said
    if is_said:
        assert memory.growth["bytes_per_step"] == pytest.approx(2 * MIB, rel=0.05)
        assert memory.growth["steps_left"] == pytest.approx(124 / 2, rel=0.05)


class Copied(torch.utils.data.Dataset):
    """Reading a sample writes to 4 MiB that the worker shares with its parent, as counting references does."""

    def __init__(self, length):
        self.pages, self.length = [touched(4 * MIB) for _ in range(30)], length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.pages[index % 30][:: mmap.PAGESIZE] = b"x" * (4 * MIB // mmap.PAGESIZE)
        return index


@linux
@pytest.mark.parametrize(("length", "is_said"), [(10_000, True), (30, False)], ids=["long epoch", "short epoch"])
def test_pages_that_a_worker_copies_are_growth_unless_its_epoch_ends_in_time(container, monkeypatch, length, is_said):
    monkeypatch.setattr(watching, "WORKER_TIME_SHARE", 1e6)
    monkeypatch.setattr(watching, "MOST_SHARE", 0.05)
    container(500 * MIB)
    memory, job = watch(), Job()
    batches = iter(DataLoader(Copied(length), num_workers=1, prefetch_factor=1, multiprocessing_context="fork"))
    for _ in range(26):
        next(batches)
        job.step()
        assert batches._data_queue._reader.poll(60)  # the worker has read the next sample
        memory.review()
    assert bool(memory.growth) == is_said
    if is_said:
        assert memory.growth["in_workers"]
        assert memory.growth["bytes_per_step"] == pytest.approx(4 * MIB, rel=0.1)


def test_the_finding_has_the_rank_that_is_full_first_and_promises_no_speed():
    slow, quick = ({"kind": "device", "bytes_per_step": MIB, "steps_left": left} for left in (9000, 1200))
    ranks = [RankEvidence(0), RankEvidence(1, memory_growth=slow), RankEvidence(2, memory_growth=quick)]
    (finding,) = (each.as_json() for each in memory_growth(ranks))
    assert (finding["cause"], finding["ranks"], finding["speedup_at_most"]) == ("memory_growth", [1, 2], None)
    assert "by 1 MiB a step. At that rate it is full within about 1,200 steps" in finding["evidence"]
    assert not memory_growth(ranks[:1])


@pytest.mark.parametrize("ask", [lambda: torch.empty(2**55), lambda: np.empty(2**54)], ids=["torch", "numpy"])
def test_an_impossible_size_is_blamed_on_its_shape_even_with_a_frozen_heap(ask):
    memory, job = watch(), Job()
    job.step()
    gc.freeze()
    report, _ = failure_of(memory, ask)
    weights = 4 * (32 * 32 + 32)
    assert (report["kind"], report["asked_bytes"]) == ("host", 2**57)
    assert (report["weight_bytes"], report["gradient_bytes"]) == (weights, weights)
    assert report["optimizer_bytes"] == 2 * weights + 2 * 4  # and a count of steps for each of two tensors
    assert "Check its shape" in out_of_memory_lines(report)[1]
    assert msgspec.json.decode(json.dumps(report), type=OutOfMemory) == report


def test_a_failure_in_an_optimizers_closure_is_not_the_updates():
    memory, job = watch(), Job()
    job.step()
    job.step()

    def closure():
        return job.model(torch.ones(9, 32)) + torch.empty(2**55)

    report, _ = failure_of(memory, lambda: job.optimizer.step(closure))
    assert report["during"] == "training"
    assert report["batch"] == {"rows": 9, "size": 9 * 32, "unit": "values", "largest_before": 8 * 32}


EXHAUSTED = """
import json, resource, psutil, torch
from exporter.diagnosis.memory_words import out_of_memory_lines
from tests.support.memory import watch
memory, model, kept = watch(), torch.nn.Linear(32, 32), [None] * 10**6
optimizer = torch.optim.SGD(model.parameters())
for step in range(10**6):
    if step == 2:
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**28, -1))
    if step < 40:
        model(torch.ones(8, 32)).sum().backward()
        optimizer.step()
    try:
        kept[step] = bytes(2**22 if step < 40 else 2**10)
    except MemoryError as error:
        report = memory.out_of_memory(error)
        print(json.dumps([report, *out_of_memory_lines(report)]))
        break
del kept
"""


@linux
@pytest.mark.slow
def test_the_report_is_whole_when_not_even_a_kilobyte_can_be_had():
    report, evidence, advice = json.loads(python(EXHAUSTED).stdout)
    assert (report["limited_by"], report["weight_bytes"]) == ("address_space", 4 * (32 * 32 + 32))
    assert report["free_bytes"] < 2 * MIB
    assert "ulimit -v" in evidence
    assert "leak" in advice


NATIVE = (
    "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total capacity of 40.00 GiB of which 512.00 MiB is "
    "free. Process 77 has 20.00 GiB memory in use. Including non-PyTorch memory, this process has 19.50 GiB memory in "
    "use. Of the allocated memory 18.00 GiB is allocated by PyTorch, with 24.00 MiB allocated in private pools (e.g., "
    "CUDA Graphs), and 512.00 MiB is reserved by PyTorch but unallocated."
)
ASYNCHRONOUS = (
    "Allocation on device 0 would exceed allowed memory. (out of memory)\nCurrently allocated     : 21.00 GiB\n"
    "Requested               : 2.00 GiB\nDevice limit            : 22.00 GiB\nFree (according to CUDA): 8.00 MiB\n"
    "PyTorch limit (set by user-supplied memory fraction)\n                        : 17179869184.00 GiB"
)
MPS = (
    "MPS backend out of memory (MPS allocated: 8.00 GiB, other allocations: 512.00 MiB, max allowed: 9.00 GiB). "
    "Tried to allocate 1024.00 MiB on private pool."
)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (
            torch.OutOfMemoryError(NATIVE),
            {"device": 1, "asked_bytes": 2 * GIB, "free_bytes": GIB / 2, "limit_bytes": 40 * GIB}
            | {"rest_bytes": 18 * GIB, "reserve_bytes": GIB / 2, "context_bytes": GIB, "other_process_bytes": 20 * GIB},
        ),
        (torch.OutOfMemoryError(ASYNCHRONOUS), {"asked_bytes": 2 * GIB, "free_bytes": 8 * MIB, "rest_bytes": 21 * GIB}),
        (RuntimeError(MPS), {"kind": "device", "asked_bytes": GIB, "free_bytes": GIB / 2, "limit_bytes": 9 * GIB}),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate more than 1EB memory."), {"asked_bytes": 2**60}),
        (torch.OutOfMemoryError("Allocation on device "), {"kind": "device"}),
        (RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be..."), {"by_library": True}),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), {"by_library": True}),
        (RuntimeError("NCCL error in: x.cpp:1\nLast error:\nCuda failure 2 'out of memory'"), {"by_library": True}),
        (RuntimeError("Triton Error [CUDA]: out of memory"), {"by_library": True}),
        (RuntimeError("unable to write to file </torch_1_2_0>: No space left on device (28)"), {"kind": "shared"}),
        (OSError(12, "Cannot allocate memory"), {"kind": "host"}),
        (MemoryError(), {"kind": "host"}),
    ],
    ids=lambda value: str(value)[:20] if isinstance(value, Exception) else "",
)
def test_a_failed_allocation_is_found_behind_other_errors(error, expected):
    outer = SystemExit(1)
    outer.__context__ = ValueError("the step failed")
    outer.__context__.__cause__, error.__context__ = error, outer
    assert watch().out_of_memory(outer).items() >= expected.items()


def test_other_errors_are_none():
    memory = watch()
    for error in (
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("out of resource: shared memory, Required: 262144, Hardware limit: 232448"),
        RuntimeError("NCCL error. Call to ibv_reg_mr failed with error Cannot allocate memory"),
        OSError(28, "No space left on device"),
        KeyError("CUDA out of memory"),
    ):
        assert memory.out_of_memory(error) is None


FULL = {"kind": "device", "asked_bytes": GIB, "free_bytes": GIB // 2, "limit_bytes": 80 * GIB, "during": "training"}
SAME = {"rows": 8, "size": 4096, "unit": "tokens", "largest_before": 4096}
LEAK = {"kind": "device", "bytes_per_step": MIB, "steps_left": 30_000, "grown_bytes": 64 * MIB}


@pytest.mark.parametrize(
    ("facts", "change"),
    [
        ({"batch": SAME, "reserve_bytes": GIB, "outside_bytes": 2 * GIB}, "smaller micro-batch"),
        ({"batch": SAME | {"size": 4100}}, "smaller micro-batch"),
        ({"batch": SAME | {"size": 9000}, "asked_bytes": 100 * GIB}, "longest samples"),
        ({"batch": SAME | {"size": 9000}, "growth": LEAK}, "longest samples"),
        ({"batch": SAME, "growth": LEAK | {"grown_bytes": 20 * GIB}}, "leak"),
        ({"other_process_bytes": 30 * GIB}, "Other processes hold 30 GiB"),
        ({"other_process_bytes": 10 * GIB, "asked_bytes": 40 * GIB}, "smaller micro-batch"),
        ({"other_process_bytes": 30 * GIB, "needed_bytes": 112 * GIB}, "no batch is small enough"),
        ({"needed_bytes": 112 * GIB, "is_distributed": True}, "FSDP or ZeRO"),
        ({"needed_bytes": 112 * GIB, "is_distributed": True, "is_sharded": True}, "over more ranks"),
        ({"reserve_bytes": 20 * GIB}, "expandable_segments"),
        ({"reserve_bytes": 20 * GIB, "expands_segments": True}, "smaller micro-batch"),
        ({"reserve_bytes": 20 * GIB, "by_library": True}, "empty_cache"),
        ({"during": "between_steps"}, "No forward"),
    ],
)
def test_the_change_fits_the_facts(facts, change):
    assert change in out_of_memory_lines(FULL | facts)[1]


SIZES = dict.fromkeys((name for name in OutOfMemory.__annotations__ if name.endswith("_bytes")), st.integers(0, 2**63))


@settings(max_examples=30)
@given(st.fixed_dictionaries({}, optional=SIZES | {"kind": st.text(max_size=3) | st.sampled_from(["host", "device"])}))
def test_any_part_of_a_report_has_words(report):
    assert all(line.endswith(".") for line in out_of_memory_lines(report))
