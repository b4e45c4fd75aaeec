"""Scraped histories of imagined jobs, as `promtool test rules` takes them."""

from collections import defaultdict
from contextlib import contextmanager

from exporter.core.phases import PHASES, STATE_PHASES

SCRAPE_SECONDS = 15
PEAK = 1e15
CPU = 'training_process_cpu_seconds_total{process="main"}'


class Rank:
    """Lives through what its methods describe, and is scraped on the way."""

    def __init__(self, rank=0, world_size=1, run="sft", namespace="team", contract_only=False, pushed=False, **more):
        labels = {"namespace": namespace, "run": run, "rank": rank, **more}
        self.labels = ",".join(f'{name}="{value}"' for name, value in labels.items())
        self.gauges = {"training_world_size": world_size}
        self._contract_only, self._ending = contract_only, "_" if pushed else "stale"
        self._now, self._scrapes, self._history, self.totals = 0.0, 0, defaultdict(dict), {}

    @property
    def minutes(self):
        return round(self._now / 60)

    def stay(self, state, minutes):
        """With `state` None, the process is gone."""
        self._now += minutes * 60
        while self._scrapes * SCRAPE_SECONDS < self._now:
            shown = (
                {"training_steps_total": 0, **self.totals, **self.gauges, f'training_state{{state="{state}"}}': 1}
                if state
                else {}
            )
            if state not in (None, "finished") and not self._contract_only:
                shown.setdefault("training_alive_timestamp_seconds", self._scrapes * SCRAPE_SECONDS)
            for series, value in shown.items():
                self._history[series][self._scrapes] = value
            self._scrapes += 1
        if state is None:
            self.totals = {}
        return self

    def spends(self, rows):
        """Its ledger from now on. A row is a part, or that and a location."""
        self.gauges = {series: value for series, value in self.gauges.items() if "ledger" not in series}
        for row, share in rows.items():
            part, location = row if isinstance(row, tuple) else (row, "")
            self.gauges[f'training_ledger_ratio{{part="{part}",location="{location}"}}'] = share
        return self

    @contextmanager
    def showing(self, gauges):
        """Those gauges as well, for a while."""
        before, self.gauges = self.gauges, self.gauges | gauges
        yield self
        self.gauges = before

    def work(self, state, minutes, cores):
        """It makes no step, and uses that much CPU."""
        for _ in range(round(minutes * 60 / SCRAPE_SECONDS)):
            self.totals[CPU] = self.totals.get(CPU, 0) + cores * SCRAPE_SECONDS
            self.stay(state, SCRAPE_SECONDS / 60)
        return self

    def fail(self, cause, seconds_ago=0):
        """One scrape sees it."""
        gauges = self.gauges
        self.gauges = gauges | {f'training_failure{{cause="{cause}"}}': 1}
        self.gauges["training_alive_timestamp_seconds"] = self._now - seconds_ago
        self.stay("failed", SCRAPE_SECONDS / 60).gauges = gauges
        return self.stay(None, 0)

    def step(self, seconds=5, mfu=0.4, padding=0.0, data=0.0, wait=0.0, **pauses):
        """`mfu`, `padding`, `data` and `wait` are shares of `seconds`. `pauses` are minutes before it, by phase."""
        for phase, minutes in pauses.items():
            self.stay(phase if phase in STATE_PHASES else "starting", minutes)
        self.stay("training", seconds / 60)
        spent = dict.fromkeys(PHASES, 0) | {phase: 60 * minutes for phase, minutes in pauses.items()}
        spent |= {"data": seconds * data, "backward": seconds * (0.95 - data), "optimizer": seconds * 0.05}
        added = {f'training_phase_seconds_total{{phase="{phase}"}}': amount for phase, amount in spent.items()}
        added |= {"training_steps_total": 1, "training_step_duration_seconds_sum": sum(spent.values())}
        added |= {"training_tokens_total": 1000 * seconds}
        added |= {"training_model_flops_total": mfu * PEAK * seconds}
        added |= {"training_promised_flops_total": PEAK * sum(spent.values())}
        if not self._contract_only:
            added |= {"training_padding_flops_total": padding * PEAK * seconds}
            added |= {"training_sync_wait_seconds_total": wait * seconds}
        self.totals = {series: self.totals.get(series, 0) + amount for series, amount in added.items()}
        self.totals["training_last_step_timestamp_seconds"] = self._now
        if not self._contract_only:
            self.totals |= {"training_data_wait_ratio": data, "training_peak_flops_per_second": PEAK}
            self.totals |= {'training_wait_ratio{part="communication"}': wait} if wait else {}
            self.totals["training_devices"] = 1
        return self

    def train(self, minutes, seconds=5, **step):
        for _ in range(round(minutes * 60 / seconds)):
            self.step(seconds, **step)
        return self

    def series(self):
        for series, points in self._history.items():
            name, _, own = series.rstrip("}").partition("{")
            values = [
                f"{points[at]:.6f}" if at in points else self._ending if at - 1 in points else "_"
                for at in range(max(points) + 2)
            ]
            yield {"series": f"{name}{{{self.labels},{own}}}", "values": " ".join(values)}


def pair(**options):
    return [Rank(rank, 2, **options) for rank in range(2)]


def shrinks():
    ranks = [rank.train(30).stay(None, 2) for rank in pair()]
    ranks[0].gauges["training_world_size"] = 1
    return [ranks[0].train(40), ranks[1]]
