"""What the agent would find on this machine, and what to do about each problem."""

import math
import os
import platform
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from urllib.parse import urlsplit

from ..devices.hardware import Device, available_devices, describe_device
from ..runtime.errors import ErrorReporter
from ..settings import OPTIONS, Settings, read_settings
from ..sinks.otlp import variables
from ..version import __version__

_UNSUPPORTED = "Upgrade mfu-exporter, or use a torch that it supports."
_PACKAGES = (
    "torch",
    "transformers",
    "prometheus-client",
    "nvidia-ml-py",
    "opentelemetry-sdk",
    "opentelemetry-exporter-otlp",
)


@dataclass(frozen=True)
class Check:
    """The result of one check."""

    topic: str
    seen: str
    advice: str | None = None  # only where there is a problem


class _Warnings(ErrorReporter):
    """Collects what the agent logs during a check."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []

    def warn(self, topic: str, message: str) -> None:
        self.messages.append(message)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _driver() -> tuple[Check, list[Device]]:
    from ..devices import nvml

    try:
        cards = [Device("cuda", gpu.name, gpu=gpu) for gpu in nvml.all_gpus()]
        return Check("driver", f"NVIDIA {nvml.driver_version()}, {len(cards)} GPU(s)"), cards
    except Exception as error:
        return Check("driver", f"no NVIDIA driver ({error})"), []


def _devices(settings: Settings) -> Iterator[Check]:
    driver, from_nvml = _driver()
    yield driver
    warnings = _Warnings()
    cards = [describe_device(device, warnings) for device in available_devices()]
    yield from (Check("driver", "NVML cannot read the GPU", message) for message in set(warnings.messages))
    if from_nvml and cards[0].kind == "cpu":
        yield Check(
            "devices", "torch cannot use the GPUs", "Install a CUDA build of torch, and check CUDA_VISIBLE_DEVICES."
        )
        cards += from_nvml
    for name, card in {card.name: card for card in cards}.items():
        seen = f"{sum(each.name == name for each in cards)} x {name}"
        if settings.peak_flops:
            yield Check("devices", f"{seen}: {settings.peak_flops / 1e12:.4g} TFLOP/s each (user)")
        elif peak := card.peak(settings.peak_dtype):
            yield Check(
                "devices", f"{seen}: {peak.flops_per_second / 1e12:.4g} TFLOP/s each in {peak.dtype} ({peak.source})"
            )
        else:
            yield Check("devices", f"{seen}: no peak", "Run `mfu-exporter calibrate`, or set MFU_EXPORTER_PEAK_FLOPS.")


def _port(settings: Settings) -> Check:
    place = f"{settings.address}:{settings.port}"
    try:
        family = socket.AF_INET6 if ":" in settings.address else socket.AF_INET
        socket.create_server((settings.address, settings.port), family=family).close()
    except OSError as error:
        advice = "If that is a running job, watch it with `mfu-exporter top`. Otherwise set MFU_EXPORTER_PORT."
        return Check("port", f"{place} cannot be used ({os.strerror(error.errno or 0)})", advice)
    return Check("port", f"{place} is free")


def _otlp(settings: Settings) -> Check:
    if not variables.is_wanted(settings.otlp):
        return Check("OTLP", "off; OTEL_EXPORTER_OTLP_ENDPOINT turns it on")
    try:  # a cluster's payload has it without its metadata
        from opentelemetry.exporter.otlp.proto.http import metric_exporter  # noqa: F401
    except ImportError:
        return Check("OTLP", "asked for, but not installed", "Install mfu-exporter with its `otlp` extra.")
    try:
        # Only the host and port are shown, since an endpoint can hold a password.
        endpoint = variables.otlp_variable("ENDPOINT") or "localhost"
        host = urlsplit(endpoint if "//" in endpoint else f"//{endpoint}").netloc.rpartition("@")[2]
        return Check("OTLP", f"{variables.protocol(ErrorReporter())} to {host}")
    except ValueError as error:
        return Check("OTLP", "cannot be set up", str(error))


def _features() -> Iterator[Check]:
    """A row for each feature that stands on torch's private names."""
    from ..torch_compat import capabilities

    off = capabilities.turned_off()
    for feature in capabilities.FEATURES:
        topic = f"torch: {feature.name}"
        if feature.name in off:
            yield Check(topic, f"off, since {off[feature.name]}. So {feature.without}", _UNSUPPORTED)
        else:
            names = [name for _, name in capabilities.needed_names(feature)]
            yield Check(topic, f"on, with {' '.join(names)}")


def _count(is_compiled: bool) -> Check:
    from .self_check import STEP_FLOPS, count_tiny_model

    topic, warnings = f"count: {'compiled' if is_compiled else 'eager'}", _Warnings()
    try:
        count = count_tiny_model(is_compiled, warnings)
    except Exception as error:
        return Check(topic, f"torch cannot train the tiny model so: {error!r}", "Check the installation of torch.")
    if count.flops is None:
        return Check(topic, " ".join((f"absent ({count.how})", *warnings.messages)), _UNSUPPORTED)
    seen = f"{count.flops:,.0f} FLOPs for a step that has {STEP_FLOPS:,} ({count.how})"
    is_right = math.isclose(count.flops, STEP_FLOPS) and count.how != "estimate" and not warnings.counts
    return Check(topic, " ".join((seen, *warnings.messages)), None if is_right else _UNSUPPORTED)


def checks() -> list[Check]:
    versions = {
        "mfu-exporter": __version__,
        "Python": platform.python_version(),
        **{name: _version(name) for name in _PACKAGES},
    }
    found = [Check("versions", ", ".join(f"{name} {version}" for name, version in versions.items() if version))]
    warnings = _Warnings()
    settings = read_settings({}, warnings)
    found += [Check("settings", message, "Correct or unset it.") for message in warnings.messages]
    known = {f"MFU_EXPORTER_{name.upper()}" for name in (*OPTIONS, "cache_dir")}
    strays = sorted(name for name in os.environ if name.startswith("MFU_EXPORTER_") and name not in known)
    found += [Check("settings", f"{name} is not an option", "Check its spelling.") for name in strays]
    if settings.disabled:
        found.append(Check("settings", "the agent is disabled", "Unset MFU_EXPORTER_DISABLED."))
    return [*found, *_devices(settings), _port(settings), _otlp(settings), *_features(), _count(False), _count(True)]
