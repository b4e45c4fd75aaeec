"""Feeds a real Prometheus 2,048 simulated ranks on loopback, under the default rules.

    python -m benchmarks.scale [RUNS [PROMETHEUS]]

The ranks are on 256 nodes, as RUNS equal runs: 256 by default. PROMETHEUS is version 3 unless a path is given.
Each node's page is made by the agent's own collector, with every GPU reading. Once the rates' window has filled, the
recorded series are copied back over three hours, so that the rules' and the dashboards' long ranges are full too.
Last, every rank vanishes at once. It takes 13 minutes, and fails if the median evaluation takes over 1.5 s.
"""

import json
import re
import signal
import socket
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil

import exporter
from contrib.generate import rules
from exporter.devices.nvml import _READINGS, THROTTLE_BITS
from exporter.sinks.prometheus.page import ExpositionRenderer
from tests.support.dashboards import ask, queries
from tests.support.models import Loop, llama, mask_of, tokens
from tests.support.processes import eventually, newer, program, prometheus, run

NODES, RANKS_A_NODE = 256, 8
RANKS = NODES * RANKS_A_NODE
SCRAPE_SECONDS, RULE_SECONDS, FILL_SECONDS, HISTORY_SECONDS, EVALUATIONS = 15, 30, 300, 3 * 3600, 5
LABELS = {"team": "nlp", "owner": "ada"}
RECORDED = '{__name__=~"(rank|pod|run):training_.*"}'
DRAWN = "|".join(
    {name for _, query, instant in queries(60) if not instant for name in re.findall(r"(?<![\w:])training_\w+", query)}
)
_TOTALS = ("steps", "model_flops", "promised_flops", "padding_flops", "tokens", "samples", "wall_seconds", "gc_seconds")


def real_snapshot():
    """That of a job which has run for long enough to export its ledger and a finding."""
    loop, batch = Loop(llama(), port=0, summary=False), tokens(2, 16)
    while True:
        now = loop.step(input_ids=batch, labels=batch, attention_mask=mask_of([16, 9], 16)).now
        if "recent" in now.evidence and now.findings:
            exporter.stop()
            return now


def rank_now(base, rank, run_size, began):
    """`base`, as if its steps had gone on repeating since `began`."""
    times, uuid = (time.monotonic() - began) / base.wall_seconds, f"GPU-{rank:032x}"
    return replace(
        base,
        **{name: getattr(base, name) * times for name in _TOTALS},
        run=f"run-{rank // run_size}",
        rank=rank % run_size,
        world_size=run_size,
        info={**base.info, "device": "NVIDIA H100 80GB HBM3"},
        phase_seconds={phase: seconds * times for phase, seconds in base.phase_seconds.items()},
        sync_wait_seconds=base.wall_seconds * times * (0.05 + rank % 7 / 100),
        sync_waiting=False,
        wait_shares={"communication": 0.05 + rank % 7 / 100},
        allocator_peak_bytes=2**34,
        allocator_retries=0,
        last_step_timestamp=time.time(),
        gpus={uuid: dict.fromkeys([*_READINGS, "tensor_active_ratio"], 0.5 + rank % 10)},
        gpu_throttling={uuid: dict.fromkeys(THROTTLE_BITS, 0) | {"power_cap": 1}},
    )


def serve(base, run_size):
    began, pages = time.monotonic(), defaultdict(ExpositionRenderer)

    class Node(BaseHTTPRequestHandler):
        def do_GET(self):
            first = int(self.path.lstrip("/")) * RANKS_A_NODE
            page = pages[first].render(
                [rank_now(base, first + n, run_size, began) for n in range(RANKS_A_NODE)], LABELS
            )
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            with suppress(ConnectionError):  # a scrape that timed out, which the count of ranks shows
                self.end_headers()
                self.wfile.write(page)

        def log_message(self, *args):
            pass

    ThreadingHTTPServer.request_queue_size = socket.SOMAXCONN
    server = ThreadingHTTPServer(("127.0.0.1", 0), Node)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def add_history(server, folder, until):
    """Each series that is recorded or drawn, at its present value. Prometheus finds the new blocks within a minute."""
    with (folder / "history").open("w") as history:
        for series in server.query(RECORDED) + server.query(f'{{__name__=~"{DRAWN}", run="run-0"}}'):
            name = series["metric"].pop("__name__")
            moments = range(until - HISTORY_SECONDS, until, RULE_SECONDS if ":" in name else SCRAPE_SECONDS)
            labels = ",".join(f"{label}={json.dumps(value)}" for label, value in series["metric"].items())
            history.writelines(f"{name}{{{labels}}} {series['value'][1]} {moment}\n" for moment in moments)
        history.write("# EOF\n")
    run(program("promtool"), "tsdb", "create-blocks-from", "openmetrics", folder / "history", folder / "data")
    eventually(lambda: server.value("min(count_over_time(run:training_mfu_healthy:ratio[2h]))") > 200, 180)


