"""The folder in which files are kept from one run to the next."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("MFU_EXPORTER_CACHE_DIR") or platformdirs.user_cache_dir("mfu-exporter"))


def traces_folder() -> Path:
    return cache_folder().absolute() / "traces"
