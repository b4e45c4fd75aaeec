"""Put on PYTHONPATH by `mfu-exporter run` and by a cluster's injection, so every Python of the job imports it.

That includes those too old for the agent, back to 2.7, so it keeps to what they all understand. It then takes its
folder off the path, and runs the `sitecustomize` that it was hiding.
"""

import os
import sys

if __name__ == "sitecustomize":
    _here = os.path.dirname(os.path.abspath(__file__))
    try:
        if sys.version_info[:2] >= (3, 10):  # noqa: UP036
            __import__("_mfu_exporter_hooks")
    except Exception:  # a damaged payload, so the job has no agent
        pass
    finally:
        sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
        _own = sys.modules.pop("sitecustomize")
        try:
            __import__("sitecustomize")
        except ImportError as error:
            if getattr(error, "name", "sitecustomize") != "sitecustomize":
                raise
        finally:
            sys.modules.setdefault("sitecustomize", _own)
