"""Runs a scenario's launches as a scheduler would, with each rank on a node of its own."""

import math
import shutil
import signal
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.processes import background, eventually, free_port

from . import forking

LATEST_FAULT_SECONDS = 1200


@contextmanager
def launcher(checkout, nvml_library):
    """Yields the socket of a server that starts ranks, with the agent of `checkout`."""
    variables = {"PYTHONPATH": checkout, "LD_LIBRARY_PATH": nvml_library, "OMP_NUM_THREADS": 1}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "ranks"
        with background(sys.executable, forking.__file__, path, **variables):
            eventually(path.exists, 300)
            yield path


class Job:
    def __init__(self, scenario, folder, launcher):
        self.scenario, self.folder, self._launcher = scenario, folder / scenario.name, launcher
        self.ports = [free_port() for _ in range(scenario.ranks)]
        self.began = None  # when the first fault did
        self.has_run_out = False  # of launches
        self._master_port, self._stopping = free_port(), threading.Event()
        self._variables = {
            "GLOO_SOCKET_IFNAME": "lo",
            "MFU_EXPORTER_RUN": scenario.name,
            "MFU_EXPORTER_LINGER_SECONDS": 20,
            "MFU_EXPORTER_PEAK_FLOPS": 1e7,
        } | scenario.variables
        self.folder.mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("train.py"), self.folder)

    def node(self, rank):
        return f"{self.scenario.name}-{rank}"

    def targets(self):
        """The label `team` tells which scenario an alert is about, even if its job has no name."""
        return [
            {"targets": [f"127.0.0.1:{port}"], "labels": {"node": self.node(rank), "team": self.scenario.name}}
            for rank, port in enumerate(self.ports)
        ]

    def _rank(self, launch, rank):
        scenario = self.scenario
        variables = self._variables | {"MFU_EXPORTER_PORT": self.ports[rank]}
        variables["FAKE_NVML_STATE"] = self.folder / f"gpu-{rank}"
        if scenario.ranks > 1:
            variables |= {"RANK": rank, "GROUP_RANK": rank, "WORLD_SIZE": scenario.ranks}
            variables |= {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
            variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self._master_port}
        if scenario.slurm_jobs:
            variables |= {"SLURM_JOB_ID": scenario.slurm_jobs[launch], "SLURM_JOB_NAME": scenario.name}
        arguments = (scenario.faults[launch], scenario.healthy_steps, scenario.timeout_seconds)
        return forking.Rank(
            self._launcher,
            (self.folder / "train.py", *arguments),
            self.folder / f"launch-{launch}-rank-{rank}.log",
            {name: value for name, value in variables.items() if value is not None},
        )

    def _supervise(self, ranks, fault):
        """Until the ranks have ended. A preemption, or the failure of one, has SIGTERM sent to all."""
        cue = self.folder / "began"
        while None in (codes := [rank.poll() for rank in ranks]) and not self._stopping.wait(0.5):
            if self.began is None and cue.exists():
                self.began = cue.stat().st_mtime
            if any(codes) or (fault == "preempted" and self.began):
                for rank in ranks:
                    rank.send_signal(signal.SIGTERM)
        if self.began is None and cue.exists():
            self.began = cue.stat().st_mtime

    def _launch_all(self):
        for launch, fault in enumerate(self.scenario.faults):
            with ExitStack() as stack:
                ranks = [stack.enter_context(self._rank(launch, rank)) for rank in range(self.scenario.ranks)]
                self._supervise(ranks, fault)
            if self.began is None or self._stopping.is_set():
                break
            if fault == "finish" and self.scenario.faults[launch + 1 :]:  # the fault is yet to come
                (self.folder / "began").unlink()
                self.began = None
        self.has_run_out = True

    @contextmanager
    def running(self):
        thread = threading.Thread(target=self._launch_all)
        thread.start()
        try:
            yield self
        finally:
            self._stopping.set()
            thread.join()


def scraping(jobs, interval):
    targets = [target for job in jobs for target in job.targets()]
    return {
        "global": {"scrape_interval": interval},
        "scrape_configs": [{"job_name": "training", "static_configs": targets}],
    }


def watch(jobs):
    """Until each has been watched for its time."""
    deadline = time.time() + LATEST_FAULT_SECONDS
    while any(time.time() < (job.began or math.inf) + job.scenario.watched_seconds for job in jobs):
        for job in jobs:
            if (job.has_run_out or time.time() > deadline) and job.began is None:
                logs = "".join(path.read_text()[-2000:] for path in sorted(job.folder.glob("*.log")))
                raise RuntimeError(f"{job.scenario.name} did not reach its fault:\n{logs}")
        time.sleep(1)
