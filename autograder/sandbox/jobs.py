"""What goes into the sandbox and what comes out, as plain data."""

import json
from dataclasses import dataclass, field
from typing import IO, Any

from dp_lessons.time_limits import CELL_SECONDS

MEGABYTE = 2**20
MAX_OUTPUT = 4000  # characters of printed output, or of a message, that are kept
MAX_SCRATCH = 256 * MEGABYTE


@dataclass(frozen=True)
class Limits:
    """Caps on one run of a notebook. `seconds` is for each cell, and for each check."""

    seconds: float = float(CELL_SECONDS)
    megabytes: int = 2048
    processes: int = 32


@dataclass(frozen=True)
class Job:
    """How to start a worker."""

    setup: list[str]  # the course's own set-up cells, which run first
    answers: list[str]  # the variables whose bindings are reported
    limits: Limits
    distributed: bool = False
    files: dict[str, str] = field(default_factory=dict)  # the student's, by path, in base64


@dataclass
class CellResult:
    """What became of one cell."""

    error: str = ""  # the last exception, as "Type: message"
    line: int = 0  # where in the cell it was raised
    lacking: str = ""  # the first ImportError or OSError, which the student may not have had
    interrupted: bool = False
    bound: list[str] = field(default_factory=list)  # the answers that it gave a new object
    read: list[str] = field(default_factory=list)  # the global names in its code
    output: str = ""


@dataclass
class CheckResult:
    """`status` is a verdict's, a `Stopped`'s, "tampered", or "grader_error" for our own fault."""

    status: str
    feedback: str = ""  # safe to show the student
    detail: str = ""  # may name hidden inputs
    mistake: str = ""
    share: float = 0.0  # of the points, by its parts or pieces


class Stopped(Exception):
    """A worker is gone: "timeout", "over_limit", "crashed", "tampered" or "grader_error"."""

    def __init__(self, status: str, reason: str, final: bool = False) -> None:
        super().__init__(reason)
        self.status, self.reason = status, reason
        self.final = final  # leaving one cell or check out would not help


def describe_gaps(gaps: list[str]) -> str:
    extent = "unavailable" if "no Landlock" in gaps[0] else "incomplete"
    return f"Confinement is {extent} on this machine. Student code can {'; '.join(gaps)}."


def send(channel: IO[bytes], **message: Any) -> None:
    channel.write(json.dumps(message).encode() + b"\n")
    channel.flush()


def clip(text: str, length: int = MAX_OUTPUT) -> str:
    """Shorten `text`, and make it fit to be stored as UTF-8."""
    if len(text) > length:
        text = text[:length] + " [cut]"
    return text.encode("utf-8", "replace").decode("utf-8").replace("\0", "")