def evaluations(server, count):
    """The groups' last evaluations, at intervals."""
    for _ in range(count):
        time.sleep(RULE_SECONDS)
        groups = server.api("rules")["groups"]
        assert {rule["health"] for group in groups for rule in group["rules"]} == {"ok"}
        yield groups


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def scraping_cpu_seconds(process):
    """What a rule interval costs Prometheus while it has no rules, once it has met every series."""
    time.sleep(2 * SCRAPE_SECONDS)
    before = cpu_seconds(process)
    time.sleep(RULE_SECONDS)
    return cpu_seconds(process) - before


def total_seconds(groups):
    return sum(group["evaluationTime"] for group in groups)


def query_seconds(server):
    for title, query, instant in queries(HISTORY_SECONDS, run="run-0", other="run-1"):
        began = time.perf_counter()
        ask(server, query, instant, HISTORY_SECONDS, RULE_SECONDS)
        yield time.perf_counter() - began, title


def main(runs=256, binary=None):
    runs, binary = int(runs), binary or newer("prometheus")
    nodes, began = serve(real_snapshot(), RANKS // runs), int(time.time())
    targets = [
        {
            "targets": [f"127.0.0.1:{nodes.server_port}"],
            "labels": {"__metrics_path__": f"/{n}", "instance": f"node-{n}", "node": f"node-{n}", "pod": f"pod-{n}"},
        }
        for n in range(NODES)
    ]
    config = {
        "global": {"scrape_interval": f"{SCRAPE_SECONDS}s"},
        "scrape_configs": [{"job_name": "training", "static_configs": targets}],
        "rule_files": ["*.yaml"],
    }
    with tempfile.TemporaryDirectory() as folder, prometheus(Path(folder), config, binary) as server:
        (process,) = psutil.Process().children()
        scraping_cpu = scraping_cpu_seconds(process)
        Path(folder, "rules.yaml").write_text(rules())
        process.send_signal(signal.SIGHUP)
        time.sleep(FILL_SECONDS)
        eventually(lambda: server.value("count(run:training_mfu_healthy:ratio)") == runs, 180)
        add_history(server, Path(folder), began)
        time.sleep(RULE_SECONDS)
        cpu_before, measured_from = cpu_seconds(process), time.monotonic()
        rounds = list(evaluations(server, EVALUATIONS))
        whole_cpu = (cpu_seconds(process) - cpu_before) * RULE_SECONDS / (time.monotonic() - measured_from)
        ranks = server.value("sum(run:training_state:ranks)")
        series = server.value('max(count by (run, rank) ({__name__=~"training_.*"}))')
        recorded = server.value(f"count({RECORDED})") / ranks
        timings = sorted(query_seconds(server))
        nodes.shutdown()
        nodes.server_close()
        after_loss = max(map(total_seconds, evaluations(server, 3)))
        lost = server.value("count(rank:training_lost:timestamp)")

    seconds = list(map(total_seconds, rounds))
    print(f"{ranks:.0f} ranks in {runs} run(s): {series:.0f} series a rank, and {recorded:.1f} recorded ones")
    print(f"evaluation of both groups: median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s")
    print(f"CPU time of one: {whole_cpu - scraping_cpu:.2f} s, beside {scraping_cpu:.2f} s for its interval's scrapes")
    alerts = [groups[0]["evaluationTime"] for groups in rounds]
    print(f"the alerts' group alone: median {statistics.median(alerts):.2f} s, slowest {max(alerts):.2f} s")
    by_rule = zip(*([rule for group in groups for rule in group["rules"]] for groups in rounds), strict=True)
    costs = [(min(each["evaluationTime"] for each in rule), rule[0]["name"]) for rule in by_rule]
    print(f"sum of each rule's best time, which other work disturbs least: {sum(cost for cost, _ in costs):.2f} s")
    print("costliest rules, at their best:", ", ".join(f"{name} {cost:.3f} s" for cost, name in sorted(costs)[:-16:-1]))
    print(f"slowest of {len(timings)} dashboard queries: {timings[-1][0]:.3f} s ({timings[-1][1]})")
    print(f"slowest evaluation as {lost:.0f} ranks are lost: {after_loss:.2f} s")
    return int(ranks != RANKS or series > 100 or statistics.median(seconds) > 1.5 or timings[-1][0] > 1)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
