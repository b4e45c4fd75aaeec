"""Loading from Hugging Face's libraries quietly, with errors of one line."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module


@contextmanager
def loading(name: str, library: str = "transformers") -> Iterator[None]:
    try:
        module = import_module(library)
    except ImportError as error:
        how = "mfu-exporter with its `transformers` extra" if library == "transformers" else "it"
        raise ValueError(f"{name} needs {library}: install {how}") from error

    if logging := getattr(module, "logging", None):
        logging.set_verbosity_error()
        logging.disable_progress_bar()
    try:
        yield
    except Exception as error:
        own_code = "trust_remote_code" in str(error)
        why = "it needs its own code, which --trust-remote-code allows" if own_code else str(error)[:200]
        raise ValueError(f"cannot load {name}: {why or type(error).__name__}") from error
