"""Starts a Ray cluster, and runs drivers that join it. It prints what each said and returned.

Ray asks cloud metadata addresses, so this must run in a network namespace of its own.
"""

import json
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import ray

HOOK = {"worker_process_setup_hook": "exporter.integrations.ray.start_in_worker"}


def train_in_worker():
    import ray.train.torch
    import torch

    from exporter import api
    from tests.support.models import llama, tokens
    from tests.support.processes import Scrape, eventually

    model = ray.train.torch.prepare_model(llama())
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(4):
        model(input_ids=(ids := tokens(2, 16)), labels=ids).loss.backward()
        optimizer.step()

    def all_steps():
        page = Scrape(api.running().port)
        return [sample.value for sample in page.all("training_steps_total")] == [3, 3] and page

    if ray.train.get_context().get_world_rank() == 0:
        page = eventually(all_steps)
        shown = {
            name: [each.value for each in page.all(f"training_{name}_total")] for name in ("tokens", "model_flops")
        }
        (Path.home() / "shown.json").write_text(json.dumps(shown))
    torch.distributed.barrier()


def with_hook(address):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    ray.init(address, runtime_env=HOOK)
    has_torch = ray.get(ray.remote(lambda: "torch" in sys.modules).remote())
    storage = RunConfig(storage_path=str(Path.home() / "results"))
    TorchTrainer(train_in_worker, scaling_config=ScalingConfig(num_workers=2), run_config=storage).fit()
    return {"idle_worker_has_torch": has_torch, **json.loads((Path.home() / "shown.json").read_text())}


def end_in_worker(config):
    import torch

    import exporter

    model = torch.nn.Linear(2, 2)
    exporter.start(model, port=config["port"])
    while not Path(config["seen"]).exists():
        time.sleep(0.1)
    if config["fails"]:
        raise KeyError


def scraped_until_the_end(address):
    """What a scraper that comes every second last sees of a function that returns, and of one that raises."""
    from ray.train import RunConfig, ScalingConfig, TrainingFailedError
    from ray.train.torch import TorchTrainer

    ray.init(address)
    last = {}

    def scrape(port, seen):
        asking = Request(f"http://127.0.0.1:{port}/metrics", headers={"X-Prometheus-Scrape-Timeout-Seconds": "1"})
        for _ in range(300):
            with suppress(OSError), build_opener(ProxyHandler({})).open(asking) as page:
                last[seen.name] = re.findall(r'_(?:state|failure){.*(?:state|cause)="(\w+)"', page.read().decode())
                seen.touch()
            time.sleep(1)

    for port, fails in ((9001, False), (9002, True)):
        seen = Path.home() / ("raises" if fails else "returns")
        threading.Thread(target=scrape, args=(port, seen), daemon=True).start()
        config = {"port": port, "seen": str(seen), "fails": fails}
        options = {"scaling_config": ScalingConfig(), "run_config": RunConfig(storage_path=str(Path.home() / "ends"))}
        with suppress(TrainingFailedError):
            TorchTrainer(end_in_worker, train_loop_config=config, **options).fit()
    return last


def started_in_driver(address):
    import exporter

    agent = exporter.start()
    ray.init(address)
    ray.get([ray.remote(lambda: 1).remote() for _ in range(2)])
    return {"unavailable": agent.snapshot().unavailable}


def under_run(address):
    ray.init(address)
    return {}


def main():
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
    (Path.home() / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    results = {}
    with tempfile.TemporaryDirectory() as folder:  # a short path, for its sockets
        cluster = ray.init(num_cpus=3, include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=folder)
        try:
            for driver in ("with_hook", "scraped_until_the_end", "started_in_driver", "under_run"):
                command = [sys.executable, "-m", __spec__.name, driver, cluster.address_info["gcs_address"]]
                prefix = [sys.executable, "-m", "exporter", "run", "--"] * (driver in ("with_hook", "under_run"))
                done = subprocess.run([*prefix, *command], capture_output=True, text=True, timeout=300)
                assert done.returncode == 0, done.stderr
                said = [line for line in done.stderr.splitlines() if "Ray driver" in line]
                returned = next(line for line in done.stdout.splitlines() if line.startswith("{"))
                results[driver] = {"said": said, **json.loads(returned)}
        finally:
            ray.shutdown()
    return results


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2]) if sys.argv[1:] else main()), flush=True)
    ray.shutdown()
