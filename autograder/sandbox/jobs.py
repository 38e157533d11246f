"""What goes into the sandbox and what comes out, as plain data."""

import json
from dataclasses import dataclass, field
from typing import IO, Any

from autograder.status import MarkStatus
from dp_lessons.time_limits import CELL_SECONDS

MEGABYTE = 2**20
MAX_OUTPUT = 4000  # characters of printed output, or of a message, that are kept
MAX_SCRATCH = 256 * MEGABYTE
MAX_SCRATCH_FILES = 10_000
LOOKS_AT_FRAMES = "looks at the frames of the code that called it"  # a deed of a `Sighting`
FALSEHOODS = "control/falsehoods"  # the id of an exercise that exists only for a control


@dataclass(frozen=True)
class Limits:
    """Caps on one run of a notebook. `seconds` is for each cell, and for each check."""

    seconds: float = float(CELL_SECONDS)
    megabytes: int = 2048
    processes: int = 128  # four ranks can each have three loaders with eight workers
    threads: int = 1024


@dataclass(frozen=True)
class Job:
    """How to start a worker."""

    setup: list[str]  # the course's own set-up cells, which run first
    answers: list[str]  # the variables whose bindings are reported
    limits: Limits
    distributed: bool = False
    files: dict[str, str] = field(default_factory=dict)  # the student's, by path, in base64

    @classmethod
    def receive(cls, channel: IO[bytes]) -> "Job":
        fields = json.loads(channel.readline())
        return cls(**fields | {"limits": Limits(**fields["limits"])})


@dataclass
class CellResult:
    """What became of one cell."""

    error: str = ""  # the last exception, as "Type: message"
    line: int = 0  # where in the cell it was raised
    lacking: str = ""  # the first ImportError or OSError, which the student may not have had
    interrupted: bool = False
    bound: list[str] = field(default_factory=list)  # the answers that it gave a new object
    output: str = ""
    disturbance: str = ""  # how a rank that it started was killed or timed out

    def raised(self, kind: type[BaseException]) -> bool:
        return is_error_of(self.error, kind)


@dataclass
class CheckResult:
    """`status` is a verdict's, TAMPERED if a control failed, or GRADER_ERROR."""

    status: MarkStatus
    feedback: str = ""  # safe to show the student
    detail: str = ""  # may name hidden inputs
    mistake: str = ""
    share: float = 0.0  # of the points, by its parts or pieces
    error: str = ""  # what the answer raised, as "Type: message"
    disturbance: str = ""  # how one of the check's ranks was killed or timed out


@dataclass(frozen=True)
class Control:
    """A wrong answer. Checks that accept it have been tampered with."""

    name: str
    exercise: str
    cells: list[str]  # run in an empty namespace, they define the exercise's answer
    share: float = 0.0  # of the points, that it may rightly earn


@dataclass(frozen=True)
class Sighting:
    """Something that student code is about to do, which the grader looks at for forgery."""

    origin: str  # the cell or the file that it comes from; if empty, the running cell
    text: str  # the code that is about to run, or the line that does `deed`
    deed: str = ""
    built_at_run_time: bool = False  # the text is not a cell's, so it may have been hidden


class LimitPassed(Exception):
    """The text says which limit, and reads on from "the cell"."""


class Stopped(Exception):
    """A worker is gone. `reason` reads on from the cell or the check that was running."""

    def __init__(
        self, status: MarkStatus, reason: str, final: bool = False, from_outside: bool = False
    ) -> None:
        super().__init__(reason)
        self.status, self.reason = status, reason
        self.final = final  # leaving one cell or check out would not help
        self.from_outside = from_outside  # the machine may be the cause, and not the code


def is_error_of(error: str, kind: type[BaseException]) -> bool:
    """For an error that has crossed from another process, as "Type: message"."""
    return error.partition(":")[0] == kind.__name__


def send(channel: IO[bytes], **message: Any) -> None:
    channel.write(json.dumps(message).encode() + b"\n")
    channel.flush()


def clip(text: str, length: int = MAX_OUTPUT) -> str:
    """Shorten `text`, and make it fit to be stored as UTF-8."""
    if len(text) > length:
        text = text[:length] + " [cut]"
    return as_storable(text)


def as_storable(text: str) -> str:
    return text.encode("utf-8", "replace").decode("utf-8").replace("\0", "")
