"""Shows a real exception with the learner's lines and without the library's."""

import contextlib
import os
import re
import sysconfig
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from dp_lessons.exercises import display
from dp_lessons.gpus import RankError
from dp_lessons.layout import OUR_FOLDERS, PACKAGE, own_lessons

_LIBRARIES = (
    str(Path(torch.__file__).parent),
    *OUR_FOLDERS,
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    "<frozen",
)
_LONGEST_CAUSE = 700
_FRAME = re.compile(r'  File "(.+)", line (\d+), in (.+)\n((?:    .*\n)*)')
_TRACEBACK = re.compile(r"(?:Original )?Traceback \(most recent call last\):\n")


@dataclass(frozen=True)
class Report:
    """`origin` is the first line of an error relayed from a replica or a rank, else empty."""

    kind: str
    origin: str
    learner_frames: tuple[str, ...]
    cause: str
    failed_assertion: str = ""  # the statement, if it is a plain `assert` of a lesson's checks

    def __str__(self) -> str:
        frames = self.learner_frames
        deeper = [frame for frame in frames if ", in <module>" not in frame] or frames
        return "\n".join(filter(None, [self.origin, *deeper[-2:], self.cause]))


@dataclass(frozen=True)
class _Relayed:
    heading: str
    stack: str
    cause: str


def summarise(error: BaseException) -> Report:
    kind, origin = type(error).__name__, ""
    stack = "".join(traceback.format_tb(error.__traceback__))
    cause = f"{kind}: {error}"
    if relayed := _relayed(cause):
        origin, cause = relayed.heading, relayed.cause
        stack += relayed.stack
        if isinstance(error, RankError):  # its own type says nothing of what went wrong
            kind = cause.partition(":")[0]
            origin = origin.removeprefix(f"{type(error).__name__}: ")
    if len(cause) > _LONGEST_CAUSE:
        cause = f"{cause[:_LONGEST_CAUSE]} ..."

    folders = (PACKAGE / "lessons", own_lessons())
    check_folders = tuple(f"{folder}{os.sep}" for folder in folders if folder)
    frames = _FRAME.findall(stack)
    learner_frames = tuple(
        f"  {_cell(path)}line {number}, in {function}: {_first_line(code)}"
        for path, number, function, code in frames
        if not path.startswith((*_LIBRARIES, *check_folders))
    )
    failed_assertion = ""
    if frames and cause.startswith("AssertionError"):
        path, _, _, code = frames[-1]
        if path.startswith(check_folders):
            failed_assertion = _first_line(code)
    return Report(kind, origin, learner_frames, cause.strip(), failed_assertion)


def _relayed(message: str) -> _Relayed | None:
    """Replicas and ranks relay an error as text inside the message of another:

    RuntimeError: Caught RuntimeError in replica 1 on device 1.
    Original Traceback (most recent call last):
      File "model.py", line 7, in forward
    RuntimeError: Expected all tensors to be on the same device
    """
    heading, *tracebacks = _TRACEBACK.split(message)
    if not tracebacks:
        return None
    stack = tracebacks[-1]
    end_of_frames = max((frame.end() for frame in _FRAME.finditer(stack)), default=0)
    cause = re.sub(r"^(\w+\.)+", "", stack[end_of_frames:])  # without the exception's module
    return _Relayed(heading.strip(), stack, cause.strip())


def _first_line(code: str) -> str:
    return code.strip().partition("\n")[0]


def _cell(path: str) -> str:
    """The grader names code after its cell."""
    found = re.match(r"<(cell [1-9]\d*,)", path)
    return f"{found[1]} " if found else ""


@contextlib.contextmanager
def expect_error(*kinds: type[Exception]) -> Iterator[None]:
    """Show the exception that the block is meant to raise, and let the notebook go on."""
    expected = kinds or (Exception,)
    try:
        yield
    except expected as error:
        display.error(str(summarise(error)))
    else:
        display.note("This was expected to fail, but it ran without an error.")
