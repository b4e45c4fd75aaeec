"""Snapshots as a page in Prometheus's text format, from a registry of their own."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from operator import itemgetter

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector

from ...core.metrics import METRICS, STEP_DURATION, Metric
from ...core.snapshot import STEP_BUCKETS_SECONDS, Snapshot

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_HISTOGRAM = [*(("_bucket", str(bound)) for bound in (*STEP_BUCKETS_SECONDS, "+Inf")), ("_count",), ("_sum",)]

Series = tuple[int, str, int, tuple[str, ...]]  # (the metric's place on the page, run, rank, its own labels)


class _ZeroValueCollector(Collector):
    """The series, each with the value 0."""

    def __init__(self, metrics: Sequence[Metric], series: list[Series], labels: Mapping[str, str]) -> None:
        self._metrics, self._series, self._labels = metrics, series, labels

    def collect(self) -> Iterator[Family]:
        for index, own in groupby(self._series, itemgetter(0)):
            metric = self._metrics[index]
            family = Family(metric.name.removesuffix("_total"), metric.help, metric.kind)
            for _, run, rank, labels in own:
                suffix, names, values = (
                    (labels[0], ("le",), labels[1:]) if metric is STEP_DURATION else ("", metric.labels, labels)
                )
                common = {**self._labels, "run": run, "rank": str(rank)}
                family.add_sample(metric.name + suffix, common | dict(zip(names, values, strict=False)), 0)
            yield family


class ExpositionRenderer:
    """prometheus-client writes the page whenever its series change. In between only the values are filled in,
    since escaping the same labels again would be most of a scrape, and the training thread waits for it."""

    def __init__(self, metrics: Sequence[Metric] = METRICS) -> None:
        self._metrics = metrics
        self._layout: tuple[list[Series], Mapping[str, str]] | None = None
        self._template = ""

    def render(self, snapshots: Sequence[Snapshot], common: Mapping[str, str]) -> bytes:
        """Every series gets the `common` labels."""
        series: list[Series] = []
        values: list[float] = []
        for index, metric in enumerate(self._metrics):
            for snapshot in snapshots:
                points = metric.points(snapshot)
                if metric is STEP_DURATION:
                    counts = (*accumulate(snapshot.step_counts), snapshot.steps, snapshot.wall_seconds)
                    points = zip(_HISTOGRAM, counts, strict=True)
                for labels, value in points:
                    series.append((index, snapshot.run, snapshot.rank, labels))
                    values.append(float(value))
        if (series, common) != self._layout:
            registry = CollectorRegistry()
            registry.register(_ZeroValueCollector(self._metrics, series, common))
            lines = generate_latest(registry).decode().replace("%", "%%").split("\n")[:-1]
            self._template = "".join(
                f"{line}\n" if line[0] == "#" else f"{line.rpartition(' ')[0]} %r\n" for line in lines
            )
            self._layout = series, common
        return (self._template % tuple(values)).encode()
