"""Child processes and servers on loopback, each ended by the test that started it."""

import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import urllib.parse
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.shared import ROOT

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _ports():
    """Below those that the kernel hands out, and apart from other workers', so none is taken before it is used."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    own = range(10_000 + worker % 16 * 1200, 10_000 + (worker % 16 + 1) * 1200)
    return itertools.islice(itertools.cycle(own), os.getpid() * 101 % len(own), None)


_PORTS = _ports()


def free_port():
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def program(name):
    """One on the PATH, beside this Python, or installed by `make tools`."""
    path = os.pathsep.join((os.environ["PATH"], str(Path(sys.executable).parent), str(ROOT / ".tools/bin")))
    return shutil.which(name, path=path) or pytest.skip(f"needs {name}: see docs/development.md")


def newer(name):
    """Prometheus 3, its promtool, VictoriaMetrics or vmalert."""
    return shutil.which(name, path=ROOT / ".tools/sid") or pytest.skip(f"needs the newer {name}: make tools")


def environment(**variables):
    path = os.environ["PYTHONPATH"] if "CUDA_SIM" in os.environ else str(ROOT)  # which leads to its torch
    return {**os.environ, "PYTHONPATH": path, **{name: str(value) for name, value in variables.items()}}


def run(*command, check=True, timeout=300, cwd=None, stdin=None, **variables):
    done = subprocess.run(
        list(map(str, command)),
        env=environment(**variables),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=cwd,
    )
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def python(code, **options):
    return run(sys.executable, "-c", textwrap.dedent(code), **options)


def cli(*arguments, **options):
    return run(sys.executable, "-m", "exporter", *arguments, **options)


def torchrun(ranks):
    address = ("--master-addr", "127.0.0.1", "--master-port", free_port())
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, *address]


@contextmanager
def background(*command, log=None, **variables):
    """Yields the process. It and its descendants are gone afterwards. A failure shows the end of what it printed."""
    with open(log, "w") if log else tempfile.NamedTemporaryFile("w") as output:
        process = subprocess.Popen(list(map(str, command)), env=environment(**variables), stdout=output, stderr=output)
        try:
            yield process
        except AssertionError:
            print(f"{command}: exit code {process.poll()}", Path(output.name).read_text(errors="replace")[-3000:])
            raise
        finally:
            kill_tree(process)


def kill_tree(process, how=signal.SIGKILL):
    if process.poll() is None:
        for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(how)
    process.wait()


def eventually(look, seconds=90):
    """The first true result of `look()`."""
    deadline, problem = time.monotonic() + seconds, None
    while time.monotonic() < deadline:
        try:
            if result := look():
                return result
        except (OSError, LookupError) as error:
            problem = error
        time.sleep(0.1)
    raise AssertionError(f"not within {seconds} s; last error: {problem!r}")


def get(url, timeout=20):
    with _OPENER.open(url, timeout=timeout) as response:
        return response.read().decode()


class Scrape:
    def __init__(self, port):
        self.text = get(f"http://127.0.0.1:{port}/metrics")
        self.samples = [sample for family in text_string_to_metric_families(self.text) for sample in family.samples]

    def all(self, name, **labels):
        wanted = {key: str(value) for key, value in labels.items()}.items()
        return [sample for sample in self.samples if sample.name == name and wanted <= sample.labels.items()]

    def value(self, name, **labels):
        found = self.all(name, **labels)
        assert len(found) <= 1
        return found[0].value if found else None

    def _by_rank(self, name, label):
        return {int(sample.labels["rank"]): sample.labels[label] for sample in self.all(name)}

    def states(self):
        return self._by_rank("training_state", "state")

    def causes(self):
        return self._by_rank("training_failure", "cause")


class Prometheus:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"

    def api(self, path, **parameters):
        return json.loads(get(f"{self.url}/api/v1/{path}?{urllib.parse.urlencode(parameters)}", 120))["data"]

    def query(self, expression):
        return self.api("query", query=expression)["result"]

    def value(self, expression):
        return float(self.query(expression)[0]["value"][1])


@contextmanager
def prometheus(folder, config, binary=None):
    port = free_port()
    (folder / "prometheus.yml").write_text(json.dumps(config))
    flags = (f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data")
    command = (binary or program("prometheus"), *flags, f"--web.listen-address=127.0.0.1:{port}")
    with background(*command, log=folder / "prometheus.log"):
        eventually(lambda: get(f"http://127.0.0.1:{port}/-/ready"))
        yield Prometheus(port)


def scraping(*ports, interval="1s", **more):
    targets = [{"targets": [f"127.0.0.1:{port}" for port in ports]}]
    timing = {"scrape_interval": interval, "evaluation_interval": interval}
    return {"global": timing, "scrape_configs": [{"job_name": "training", "static_configs": targets}], **more}
