"""Every way in which a program can end is seen as what it is, and stays what it is."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import weakref

import pytest

import exporter
from exporter.runtime.stop_requests import StopRequests
from tests.support.processes import environment
from tests.support.shared import ROOT

PROGRAM = """
import multiprocessing, os, signal, sys, threading, time
from exporter.runtime.exit import ExitWatcher

def on_exit(exit):
    own = [frame.f_code.co_name for frame, _ in exit.lines if frame.f_code.co_filename == sys.argv[0]]
    print(exit.code, exit.failure, own[-1] if exit.failure and own else None, flush=True)

signal.signal(signal.SIGINT, signal.default_int_handler)  # which a shell's background job lacks

def handler(number, frame):
    sys.exit(1)

def main():
    if sys.argv[1] == "watched":
        watcher = ExitWatcher(on_exit, lambda: watcher.unwatch())
{}

if __name__ == "__main__":
    {}
"""
WAYS = {
    "return": ("pass", "0 None None"),
    "sys.exit": ("sys.exit(3)", "3 exit code 3 main"),
    "sys.exit(0)": ("sys.exit(0)", "0 None None"),
    "256 is 0": ("sys.exit(256)", "0 None None"),
    "exit": ("exit(4)", "4 exit code 4 main"),
    "raise": ("raise SystemExit('no data')", "1 exit code 1 main"),
    "error": ("1 / 0", "1 ZeroDivisionError main"),
    "os._exit": ("os._exit(7)", "7 exit code 7 main"),
    "ctrl-c": ("signal.raise_signal(signal.SIGINT)", "-2 KeyboardInterrupt main"),
    "handler": ("signal.signal(15, handler); signal.raise_signal(15)", "1 SIGTERM handler"),
    "caught exit": ("try: sys.exit(2)\nexcept SystemExit as error: assert error.code == 2", "0 None None"),
    "caught error": ("try: 1 / 0\nexcept ArithmeticError: sys.exit()", "0 None None"),
    "launcher": ("try: 1 / 0\nexcept ArithmeticError: sys.exit(2)", "2 ZeroDivisionError main"),
    "a thread's exit": ("threading.Thread(target=sys.exit, args=[5]).start(); time.sleep(0.05)", "0 None None"),
}
PYTHONS = [
    pytest.param(sys.executable, id="this"),
    *(
        pytest.param(ROOT / f".tools/python{each}/bin/python", id=each, marks=pytest.mark.servers)
        for each in ("3.10", "3.14")
    ),
]


def seen(python, folder, body, call="main()"):
    """What the watcher says, once the exit and the error's own lines have been found to be the same without it."""
    if not os.path.exists(python):
        pytest.skip("needs the other Pythons: make tools")
    (script := folder / "job.py").write_text(
        PROGRAM.format("\n".join(f"    {line}" for line in body.split("\n")), call)
    )
    plain, watched = (
        subprocess.run([python, script, way], env=environment(), capture_output=True, text=True, timeout=60)
        for way in ("plain", "watched")
    )
    assert (watched.returncode, watched.stderr) == (plain.returncode, plain.stderr)
    return watched.stdout.strip()


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize("way", WAYS)
def test_a_way_of_ending(python, way, tmp_path):
    body, expected = WAYS[way]
    assert seen(python, tmp_path, body) == expected


@pytest.mark.parametrize("python", PYTHONS)
def test_an_exit_that_was_looked_up_before_the_watch_is_never_taken_for_a_finish(python, tmp_path):
    assert seen(python, tmp_path, "return 5", "sys.exit(main())") in ("", "5 exit code 5 <module>")


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("way", ["return", "launcher"])
def test_a_worker_of_multiprocessing(python, method, way, tmp_path):
    body, expected = WAYS[way]
    assert (
        seen(python, tmp_path, body, f"multiprocessing.get_context({method!r}).Process(target=main).start()")
        == expected
    )


def test_stop_leaves_nothing_of_the_watch():
    def watched():
        wakeup = signal.set_wakeup_fd(-1)
        signal.set_wakeup_fd(wakeup)
        return sys.exit, os._exit, threading._shutdown, vars(SystemExit)["code"], wakeup

    before = watched()
    exporter.start()
    assert watched() != before
    error = SystemExit(3)
    error.code += 1
    assert error.code == 4
    exporter.stop()
    assert watched() == before


@pytest.mark.parametrize(
    ("name", "steps", "counts"), [("SIGTERM", 50, True), ("SIGUSR1", 1, True), ("SIGUSR1", 50, False)]
)
def test_a_handled_signal_is_a_request_to_stop_unless_it_may_be_one_to_save_and_go_on(name, steps, counts):
    number, ended = getattr(signal, name), [0]
    earlier, requests = signal.signal(number, lambda *_: None), StopRequests(lambda: ended[0])
    try:
        assert requests.pending() is None
        signal.raise_signal(number)
        requests.read()
        ended[0] = steps
        assert requests.pending() == (name if counts else None)
    finally:
        requests.close()
        signal.signal(number, earlier)


def test_the_programs_own_wakeup_file_stays():
    reader, writer = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(writer)
    try:
        exporter.start()
        exporter.stop()
    finally:
        assert signal.set_wakeup_fd(-1) == writer
        os.close(reader)
        os.close(writer)


def test_an_exit_from_another_thread_is_not_held_up(tmp_path):
    body = "go = threading.Event()\nthreading.Thread(target=lambda: (go.set(), os._exit(42)), daemon=True).start()\n"
    assert seen(sys.executable, tmp_path, body + "go.wait(); time.sleep(1)") == ""


def handled():
    try:
        raise KeyError
    except KeyError:
        exporter.stop()


def passed_on():
    try:
        raise KeyError
    except KeyError:
        exporter.stop()
        raise


def cleaned_up():
    try:
        raise KeyError
    finally:
        exporter.stop()


@pytest.mark.parametrize(("program", "failure"), [(handled, None), (passed_on, "KeyError"), (cleaned_up, "KeyError")])
def test_a_stop_during_an_exception_fails_the_run_unless_that_ends_there(program, failure):
    agent = exporter.start()
    with contextlib.suppress(KeyError):
        program()
    assert agent.snapshot().failure == failure


def test_a_named_run_that_fails_keeps_nothing_of_its_caller():
    large = set()
    alive = weakref.ref(large)
    with contextlib.suppress(KeyError), exporter.run("fails"):
        raise KeyError
    del large
    assert alive() is None


def test_a_signal_before_a_named_run_does_not_stop_it():
    exporter.start()
    earlier = signal.signal(signal.SIGINT, lambda *_: None)
    signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, earlier)
    with exporter.run("later") as later:
        pass
    assert "signal" not in later.snapshot().ending
