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
from dp_lessons.layout import OUR_FOLDERS, own_lessons

_LIBRARIES = (
    str(Path(torch.__file__).parent),
    *OUR_FOLDERS,
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    "<frozen",
)
_FRAME = re.compile(r'  File "(.+)", line (\d+), in (.+)\n((?:    .*\n)*)')
_TRACEBACK = re.compile(r"(?:Original )?Traceback \(most recent call last\):\n")


@dataclass(frozen=True)
class Report:
    """`origin` is the first line of an error relayed from a replica or a rank, else empty."""

    kind: str
    origin: str
    lines: tuple[str, ...]
    cause: str

    def __str__(self) -> str:
        deeper = [line for line in self.lines if ", in <module>" not in line] or self.lines
        return "\n".join(filter(None, [self.origin, *deeper[-2:], self.cause]))


def summarise(error: BaseException) -> Report:
    kind, origin = type(error).__name__, ""
    stack = "".join(traceback.format_tb(error.__traceback__))
    cause = f"{kind}: {error}"
    # Replicas and ranks relay their traceback as text inside the message.
    if len(parts := _TRACEBACK.split(cause)) > 1:
        origin = parts[0].strip()
        frames = list(_FRAME.finditer(parts[-1]))
        stack += parts[-1]
        cause = parts[-1][frames[-1].end() :] if frames else parts[-1]
        cause = re.sub(r"^(\w+\.)+", "", cause)  # the exception's module
        if isinstance(error, RankError):
            kind, origin = cause.partition(":")[0].strip(), origin.partition(": ")[2]
    checks = [f"{folder}{os.sep}" for folder in [own_lessons()] if folder]
    lines = tuple(
        f"  {_cell(path)}line {number}, in {function}: {code.strip().partition(chr(10))[0]}"
        for path, number, function, code in _FRAME.findall(stack)
        if not path.startswith((*_LIBRARIES, *checks))
    )
    cause = cause.strip()
    return Report(kind, origin, lines, cause if len(cause) <= 700 else cause[:700] + " ...")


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
