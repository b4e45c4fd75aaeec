"""Where the training thread is, read from another thread. Only names and line numbers are kept, never a frame."""

import linecache
import os
import re
import sysconfig
import threading
import traceback
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from types import FrameType
from typing import NamedTuple

from ..adapters import ADAPTERS
from ..core.stall import AWAITING_DEVICE, AWAITING_RANKS, COMPILING, RUNNING
from ..runtime.frames import of_other_threads

MAX_NAME_LENGTH = 80
MAX_LOGGED_FRAMES = 40
MAX_KNOWN_FILES = 4096
_PACKAGE = __name__.partition(".")[0]
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = re.compile(r"[\\/](site|dist)-packages[\\/]")
_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_|<resume in )+(.*?)(?:(?:_at_\d+)+|>+)")  # after a graph break
_PRINTED_LINE = re.compile(r'^  File "(.+)", line (\d+), in (\S+)$', re.MULTILINE)
_NAMELESS = ("<genexpr>", "<listcomp>", "<dictcomp>", "<setcomp>", "<lambda>")
_TRAINERS = {patch.module.partition(".")[0] for adapter in ADAPTERS for patch in adapter.patches}
_COLLECTORS = frozenset(("collect",))
_SYNC_METHODS = frozenset(("item", "cpu", "tolist", "nonzero", "synchronize", "_cuda_synchronize"))


class Origin(Enum):
    """Whose code a file is."""

    OWN = auto()
    LIBRARY = auto()
    RUNTIME = auto()  # Python's, torch's, or generated
    COMPILER = auto()
    COLLECTIVES = auto()
    AGENT = auto()


_TORCH_MODULES = {
    "torch._dynamo.convert_frame": Origin.COMPILER,
    "torch._inductor.compile_fx": Origin.COMPILER,
    "torch.distributed.distributed_c10d": Origin.COLLECTIVES,
    "torch.nn.parallel.distributed": Origin.COLLECTIVES,
}


class StackSample(NamedTuple):
    """One look at the stack. A location reads `train.py:88 upload`."""

    own: str | None  # the innermost line of the user's own code
    library: str | None  # inside that, the innermost line of a trainer, or else of the library that it called
    activity: str
    is_importing: bool = False
    asks_to_collect: bool = False  # its innermost line calls the garbage collector


def _origin_of(frame: FrameType) -> Origin:
    path, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
    package = module.partition(".")[0]
    if package == "torch":
        return _TORCH_MODULES.get(module, Origin.RUNTIME)
    if package == _PACKAGE and module != _PACKAGE:
        return Origin.OWN if module.startswith(f"{_PACKAGE}.cli.demo") else Origin.AGENT
    if package.startswith("_mfu_exporter_"):  # the bootstrap, and the files that it loads without the rest
        return Origin.AGENT
    if path.startswith("<"):
        return Origin.OWN if module == "__main__" and not path.startswith("<frozen") else Origin.RUNTIME
    if _INSTALLED.search(path):
        return Origin.LIBRARY
    return Origin.RUNTIME if path.startswith(_STANDARD_LIBRARY) else Origin.OWN


def location_in(path: str, line: int, name: str) -> str:
    function = resumed[1] if (resumed := _RESUMED.fullmatch(name)) else name
    location = f"{os.path.basename(path)[:MAX_NAME_LENGTH]}:{line} {function[:MAX_NAME_LENGTH]}"
    return location.encode(errors="replace").decode()


def _location_of(frame: FrameType, line: int | None = None) -> str:
    code = frame.f_code
    name = code.co_name
    if name in _NAMELESS:  # which is known by the function that it is written in
        outer = (each.f_code for each, _ in traceback.walk_stack(frame) if each.f_code.co_filename == code.co_filename)
        name = next((each.co_name for each in outer if each.co_name not in _NAMELESS), name)
    return location_in(code.co_filename, line or frame.f_lineno or code.co_firstlineno, name)


def _calls(frame: FrameType, functions: frozenset[str]) -> bool:
    """Whether its line does. A function that is written in C has no frame of its own."""
    code = frame.f_code
    if functions.isdisjoint(code.co_names):
        return False
    line = linecache.getline(code.co_filename, frame.f_lineno or 0)
    return any(f".{name}(" in line for name in functions)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _library_location(frames: list[FrameType]) -> str | None:
    """`frames` are of installed libraries, from the inside out. Users know their trainer, and not what it calls."""
    if not frames:
        return None
    called = _package_of(frames[-1])
    return _location_of(next(each for each in frames if (name := _package_of(each)) == called or name in _TRAINERS))


