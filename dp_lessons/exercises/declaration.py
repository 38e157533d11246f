"""What an author declares about an exercise."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from dp_lessons.exercises import texts
from dp_lessons.exercises.predictions import Predictions
from dp_lessons.exercises.trial import Trial
from dp_lessons.exercises.verdict import Case, Mistake

ExerciseKind = Literal["predict", "code", "ddp", "written"]

# Two even shards come first, since that is where most people meet a failure.
VISIBLE_CASES: dict[ExerciseKind, tuple[Case, ...]] = {
    "predict": (Case(gpus=2, rows=8, width=3, seed=0),),
    "code": (
        Case(gpus=2, rows=8, width=3, seed=0),
        Case(gpus=1, rows=6, width=3, seed=1),
        Case(gpus=3, rows=8, width=4, seed=2),
        Case(gpus=4, rows=11, width=4, seed=3),
    ),
    "ddp": (
        Case(gpus=2, rows=8, width=3, seed=0),
        Case(gpus=1, rows=5, width=3, seed=1),
        Case(gpus=3, rows=9, width=4, seed=2),
        Case(gpus=4, rows=8, width=2, seed=3, nodes=2),
    ),
    "written": (),
}
Test = Callable[[Any, Trial], None]


@dataclass(frozen=True, eq=False)
class Part:
    """A part of an exercise that can be right while others are wrong."""

    name: str
    test: Test
    weight: float = 1


@dataclass(eq=False)
class Declaration:
    """One graded exercise. `answer` names the variable that its answer cell defines.

    `test(answer, trial)` runs once for each case. `errors` maps a regular expression, searched
    in "Type: message" of what the answer raised, to the mistake behind it.

    `own_cases` replace the usual ones of its kind. `parts`, in place of `test`, earn their points
    separately. `pieces` go beside `test`, and earn only if the course gives partial credit.
    """

    id: str
    title: str
    answer: str
    points: int
    minutes: int
    hints: tuple[str, ...] = field(repr=False)
    test: Test | None = field(default=None, repr=False)
    kind: ExerciseKind = "code"
    errors: Mapping[str, Mistake] = field(default_factory=dict, repr=False)
    own_cases: tuple[Case, ...] = field(default=(), repr=False)
    parts: tuple[Part, ...] = field(default=(), repr=False)
    pieces: tuple[Part, ...] = field(default=(), repr=False)

    @property
    def cases(self) -> tuple[Case, ...]:
        return self.own_cases or VISIBLE_CASES[self.kind]

    @property
    def partial_credit_parts(self) -> tuple[Part, ...]:
        """Those that earn points only under partial credit. Each prediction is one."""
        if isinstance(self.test, Predictions):
            return tuple(Part(key, test) for key, test in self.test.one_by_one().items())
        return self.pieces

    @property
    def starter(self) -> str:
        """The text that the answer cell holds at first."""
        return texts.starter(self.id)

    def reference(self) -> str:
        """The text of the reference answer. Raises LookupError in a student edition."""
        return texts.reference(self.id)
