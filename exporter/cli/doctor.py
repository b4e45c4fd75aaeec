"""`mfu-exporter doctor`."""

from dataclasses import asdict

from .output import Json, console, print_json, table


def doctor(as_json: Json = False) -> None:
    """Say what the agent would find here, and what to do about each problem.

    Example: mfu-exporter doctor
    """
    from ..tools.doctor import checks

    found = checks()
    if as_json:
        print_json({"ok": not any(each.advice for each in found), "findings": list(map(asdict, found))})
    else:
        rows = [
            ("FIX" if each.advice else "ok", each.topic, ". ".join(filter(None, (each.seen, each.advice))))
            for each in found
        ]
        console().print(table(rows))
