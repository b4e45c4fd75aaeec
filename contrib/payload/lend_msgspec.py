"""In the payload, this is imported before msgspec. It supplies the payload's copy if the job has none.

msgspec cannot be given a private name as the other libraries are, since its C code imports it by its own.
"""

import importlib.machinery
import importlib.util
import os
import sys

if "msgspec" not in sys.modules and importlib.util.find_spec("msgspec") is None:
    _folder = os.path.join(os.path.dirname(__file__), sys.implementation.cache_tag)
    if _spec := importlib.machinery.PathFinder.find_spec("msgspec", [_folder]):
        sys.modules["msgspec"] = importlib.util.module_from_spec(_spec)
        try:
            _spec.loader.exec_module(sys.modules["msgspec"])
        except ImportError:
            del sys.modules["msgspec"]
            raise
