"""An exercise as learners call it, and a lesson."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from dp_lessons.exercises import display, progress
from dp_lessons.exercises.declaration import Declaration
from dp_lessons.exercises.judging import judge, picture_of_failure
from dp_lessons.exercises.verdict import Case, Verdict
from dp_lessons.render.pictured import Pictured

Judge = Callable[[Declaration, Any, Sequence[Case]], Verdict]


@dataclass
class CheckHook:
    """Whom `Exercise.check` asks for its verdict.

    While grading, autograder/sandbox/worker.py puts itself here, and runs the hidden cases too.
    """

    judge: Judge


check_hook = CheckHook(judge)


@dataclass(eq=False)
class Exercise(Declaration):
    _hints_given: int = field(default=0, init=False, repr=False)
    _last_answer: list[Any] = field(default_factory=list, init=False, repr=False)

    def check(self, answer: Any) -> Verdict:
        """Run the visible checks on `answer` and show the verdict."""
        verdict = check_hook.judge(self, answer, self.cases)
        self._last_answer = [answer]
        display.verdict(self, verdict)
        # Stock nbgrader sets this variable. dp-grade does not.
        if not os.environ.get("NBGRADER_EXECUTION"):
            progress.record(self.id, verdict.status)
        elif not (verdict or verdict.share):  # nbgrader gives full marks unless a cell raises
            raise AssertionError(verdict.message)
        return verdict

    def hint(self) -> None:
        """Show the next hint, under those already given."""
        self._hints_given = min(self._hints_given + 1, len(self.hints))
        display.hints(self, self._hints_given)

    def solution(self) -> None:
        """Show the reference answer, if this edition of the course has it."""
        try:
            display.solution(self, self.reference())
        except LookupError as error:
            display.note(str(error))

    def picture(self) -> Pictured | None:
        """Draw the ranks, or the DataParallel call, at which the last checked answer failed."""
        if not self._last_answer:
            display.note("Run ex.check(...) first: the picture is of your own answer.")
            return None
        picture = None if self.kind == "predict" else picture_of_failure(self, *self._last_answer)
        if picture is None:
            display.note("Nothing to draw: the check did not fail in a run on several GPUs.")
        return picture


@dataclass(frozen=True)
class Lesson:
    """`name` is the notebook's file name without its ending, such as "02_lost_buffers"."""

    name: str
    title: str
    summary: str
    exercises: tuple[Exercise, ...] = field(repr=False)

    @property
    def stem(self) -> str:
        """The name without its number, which is also that of the lesson's module."""
        return self.name.partition("_")[2]

    @property
    def slug(self) -> str:
        return self.stem.replace("_", "-")

    @property
    def points(self) -> int:
        return sum(exercise.points for exercise in self.exercises)
