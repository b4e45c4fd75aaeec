"""GPU-hours over the chosen range: those held, those unused, and what the unused ones were spent on.

A function that takes matchers gives a query with one series for each run and team.
"""

from contrib.grafana.panels import KEY, labelled
from exporter.core import parts

OWN = f"{KEY}, team"
TITLES = {part.name: part.title for part in parts.TABLE} | {
    "model": "forward and backward, below the peak",
    "overdue": "hangs and long gaps",
    "unmeasured": "not measured",
    "unwatched": "GPUs with no agent",
}
# The training's own work, and time of which nothing is known. The other parts are avoidable.
NOT_AVOIDABLE = ("model", "optimizer", "generate", "reference", "encode", "unmeasured", "unwatched")


def summed(series, by):
    """The sum of a number of GPUs over the range. Two releases may have recorded it, and one of them is enough."""
    return f"(sum_over_time((sum by ({by}) (max without (scope) ({series})))[$__range:1m]) / 60)"


def _less(whole, part, by):
    """It is never negative. `part` may be absent."""
    return f"clamp_min(sum by ({by}) ({whole} or {labelled(f'-{part}', 'of', 'less')}), 0)"


def on_cpus(matchers):
    """The runs whose ranks were only ever found on CPUs. While they started, they were taken to hold GPUs."""
    cpu, gpu = (
        f'last_over_time(run:training_device:ranks{{of="{kind}", {matchers}}}[$__range] @ end())'
        for kind in ("cpu", "gpu")
    )
    return f"on ({KEY}) ({cpu} unless on ({KEY}) {gpu})"


def held(matchers):
    return f"({summed(f'pod:training_gpus:held{{{matchers}}}', OWN)} > 0 unless {on_cpus(matchers)})"


def _claimed(matchers):
    return summed(f"run:training_gpus:useful{{{matchers}}}", OWN)


def at_most(claimed, whole):
    """No run's useful work is more than it held, so that none can make up for the waste of another."""
    return f"({claimed} < {whole} or {whole} and {claimed})"


def useful(matchers):
    return at_most(_claimed(matchers), held(matchers))


def unused(matchers):
    return f"({_less(held(matchers), _claimed(matchers), OWN)} and {held(matchers)})"


def _spent(matchers):
    spent = summed(f"run:training_gpus:spent{{{matchers}}}", f"{OWN}, part")
    return _less(spent, labelled(_claimed(matchers), "part", "model"), f"{OWN}, part")


def known_parts(matchers, only=""):
    """By `part`. A ledger looks back, so it can tell of time that was already counted. Then all parts shrink alike."""
    spent = _spent(matchers)
    fit = f"clamp_max({unused(matchers)} / (sum by ({OWN}) ({spent}) > 0), 1)"
    shown = summed(f"run:training_gpus:spent{{{only}, {matchers}}}", f"{OWN}, part") if only else spent
    return f"({shown} * on ({OWN}) group_left () {fit})"


def avoidable(matchers):
    return f"""sum by ({OWN}) ({known_parts(matchers, f'part!~"{"|".join(NOT_AVOIDABLE)}"')})"""


def unused_by_part(matchers):
    """The parts sum to `unused`."""
    unmeasured = _less(unused(matchers), _spent(matchers), OWN)
    return f"({known_parts(matchers)} or {labelled(unmeasured, 'part', 'unmeasured')})"
