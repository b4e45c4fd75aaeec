"""`mfu-exporter demo`."""

import time
from contextlib import suppress
from dataclasses import asdict
from itertools import islice
from typing import Annotated

import typer

from .. import api
from .output import Json, console, percent, print_json, scaled
from .scrape import ScrapeWindow, scrape

REFRESH_SECONDS = 1.0
PIPED_REFRESH_SECONDS = 5.0


def demo(
    steps: Annotated[int | None, typer.Option(min=1, help="Stop after this many steps. Otherwise Ctrl-C does.")] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="The port to serve on; 0 picks one.")] = None,
    as_json: Json = False,
) -> None:
    """Train a small transformer on this machine, with nothing to download, and show its MFU live.

    Example: mfu-exporter demo --steps 50
    """
    from rich.live import Live

    from .demo_model import train
    from .view import render

    agent = api.start(port=port, address="127.0.0.1", disabled=False)
    url, history, screen = f"http://127.0.0.1:{agent.port}/metrics", ScrapeWindow(), console(stderr=as_json)
    refreshed_at = time.monotonic()
    with Live(console=screen, auto_refresh=False, redirect_stdout=False) as live:
        with suppress(KeyboardInterrupt):
            for _ in islice(train(), steps):
                if time.monotonic() - refreshed_at > (REFRESH_SECONDS if screen.is_terminal else PIPED_REFRESH_SECONDS):
                    live.update(render(history.summarise(scrape(url)), []), refresh=True)
                    refreshed_at = time.monotonic()
                    if not screen.is_terminal:
                        screen.print(f"step {agent.snapshot().steps}: MFU {percent(agent.snapshot().mfu)}")
        live.update(render(history.summarise(scrape(url)), []), refresh=True)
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
