"""The terminal view of running jobs."""

from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from ..core.words import attainable_remarks, clean, how_counted, of_attainable, percent, scaled
from .explanation import headline, progress_line
from .output import ledger_bars, table

MAX_RANK_ROWS = 16
_LEVELS = "▁▂▃▄▅▆▇█"


def _trend(points: list[float]) -> str:
    top = max(points, default=0)
    return "".join(_LEVELS[round(max(point, 0) / top * (len(_LEVELS) - 1))] for point in points) if top > 0 else ""


def _rank_row(rank: dict[str, Any]) -> list[object]:
    return [
        rank["rank"],
        rank["state"],
        rank["unavailable"] or percent(rank["mfu"]),
        rank["steps"],
        "-" if rank["step_seconds"] is None else f"{rank['step_seconds']:.3g} s",
        scaled(rank["tokens_per_second"]),
        percent(rank["sync_wait_share"]),
        "-" if rank["loss"] is None else f"{rank['loss']:.3f}",
    ]


def _run(run: dict[str, Any]) -> list[RenderableType]:
    rates = f"{scaled(run['achieved_flops_per_second'], 'FLOP/s')} of {scaled(run['peak_flops_per_second'], 'FLOP/s')}"
    findings = [Text("lost  cause", "bold"), *map(headline, run["findings"]), Text()] if run["findings"] else []
    # Past one screen, the ranks that wait least are shown, since the slow ones are among them.
    ranks = sorted(run["ranks"], key=lambda rank: (rank["state"] != "failed", rank["sync_wait_share"] or 0))
    shown = sorted(ranks[:MAX_RANK_ROWS], key=lambda rank: rank["rank"])
    mfu = f"MFU {percent(run['mfu'])}{of_attainable(run['attainable'])}"
    return [
        Text(clean("  ".join(filter(None, (run["run"], run["model"], run["device"])))), "bold"),
        Text.assemble((mfu, "bold green"), "  ", (_trend(run["trend"]), "green")),
        Text(clean(f"{rates} ({how_counted(run)})"), "dim"),
        *(Text(clean(remark), "dim") for remark in attainable_remarks(run["attainable"])),
        *progress_line(run["progress"]),
        Text(),
        ledger_bars(run["ledger"]),
        Text(),
        *findings,
        table(
            map(_rank_row, shown),
            "rank",
            "state",
            "MFU",
            "steps",
            "step",
            "tokens/s",
            "waiting",
            "loss",
            figures_from=2,
        ),
        Text(f"and {len(ranks) - len(shown)} more ranks" if len(ranks) > len(shown) else ""),
    ]


def render(runs: list[dict[str, Any]], problems: list[str]) -> Group:
    return Group(*(part for run in runs for part in _run(run)), *(Text(clean(problem), "red") for problem in problems))
