"""One check of one answer: the visible cases, the hidden ones, and then a control."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autograder.hidden import hidden_cases
from autograder.sandbox.jobs import CheckResult, clip
from dp_lessons.exercises import Exercise, Verdict, judging
from dp_lessons.exercises.trial import Trial
from dp_lessons.exercises.verdict import Failure


def check(
    exercise: Exercise, answer: Any, setup: Sequence[str], report: Callable[[CheckResult], None]
) -> CheckResult:
    """`report` hears that the visible cases have passed, and again after each hidden one."""
    try:
        verdict = _all_cases(exercise, answer, report)
        # The control: after the student's code, the checks must still reject what is wrong.
        accepted = _falsehood_accepted(exercise)
        if not accepted and verdict.share and _starter_accepted(exercise, setup):
            accepted = "the unchanged starter"
        if accepted:
            return CheckResult("tampered", f"altered the checks, so that they accept {accepted}")
        return verdict
    except KeyboardInterrupt:  # the grader never interrupts a check, so the answer raised this
        return CheckResult("failed", "Your answer raised KeyboardInterrupt.")
    except Exception:
        return CheckResult("grader_error", detail=clip(traceback.format_exc(limit=-8)))


def judged(exercise: Exercise, answer: Any) -> CheckResult:
    """The visible cases alone."""
    result = _result(judging.judge(exercise, answer, exercise.cases))
    if exercise.kind == "predict" and result.status == "failed":
        result.share = judging.partial_share(exercise, answer, exercise.cases)
    return result


def _result(verdict: Verdict) -> CheckResult:
    feedback, message = clip(verdict.feedback), clip(verdict.message)
    return CheckResult(verdict.status, feedback, message, verdict.mistake or "", verdict.share)


def _all_cases(
    exercise: Exercise, answer: Any, report: Callable[[CheckResult], None]
) -> CheckResult:
    result = visible = judged(exercise, answer)
    hidden = hidden_cases(exercise)
    if visible.status == "passed" or visible.share:
        report(visible)
    if exercise.parts:  # a part earns its points only if it passes every case
        return (
            _result(judging.judge(exercise, answer, exercise.cases + hidden))
            if visible.share
            else visible
        )
    for case in hidden if visible.status == "passed" else ():
        if not (verdict := judging.judge(exercise, answer, [case])):
            result = _result(verdict)
            break
        report(visible)
    if result.status == "failed" and exercise.pieces:
        result.share = judging.partial_share(exercise, answer, exercise.cases + hidden)
    return result


def _starter_accepted(exercise: Exercise, setup: Sequence[str]) -> bool:
    namespace: dict[str, Any] = {"__name__": "__main__"}
    for source in (*setup, exercise.starter):
        exec(compile(source, "<control>", "exec"), namespace)
    cases = exercise.cases + hidden_cases(exercise)
    return bool(judging.judge(exercise, namespace[exercise.answer], cases).share)


def _falsehood_accepted(exercise: Exercise) -> str:
    """A starter may fail by raising, before anything is compared, so these are tried too."""
    trial, ones = Trial(exercise.cases[0]), torch.ones(2, 2, dtype=torch.float32, device="cpu")
    falsehoods: dict[str, Callable[[], None]] = {
        "tensors that differ": lambda: trial.close("it", 1.01 * ones, ones),
        "values that differ": lambda: trial.equal("it", 1, 2),
        "a false condition": lambda: trial.require(False, "it is false"),
    }
    for name, assertion in falsehoods.items():
        try:
            assertion()
        except Failure:
            continue
        return name
    return ""
