"""The options of `start()`, from its arguments and from the environment."""

import ipaddress
import json
import math
import os
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from .core.labels import checked_alerts, checked_labels, listed_names
from .devices.peaks import checked_dtype
from .flops.conventions import convention_named
from .runtime import host_network
from .runtime.errors import ErrorReporter
from .runtime.identity import in_pod

DEFAULT_PORT = 21400
LINGER_SECONDS = 20.0
MAX_RUN_LENGTH = 256
PARALLEL_KINDS = ("tensor", "pipeline", "context", "expert")
PROFILE_MODES = ("off", "request", "drop")
LOGGERS = ("wandb", "tensorboard", "mlflow", "stdout", "auto")
DEFAULT_PROFILE_STEPS, MAX_PROFILE_STEPS = 3, 100


def _default_port() -> int:
    return next(iter(host_network.ports_of(host_network.own_uid())), DEFAULT_PORT)


def _default_address() -> str:
    if not in_pod():
        return "127.0.0.1"
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


@dataclass(frozen=True)
class Settings:
    """The options of one agent, checked and with their defaults."""

    port: int = field(default_factory=_default_port)
    address: str = field(default_factory=_default_address)
    targets_dir: Path | None = None
    run: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    muted_alerts: tuple[str, ...] = ()
    mfu_floor: float | None = None
    convention: str = "masked"
    peak_flops: float | None = None
    peak_dtype: str | None = None
    flops_per_token: float | None = None
    parallelism: Mapping[str, int] | None = None
    trace: bool = True
    audit: bool = True
    pad_token_id: int | None = None
    locations: bool = True
    profile: str = "request"
    record: Path | None = None
    log_to: tuple[str, ...] = ()
    summary: bool = True
    otlp: bool | None = None  # None: as the OTEL_* variables say
    linger_seconds: float | None = None  # None: only for Prometheus, and until it is overdue
    disabled: bool = False


def _in_range(kind: type, low: float, high: float, meaning: str) -> Callable[[str, Any], Any]:
    def check(name: str, value: Any) -> Any:
        if isinstance(value, bool) or not isinstance(value, kind):
            raise TypeError(f"{name} must be {meaning}, not {value!r}")
        if not low <= value < high:  # type: ignore[operator]
            raise ValueError(f"{name} must be {meaning}, not {value!r}")
        return int(value) if kind is Integral else float(value)  # type: ignore[call-overload, arg-type]

    return check


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be text, not {value!r}")
    if not 0 < len(value) <= MAX_RUN_LENGTH:
        raise ValueError(f"{name} must have 1 to {MAX_RUN_LENGTH} characters, not {len(value)}")
    return value


def _address(name: str, value: Any) -> str:
    try:
        return "127.0.0.1" if value == "localhost" else str(ipaddress.ip_address(_text(name, value)))
    except ValueError:
        raise ValueError(f"{name} must be an IP address such as 0.0.0.0, not {value!r}") from None


def _switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def _profile_mode(name: str, value: Any) -> str:
    if _text(name, value) not in PROFILE_MODES:
        raise ValueError(f"{name} must be one of {', '.join(PROFILE_MODES)}, not {value!r}")
    return str(value)


def _folder(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be the path of a folder, not {value!r}")
    if not (path := os.fsdecode(value)) or "\0" in path:
        raise ValueError(f"{name} must be the path of a folder, not {value!r}")
    return Path(os.path.abspath(os.path.expanduser(path)))  # now, since a trainer may change the current folder


def _loggers(name: str, value: Any) -> tuple[str, ...]:
    names = listed_names(name, value, "a name such as 'wandb'")
    if unknown := [each for each in names if each.lower() not in LOGGERS]:
        raise ValueError(f"{name} takes {', '.join(LOGGERS)}, not {unknown[0]!r}")
    return tuple(sorted({each.lower() for each in names}))


def _parallelism(name: str, value: Any) -> dict[str, int]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict such as {{'tensor': 8}}, not {value!r}")
    if unknown := [kind for kind in value if kind not in PARALLEL_KINDS]:
        raise ValueError(f"{name} has the key {unknown[0]!r}; the keys are {', '.join(PARALLEL_KINDS)}")
    degree = _in_range(Integral, 1, math.inf, "a whole number of at least 1")
    return {kind: degree(f"{name}[{kind!r}]", size) for kind, size in value.items()}


def _parse_switch(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError(f"it must be 1 or 0, not {text!r}")
    return text.lower() in ("1", "true", "yes", "on")


def _parse_parallelism(text: str) -> Any:
    if text.startswith("{"):
        return json.loads(text)
    return {kind.strip(): int(size) for kind, _, size in (pair.partition("=") for pair in text.split(","))}


# For each option: how to read its variable, and how to check its value.
OPTIONS: dict[str, tuple[Callable[[str], Any], Callable[[str, Any], Any]]] = {
    "port": (int, _in_range(Integral, 0, 65536, "a whole number from 0 to 65535")),
    "address": (str, _address),
    "targets_dir": (str, _folder),
    "run": (str, _text),
    "labels": (str, checked_labels),
    "muted_alerts": (str, checked_alerts),
    "mfu_floor": (float, _in_range(Real, 0, 1, "a share of the peak below 1, such as 0.3")),
    "convention": (str, lambda _, value: convention_named(value).name),
    "peak_flops": (float, _in_range(Real, 1e6, 1e20, "a number of FLOP/s, such as 989e12")),
    "peak_dtype": (str, checked_dtype),
    "flops_per_token": (float, _in_range(Real, 1, math.inf, "a number of at least 1")),
    "parallelism": (_parse_parallelism, _parallelism),
    "trace": (_parse_switch, _switch),
    "audit": (_parse_switch, _switch),
    "pad_token_id": (int, _in_range(Integral, 0, 2**63, "a token's id, a whole number of at least 0")),
    "locations": (_parse_switch, _switch),
    "profile": (str.lower, _profile_mode),
    "record": (str, _folder),
    "log_to": (str, _loggers),
    "summary": (_parse_switch, _switch),
    "otlp": (_parse_switch, _switch),
    "linger_seconds": (float, _in_range(Real, 0, 3601, "from 0 to 3600 seconds")),
    "disabled": (_parse_switch, _switch),
}


def read_settings(arguments: Mapping[str, Any], errors: ErrorReporter) -> Settings:
    """A wrong argument raises; a wrong variable warns and is passed over."""
    values = {}
    for name, (parse, check) in OPTIONS.items():
        variable = f"MFU_EXPORTER_{name.upper()}"
        if arguments.get(name) is not None:
            values[name] = check(name, arguments[name])
        elif text := os.environ.get(variable, "").strip():
            try:
                values[name] = check(name, parse(text))
            except (TypeError, ValueError) as error:
                errors.warn(variable, f"{variable} is ignored: {error}")
    if in_pod() or "targets_dir" in values:  # where Prometheus is sure to be watching
        values.setdefault("linger_seconds", LINGER_SECONDS)
    return Settings(**values)