def _stack_of(thread: int, in_backward: bool) -> Iterator[FrameType]:
    """From the inside out. On a device, backward's hooks run on threads that Python did not start."""
    frames = of_other_threads()
    tops = [frames.get(thread)]
    if in_backward:
        started = {each.ident for each in threading.enumerate() if not isinstance(each, threading._DummyThread)}
        tops[:0] = [frame for ident, frame in frames.items() if ident not in started and ident != thread][:1]
    for frame in tops:
        while frame is not None:
            yield frame
            frame = frame.f_back


class StackReader:
    """Samples a thread's stack, and remembers whose code each file is."""

    def __init__(self) -> None:
        self._origins: dict[str, Origin] = {}

    def _origin(self, frame: FrameType) -> Origin:
        if (origin := self._origins.get(path := frame.f_code.co_filename)) is None:
            origin = _origin_of(frame)
            if len(self._origins) > MAX_KNOWN_FILES:
                self._origins.clear()
            if not path.startswith("<"):  # which many share
                self._origins[path] = origin
        return origin

    def sample(
        self, thread: int, in_backward: bool, is_waiting: bool, has_device: bool, of_caller: bool = False
    ) -> StackSample | None:
        """None if the thread runs no Python. `is_waiting` is for other ranks, as far as the recorder knows.

        With `of_caller`, the location is that of the call which the agent has wrapped, as of a model or of a save.
        """
        activity = AWAITING_RANKS if is_waiting else None
        own: FrameType | None = None
        libraries: list[FrameType] = []
        is_importing = asks_to_collect = False
        for frame in _stack_of(thread, in_backward):
            origin = self._origin(frame)
            if origin is Origin.AGENT:
                if of_caller:
                    own, libraries = None, []
            elif origin is Origin.COMPILER:
                activity, own, libraries = COMPILING, None, []
            elif activity is None and origin is Origin.COLLECTIVES:
                activity = AWAITING_RANKS
            elif activity is None:
                activity = AWAITING_DEVICE if has_device and _calls(frame, _SYNC_METHODS) else RUNNING
                asks_to_collect = _calls(frame, _COLLECTORS)
            if origin is Origin.OWN and own is None:
                own = frame
                if not of_caller:
                    break
            elif origin is Origin.LIBRARY and own is None:
                libraries.append(frame)
            elif origin is Origin.RUNTIME and frame.f_code.co_name == "_find_and_load":
                is_importing = True
        if activity is None:
            return None
        return StackSample(
            own and _location_of(own), _library_location(libraries), activity, is_importing, asks_to_collect
        )

    def trainer_calls(self, thread: int) -> list[str]:
        """In forward or backward: the user's lines that have a library run those, as `trainer.train()` does."""
        calls = []
        is_outside = is_in_library = False
        for frame in _stack_of(thread, in_backward=False):
            origin = self._origin(frame)
            is_outside |= origin is Origin.AGENT
            if origin is Origin.OWN and is_in_library:
                calls.append(_location_of(frame))
            if origin in (Origin.OWN, Origin.LIBRARY):
                is_in_library = is_outside and origin is Origin.LIBRARY
        return calls


def stack_text(thread: int, in_backward: bool) -> str:
    lines = [(frame, frame.f_lineno or 0) for frame in _stack_of(thread, in_backward)]
    stack = traceback.StackSummary.extract(iter(lines[MAX_LOGGED_FRAMES::-1]), lookup_lines=False)
    del lines
    return "".join(stack.format()).rstrip()


def locations_in(lines: Sequence[tuple[FrameType, int]]) -> tuple[str | None, str | None]:
    """Of a traceback: the innermost line of the user's own code, and inside that the innermost of a library."""
    library = None
    for frame, line in reversed(lines):
        origin = _origin_of(frame)
        if origin is Origin.OWN:
            return _location_of(frame, line), library
        if origin is Origin.LIBRARY:
            library = library or _location_of(frame, line)
    return None, library


def error_and_line(error: BaseException, names_lines: bool) -> str:
    """As in "KeyError from train.py:12 load"."""
    own, library = locations_in(list(traceback.walk_tb(error.__traceback__))) if names_lines else (None, None)
    return type(error).__name__ + (f" from {own or library}" if own or library else "")


def own_location_in(text: str) -> str | None:
    """The same for a traceback that has been printed, as that of a loader's worker is."""
    for path, line, name in reversed(_PRINTED_LINE.findall(text)):
        if not (_INSTALLED.search(path) or path.startswith((_STANDARD_LIBRARY, "<"))):
            return location_in(path, line, name)
    return None
