"""What goes into the sandbox and what comes out, as plain data."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

MEGABYTE = 2**20
MAX_OUTPUT = 4000  # characters of printed output, or of a message, that are kept
MAX_SCRATCH = 256 * MEGABYTE
FORK, FORK_WITH_PYPLOT = b"f", b"p"  # the requests that the warm process takes

# "setup" is the course's own code, "answer" the cell being marked, "support" what that cell uses.
Role = Literal["setup", "answer", "support"]


@dataclass(frozen=True)
class Limits:
    """Caps on one attempt. The student's code and the checks each get `seconds`."""

    seconds: float = 30.0
    megabytes: int = 2048
    processes: int = 32


@dataclass(frozen=True)
class Step:
    """One top-level statement of one of a job's cells."""

    cell: int
    statement: int
    role: Role


@dataclass(frozen=True)
class Job:
    """Run `steps`, then judge the variable named `answer` as an answer to `exercise`."""

    exercise: str
    answer: str
    cells: list[str]
    steps: list[Step]
    limits: Limits
    distributed: bool = False

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Job":
        fields: dict[str, Any] = json.loads(text)
        fields["steps"] = [Step(**step) for step in fields["steps"]]
        fields["limits"] = Limits(**fields["limits"])
        return cls(**fields)


@dataclass
class Outcome:
    """How a job ended.

    `status` is the check's ("passed", "failed", "not_attempted"), "undefined" where there was
    nothing to check, "timeout", "over_limit", "crashed", or "grader_error" for a fault of ours.
    """

    status: str
    feedback: str = ""  # safe to show the student
    detail: str = ""  # may name hidden inputs
    mistake: str = ""
    step: int | None = None  # the step that was running if the process had to end there
    errors: list[tuple[int, str]] = field(default_factory=list)  # (step, exception)
    output: str = ""
    replaced: list[str] = field(default_factory=list)  # parts of the checks that were tampered with


def clip(text: str, length: int = MAX_OUTPUT) -> str:
    """Shorten `text`, and make it fit to be stored as UTF-8."""
    if len(text) > length:
        text = text[:length] + " [cut]"
    return text.encode("utf-8", "replace").decode("utf-8").replace("\0", "")
