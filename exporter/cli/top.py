"""`mfu-exporter top`."""

import time
from typing import Annotated, Any

import typer

from ..runtime.errors import ErrorReporter
from ..settings import read_settings
from .output import Json, console, print_json
from .scrape import Rank, ScrapeWindow, metrics_url, scrape


def _look(urls: list[str], history: ScrapeWindow) -> tuple[list[dict[str, Any]], list[str]]:
    from concurrent.futures import ThreadPoolExecutor

    ranks: dict[tuple[str, int], Rank] = {}
    problems = []
    with ThreadPoolExecutor(16) as pool:
        for url, answer in [(url, pool.submit(scrape, url)) for url in urls]:
            try:
                found = answer.result()
            except ValueError as error:
                problems.append(str(error))
                continue
            clash = not ranks.keys().isdisjoint(found)  # two jobs of one name
            ranks.update({(f"{run} ({url})" if clash else run, rank): each for (run, rank), each in found.items()})
    return history.summarise(ranks), problems


def top(
    urls: Annotated[list[str] | None, typer.Argument(help="One URL, host:port or port for each node.")] = None,
    interval: Annotated[float, typer.Option(min=0.1, max=3600, help="Seconds between refreshes.")] = 2.0,
    once: Annotated[bool, typer.Option("--once", help="Print one view and exit, as it does into a pipe.")] = False,
    as_json: Json = False,
) -> None:
    """Watch running jobs: MFU with its trend, where the peak went, and the ranks.

    Example: mfu-exporter top node-1:21400 node-2:21400
    """
    from rich.live import Live

    from .view import render

    targets = list(dict.fromkeys(map(metrics_url, urls or [str(read_settings({}, ErrorReporter()).port)])))
    history, screen = ScrapeWindow(), console()
    runs, problems = _look(targets, history)
    if not runs:
        raise ValueError(f"{problems[0]}. Is a job running with exporter.start()?")
    if as_json:
        print_json({"runs": runs, "problems": problems})
    elif once or not screen.is_terminal:
        screen.print(render(runs, problems))
    else:
        with Live(render(runs, problems), console=screen, auto_refresh=False) as live:
            while True:
                time.sleep(interval)
                live.update(render(*_look(targets, history)), refresh=True)
