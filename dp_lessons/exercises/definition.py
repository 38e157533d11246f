"""An exercise and a lesson, as their authors declare them and learners call them."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from dp_lessons.exercises import display, progress, texts
from dp_lessons.exercises.judging import first_failure, judge, last_call
from dp_lessons.exercises.trial import Trial
from dp_lessons.exercises.verdict import Case, Mistake, Verdict

if TYPE_CHECKING:
    from dp_lessons.tracing import Trace

Kind = Literal["predict", "code", "ddp", "written"]

# Two even shards come first, since that is where most people meet a failure.
VISIBLE_CASES: dict[Kind, tuple[Case, ...]] = {
    "predict": (Case(2, 8, 3, 0),),
    "code": (Case(2, 8, 3, 0), Case(1, 6, 3, 1), Case(3, 8, 4, 2), Case(4, 11, 4, 3)),
    "ddp": (Case(2, 8, 3, 0),),
    "written": (),
}


@dataclass(eq=False)
class Exercise:
    """One graded exercise. `answer` names the variable that its answer cell defines.

    `test(answer, trial)` runs once for each case. `errors` maps a regular expression, searched
    in "Type: message" of what the answer raised, to the mistake behind it.
    """

    id: str
    title: str
    answer: str
    points: int
    minutes: int
    hints: tuple[str, ...] = field(repr=False)
    test: Callable[[Any, Trial], None] | None = field(default=None, repr=False)
    kind: Kind = "code"
    errors: Mapping[str, Mistake] = field(default_factory=dict, repr=False)
    _hints_given: int = field(default=0, init=False, repr=False)
    _checked: list[Any] = field(default_factory=list, init=False, repr=False)

    @property
    def cases(self) -> tuple[Case, ...]:
        return VISIBLE_CASES[self.kind]

    @property
    def starter(self) -> str:
        """The text that the answer cell holds at first."""
        return texts.starter(self.id)

    def reference(self) -> str:
        """The text of the reference answer. Raises LookupError in a student edition."""
        text = texts.reference(self.id)
        if self.kind == "written":  # kept there as a comment
            return "\n".join(line.removeprefix("# ") for line in text.splitlines())
        return text

    def check(self, answer: Any) -> Verdict:
        """Run the visible checks on `answer` and show the verdict."""
        verdict = judge(self, answer, self.cases)
        self._checked = [answer]
        display.verdict(self, verdict)
        if not os.environ.get("NBGRADER_EXECUTION"):
            progress.record(self.id, verdict.status)
        elif not verdict:  # nbgrader gives full marks to any cell that does not raise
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

    def picture(self) -> "Trace | None":
        """Trace the DataParallel call at which the last checked answer failed."""
        if not self._checked:
            display.note("Run ex.check(...) first: the picture is of your own answer.")
            return None
        (answer,) = self._checked
        found = first_failure(self, answer, self.cases) if self.kind == "code" else None
        trace = last_call(self, answer, found.trial) if found else None
        if trace is None:
            display.note("Nothing to draw: the check did not fail at a DataParallel call.")
        return trace


@dataclass(frozen=True)
class Lesson:
    """`name` is the notebook's file name without its ending, such as "02_lost_buffers"."""

    name: str
    title: str
    summary: str
    exercises: tuple[Exercise, ...] = field(repr=False)

    @property
    def slug(self) -> str:
        return self.name.partition("_")[2].replace("_", "-")

    @property
    def points(self) -> int:
        return sum(exercise.points for exercise in self.exercises)
