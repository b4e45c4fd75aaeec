"""Starts ranks as forks of one process that has imported torch, which would cost each of them 5 s of CPU time.

A rank imports the agent itself, and leaves the interpreter in the usual way.
"""

import json
import os
import runpy
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress


class Rank:
    """A script that the server on `path` runs. It is killed at the end of a `with` block."""

    def __init__(self, path, arguments, log, variables):
        order = {"arguments": list(map(str, arguments)), "log": str(log)}
        order["variables"] = {name: str(value) for name, value in variables.items()}
        self._connection = socket.socket(socket.AF_UNIX)
        self._connection.connect(str(path))
        self._connection.sendall(json.dumps(order).encode() + b"\n")
        self._answers, self._waiter = self._connection.makefile(), ThreadPoolExecutor(1)
        self._pid = int(self._answers.readline())
        self._code = self._waiter.submit(lambda: int(self._answers.readline()))

    def poll(self):
        return self._code.result() if self._code.done() else None

    def send_signal(self, number):
        if not self._code.done():
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.send_signal(signal.SIGKILL)
        self._waiter.shutdown()
        self._answers.close()
        self._connection.close()


def next_order(server):
    """It returns only in a new rank. That rank's parent reports its pid, and then its exit code."""
    while True:
        with server.accept()[0] as connection, connection.makefile() as lines:
            order = json.loads(lines.readline())
            if os.fork():
                continue
            server.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            pid = os.fork()
            if pid == 0:
                return order
            connection.sendall(b"%d\n" % pid)
            connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            os._exit(0)


if __name__ == "__main__":
    import torch._dynamo  # noqa: F401  (the first optimizer imports it)

    import tests.support.nvml  # noqa: F401

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    order = next_order(socket.create_server(sys.argv[1], family=socket.AF_UNIX))
    with open(order["log"], "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.update(order["variables"])
    sys.argv = order["arguments"]
    sys.orig_argv = [sys.executable, *sys.argv]
    runpy.run_path(sys.argv[0], run_name="__main__")
