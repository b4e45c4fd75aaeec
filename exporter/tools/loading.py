"""Loading from transformers quietly, with errors of one line."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        import transformers
    except ImportError as error:
        raise ValueError(f"{name} needs transformers: install mfu-exporter with its `transformers` extra") from error

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:
        own_code = "trust_remote_code" in str(error)
        why = "it needs its own code, which --trust-remote-code allows" if own_code else str(error)[:200]
        raise ValueError(f"cannot load {name}: {why}") from error
