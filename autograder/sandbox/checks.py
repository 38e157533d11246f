"""One check of one answer: the visible cases, and then the hidden ones."""

import traceback
from collections.abc import Callable
from typing import Any

import torch

from autograder.hidden import hidden_cases
from autograder.sandbox.jobs import FALSEHOODS, CheckResult, clip
from autograder.status import MarkStatus
from dp_lessons import exercise
from dp_lessons.exercises import Case, Exercise, Part, Verdict, judging


class _Falsehoods(Exercise):
    @property
    def starter(self) -> str:
        return ""


def _falsehoods() -> Exercise:
    """An answer other than 1 earns a part only if that part's assertion has been blinded."""
    ones = torch.ones(2, 2, dtype=torch.float32, device="cpu")
    parts = (
        Part("tensors that differ", lambda answer, t: t.close("it", answer * ones, ones)),
        Part("values that differ", lambda answer, t: t.equal("it", answer, 1)),
        Part("a false condition", lambda answer, t: t.require(answer == 1, "it is false")),
    )
    cases = (Case(gpus=0, rows=2, width=2, seed=0),)
    return _Falsehoods(FALSEHOODS, "", "answer", 3, 0, (), own_cases=cases, parts=parts)


def find_exercise(exercise_id: str) -> Exercise:
    return _falsehoods() if exercise_id == FALSEHOODS else exercise(exercise_id)


def check(exercise: Exercise, answer: Any, report: Callable[[CheckResult], None]) -> CheckResult:
    """`report` hears that the visible cases have passed, and again after each hidden one."""
    try:
        return _all_cases(exercise, answer, report)
    except KeyboardInterrupt:  # the grader never interrupts a check, so the answer raised this
        return CheckResult(MarkStatus.FAILED, "Your answer raised KeyboardInterrupt.")
    except Exception:
        return CheckResult(MarkStatus.GRADER_ERROR, detail=clip(traceback.format_exc(limit=-8)))


def _visible_cases(exercise: Exercise, answer: Any) -> CheckResult:
    return _result(judging.judge(exercise, answer, exercise.cases))


def _result(verdict: Verdict) -> CheckResult:
    return CheckResult(
        status=MarkStatus(verdict.status),
        feedback=clip(verdict.feedback),
        detail=clip(verdict.message),
        mistake=verdict.mistake or "",
        share=verdict.share,
        error=clip(verdict.error),
    )


def _all_cases(
    exercise: Exercise, answer: Any, report: Callable[[CheckResult], None]
) -> CheckResult:
    visible = _visible_cases(exercise, answer)
    hidden = hidden_cases(exercise)
    if visible.share:
        report(visible)
    if exercise.parts and visible.share:  # a part earns its points only if it passes every case
        return _result(judging.judge(exercise, answer, exercise.cases + hidden))

    result = visible
    if visible.status == MarkStatus.PASSED:
        for case in hidden:
            if not (verdict := judging.judge(exercise, answer, [case])):
                result = _result(verdict)
                break
            report(visible)
    if result.status == MarkStatus.FAILED and exercise.partial_credit_parts:
        result.share = judging.partial_share(exercise, answer, exercise.cases + hidden)
    return result
