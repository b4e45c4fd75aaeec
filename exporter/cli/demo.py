"""`mfu-exporter demo`."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from itertools import islice
from typing import Annotated

import typer

from .. import api
from ..core.words import percent, scaled
from .output import Json, console, print_json
from .overview import look
from .run_window import RunWindow

REFRESH_SECONDS = 1.0
PIPED_REFRESH_SECONDS = 5.0
SLOW_FROM, SLOW_UNTIL = 30.0, 70.0  # seconds after the first step
PLANTED = "The demo has just planted a slowdown. The agent should name its line within about 20 s."


def upload_metrics(seconds: float) -> None:
    time.sleep(seconds)


def with_planted_slowdown(steps: Iterator[None], announce: Callable[[str], None]) -> Iterator[None]:
    """For a while, each step is followed by an upload that takes half as long as it did."""
    yield next(steps)
    began, healthy_steps, is_announced = time.monotonic(), 0, False
    for step in steps:
        if (seconds := time.monotonic() - began) < SLOW_FROM:
            healthy_steps += 1
        elif seconds < SLOW_UNTIL:
            if not is_announced:
                is_announced = True
                announce(PLANTED)
            upload_metrics(SLOW_FROM / max(1, healthy_steps) / 2)
        yield step


def demo(
    steps: Annotated[int | None, typer.Option(min=1, help="Stop after this many steps. Otherwise Ctrl-C does.")] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="The port to serve on; 0 picks one.")] = None,
    as_json: Json = False,
) -> None:
    """Train a small transformer on this machine, with nothing to download, and show its MFU live.

    After half a minute it plants a slowdown, for the agent to find.

    Example: mfu-exporter demo --steps 50
    """
    from rich.live import Live

    from .demo_model import train
    from .explanation import headline
    from .view import render

    agent = api.start(port=port, address="127.0.0.1", summary=False, disabled=False)
    url = f"http://127.0.0.1:{agent.port}/metrics"
    history: dict[str, RunWindow] = {}
    screen = console(stderr=as_json)
    refreshed_at = time.monotonic()
    with Live(console=screen, auto_refresh=False, redirect_stdout=False) as live:
        with suppress(KeyboardInterrupt):
            for _ in islice(with_planted_slowdown(train(), screen.print), steps):
                if time.monotonic() - refreshed_at > (REFRESH_SECONDS if screen.is_terminal else PIPED_REFRESH_SECONDS):
                    runs, problems = look([url], history)
                    live.update(render(runs, problems), refresh=True)
                    refreshed_at = time.monotonic()
                    if not screen.is_terminal:
                        located = [headline(each) for run in runs for each in run["findings"] if each["location"]]
                        screen.print(f"step {agent.snapshot().steps}: MFU {percent(agent.snapshot().mfu)}", *located)
        live.update(render(*look([url], history)), refresh=True)
    last = agent.snapshot()
    api.stop()
    if as_json:
        print_json({**asdict(last), "url": url})
    else:
        mfu = percent(last.mfu) if last.mfu is not None else f"absent ({last.unavailable})"
        screen.print(
            f"\nMFU {mfu} over {last.steps} steps after the first, {scaled(last.tokens or 0)} tokens, from {url}",
            soft_wrap=True,
        )
