"""The standard OTEL_* variables that Python's SDK leaves to its caller, or reads unlike the specification."""

import os

from ...runtime.errors import ErrorReporter

DEFAULT_INTERVAL_SECONDS, DEFAULT_TIMEOUT_SECONDS, UNLIMITED_SECONDS = 15.0, 10.0, 86_400.0
LEAST_MILLISECONDS = 100  # a smaller timeout was written for Python's SDK, which takes it for seconds


def _text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _in_force(name: str) -> str:
    """The variable for metrics if it is set, or else that for every signal."""
    own = f"OTEL_EXPORTER_OTLP_METRICS_{name}"
    return own if _text(own) else f"OTEL_EXPORTER_OTLP_{name}"


def otlp_variable(name: str) -> str:
    return _text(_in_force(name))


def is_wanted(option: bool | None) -> bool:
    """Whether to export. An SDK that is disabled exports nothing, whatever the option `otlp` says."""
    if _text("OTEL_SDK_DISABLED").lower() == "true":
        return False
    if option is not None:
        return option
    if exporters := _text("OTEL_METRICS_EXPORTER").lower():
        return any(each.strip().startswith("otlp") for each in exporters.split(","))
    return bool(otlp_variable("ENDPOINT"))


def _choice(name: str, choices: tuple[str, ...], errors: ErrorReporter) -> str | None:
    text = otlp_variable(name).lower()
    if text and text not in choices:
        errors.warn(name, f"{_in_force(name)} is ignored: it must be {' or '.join(choices)}, not {text!r}")
    return text if text in choices else None


def protocol(errors: ErrorReporter) -> str:
    is_on_grpc_port = otlp_variable("ENDPOINT").rstrip("/").endswith(":4317")
    return _choice("PROTOCOL", ("grpc", "http/protobuf"), errors) or ("grpc" if is_on_grpc_port else "http/protobuf")


def is_compressed(errors: ErrorReporter) -> bool:
    return _choice("COMPRESSION", ("gzip", "none"), errors) == "gzip"


def is_insecure() -> bool:
    """Of gRPC. An endpoint's scheme comes before the variable."""
    scheme, has_scheme, _ = (otlp_variable("ENDPOINT") or "http://").lower().partition("://")
    if has_scheme and scheme in ("http", "https"):
        return scheme == "http"
    return otlp_variable("INSECURE").lower() == "true"


def temporality() -> str:
    return _text("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE").lower()


def wants_exponential_histogram() -> bool:
    aggregation = _text("OTEL_EXPORTER_OTLP_METRICS_DEFAULT_HISTOGRAM_AGGREGATION")
    return aggregation.lower() == "base2_exponential_bucket_histogram"


def _milliseconds(variable: str, least: int, errors: ErrorReporter) -> int | None:
    text = _text(variable)
    if text.isdecimal() and int(text) >= least:
        return min(int(text), int(1000 * UNLIMITED_SECONDS))
    if text:
        errors.warn(variable, f"{variable} is ignored: it must be in milliseconds, not {text!r}")
    return None


def interval_seconds(errors: ErrorReporter) -> float:
    milliseconds = _milliseconds("OTEL_METRIC_EXPORT_INTERVAL", 1, errors)
    return milliseconds / 1000 if milliseconds else DEFAULT_INTERVAL_SECONDS


def timeout_seconds(errors: ErrorReporter) -> float:
    """Of one export, with its retries. Either variable bounds it, and 0 is no limit."""
    of_request = _milliseconds(_in_force("TIMEOUT"), 0, errors)
    if of_request is None:
        seconds = DEFAULT_TIMEOUT_SECONDS
    else:
        seconds = of_request if of_request < LEAST_MILLISECONDS else of_request / 1000
    of_export = (_milliseconds("OTEL_METRIC_EXPORT_TIMEOUT", 0, errors) or 0) / 1000
    return min(seconds or UNLIMITED_SECONDS, of_export or UNLIMITED_SECONDS)
