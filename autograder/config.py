"""What an instructor can set for one run of the grader."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from autograder.policy.file import Policy
from autograder.sandbox.jobs import Limits


@dataclass(frozen=True)
class Options:
    roster: Path | None = None
    lessons: Sequence[str] = ()  # by default, those that were handed in
    limits: Limits = field(default_factory=Limits)
    workers: int | None = None
    fresh: bool = False  # run unchanged notebooks again
    layout: str | None = None  # in place of the one that is recognised
    replace: bool = False  # absent, blank and unreadable files replace earlier work
    assignment: str | None = None  # the column of Canvas's export that the lesson goes into
    policy: Policy | None = None  # by default, the one that the output folder last had
    # Is asked only if this machine cannot confine the students' code.
    may_run_unconfined: Callable[[], bool] = lambda: False
    # For a batch of one student's, as on Gradescope:
    handed_in: str = ""  # when everything was
    due: str = ""  # the student's own due time
    deadline: float = math.inf  # for grading, on the clock of `time.monotonic`
    fit_memory: bool = False  # lower the limit to what is free
