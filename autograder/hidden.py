"""The hidden checks: each exercise's test on GPU counts, shapes and seeds that learners lack."""

import contextlib
import io
from typing import Any

from dp_lessons.exercises import Case, Verdict, judging
from dp_lessons.lessons import exercise

# Every shard has at least two rows, since a spread of one row means nothing.
HIDDEN_CASES = {
    "code": (
        Case(gpus=2, rows=7, width=5, seed=7919, hidden=True),
        Case(gpus=3, rows=12, width=2, seed=6007, hidden=True),
        Case(gpus=4, rows=9, width=6, seed=4409, hidden=True),  # one GPU stays idle
        Case(gpus=4, rows=14, width=3, seed=2741, hidden=True),
        Case(gpus=1, rows=5, width=7, seed=1213, hidden=True),
    ),
    "ddp": (Case(gpus=3, rows=15, width=5, seed=8111, hidden=True),),
}


def judge(exercise_id: str, answer: Any) -> Verdict:
    """Run the visible and then the hidden checks, silently. If this raises, the fault is ours."""
    item = exercise(exercise_id)
    with contextlib.redirect_stdout(io.StringIO()):
        return judging.judge(item, answer, item.cases + HIDDEN_CASES.get(item.kind, ()))


def require(exercise_id: str, answer: Any) -> None:
    """`judge` for an nbgrader test cell, which fails by raising."""
    verdict = judge(exercise_id, answer)
    if not verdict:
        raise AssertionError(verdict.feedback)
