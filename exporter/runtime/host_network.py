"""The ports of pods that share their host's network. The chart's PodMonitor works out the first one too.

Two pods can have the same. The later one then serves on the second, and the other sends its scrapes there.
"""

import os
import re

FIRST_PORTS, SECOND_PORTS = 22000, 23000  # and the next 999 of each


def own_uid() -> str:
    return os.environ.get("MFU_EXPORTER_POD_UID", "").strip()


def ports_of(uid: str) -> tuple[int, ...]:
    digits = "".join(re.findall("[0-9]", uid)[:3])
    return (FIRST_PORTS + int(digits), SECOND_PORTS + int(digits)) if len(digits) == 3 else ()
