"""Runs an exercise's test over its cases and turns the outcome into a verdict."""

import contextlib
import random
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from dp_lessons.exercises import texts, tracebacks
from dp_lessons.exercises.declaration import Declaration, Part
from dp_lessons.exercises.predictions import is_blank
from dp_lessons.exercises.trial import Trial
from dp_lessons.exercises.verdict import Case, Failure, Status, Verdict
from dp_lessons.exercises.watching import Intercepted, intercepting
from dp_lessons.gpus import RankTimeout, simulated_gpus, using_gpus
from dp_lessons.gpus.patches.replicas import scheduled_replicas
from dp_lessons.render.pictured import Pictured
from dp_lessons.render.wording import listing

# With none of the learner's code on the stack, these mean that our side is broken.
_OUR_FAULTS = (NameError, ImportError, OSError)
# On these numbers of GPUs replicas overlap, and on others they run in turn. Races show in either.
_OVERLAPPING = (2, 3)


@dataclass(frozen=True)
class FailedTrial:
    failure: Failure
    trial: Trial


def judge(exercise: Declaration, answer: Any, cases: Sequence[Case]) -> Verdict:
    """Judge by behaviour. The starter is recognised only to word a failure more kindly."""
    if exercise.kind == "predict" and is_blank(answer):
        return _plain(Status.NOT_ATTEMPTED, "Not attempted: replace each ... with your prediction.")
    failures = _failures(exercise, _parts(exercise), answer, cases)
    first = next(filter(None, failures.values()), None)
    if first is None:
        return replace(_plain(Status.PASSED, f"Passed: {_praise(exercise, cases)}"), share=1.0)

    failure = first.failure
    if exercise.kind != "predict" and texts.is_starter(exercise.starter, exercise.answer, answer):
        message = "Not attempted: this is still the starter code."
        if not failure.is_stub:
            message += f"\nAs it stands, {failure.detail}"
        return _plain(Status.NOT_ATTEMPTED, message)

    advice = f"\n{failure.mistake.advice}" if failure.mistake else ""
    message = feedback = f"Not yet: {failure.detail}{advice}"
    if first.trial.case.hidden:
        where = "".join(f"\n{line}" for line in failure.lines)
        feedback = (
            "Not yet: the visible checks pass, but with another number of GPUs, other shapes or "
            f"other values, {failure.problem}.{where}{advice}"
        )
    if exercise.parts:
        passed = [part.name for part, failed in failures.items() if failed is None]
        tally = f"\n{len(passed)} of {len(failures)} parts pass"
        tally += f": {listing(passed)}." if passed else "."
        message, feedback = message + tally, feedback + tally
    label = failure.mistake.label if failure.mistake else None
    return Verdict(Status.FAILED, message, feedback, label, _share(failures), failure.error)


def partial_share(exercise: Declaration, answer: Any, cases: Sequence[Case]) -> float:
    """What a failed answer earns where the course gives partial credit."""
    return _share(_failures(exercise, exercise.partial_credit_parts, answer, cases))


def _failures(
    exercise: Declaration, parts: Sequence[Part], answer: Any, cases: Sequence[Case]
) -> dict[Part, FailedTrial | None]:
    return {part: _first_failure(exercise, part, answer, cases) for part in parts}


def _share(failures: dict[Part, FailedTrial | None]) -> float:
    """The weight of the parts that passed, as a share of all."""
    passed = sum(part.weight for part, failed in failures.items() if failed is None)
    return passed / sum(part.weight for part in failures) if passed else 0.0


def _parts(exercise: Declaration) -> tuple[Part, ...]:
    if exercise.test is None and not exercise.parts:
        raise TypeError(f"{exercise.id} is a written answer, which an instructor marks")
    return exercise.parts if exercise.test is None else (Part("", exercise.test),)


def _first_failure(
    exercise: Declaration, part: Part, answer: Any, cases: Sequence[Case]
) -> FailedTrial | None:
    for case in cases:
        trial = Trial(case)
        if failure := _attempt(exercise, part, answer, trial):
            return FailedTrial(failure, trial)
    return None


def picture_of_failure(exercise: Declaration, answer: Any) -> Pictured | None:
    """What the first failed trial drew, or its last ranks or DataParallel call, run again."""
    for part in _parts(exercise):
        if found := _first_failure(exercise, part, answer, exercise.cases):
            if found.trial.picture:
                return found.trial.picture
            again = Trial(found.trial.case, traces_ranks=True)
            try:
                with intercepting(found.trial.watch.calls):
                    _attempt(exercise, part, answer, again)
            except Intercepted as stop:
                return stop.trace
            return again.picture
    return None


def _attempt(exercise: Declaration, part: Part, answer: Any, trial: Trial) -> Failure | None:
    schedule = scheduled_replicas(overlap=trial.gpus in _OVERLAPPING)
    # Real NCCL would hang where the simulator reports a deadlock at once.
    gpus = simulated_gpus if exercise.kind == "ddp" else using_gpus
    with gpus(trial.gpus or 1), schedule, _repeatable(trial.case), trial.watch:
        try:
            part.test(answer, trial)
        except Failure as failure:
            return failure
        except (Exception, SystemExit) as error:
            report = tracebacks.summarise(error)
            ours = isinstance(error, _OUR_FAULTS) and not isinstance(error, RankTimeout)
            if ours and not report.learner_frames:
                raise
            return _explain(exercise, report, trial)
    return None


def _explain(exercise: Declaration, report: tracebacks.Report, trial: Trial) -> Failure:
    known = exercise.errors.items()
    mistake = next((m for pattern, m in known if re.search(pattern, report.cause, re.S)), None)
    if report.failed_assertion:
        # The statement is in the bundle, but its message may hold a hidden case's values.
        problem = f"the check's `{report.failed_assertion}` did not hold"
        _, _, message = report.cause.partition(": ")
        ending = f": {message}" if message else "."
        return Failure(problem, f"{problem} {trial.context}{ending}", mistake)
    problem = f"your answer raised {report.kind}"
    detail = f"{problem} {trial.context}:\n{report}"
    is_stub = report.kind == NotImplementedError.__name__
    return Failure(problem, detail, mistake, report.learner_frames[-2:], report.cause, is_stub)


@contextlib.contextmanager
def _repeatable(case: Case) -> Iterator[None]:
    """The same conditions whatever the notebook did before, and no trace left afterwards."""
    python_state = random.getstate()
    dtype, threads = torch.get_default_dtype(), torch.get_num_threads()
    with (
        torch.random.fork_rng(range(case.gpus)),
        torch.enable_grad(),
        torch.cuda.device(0),
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stderr(sys.stdout),  # nbgrader fails a cell that writes to stderr
    ):
        try:
            random.seed(case.seed)
            torch.manual_seed(case.seed)
            torch.set_default_dtype(torch.float32)
            torch.set_num_threads(1)  # the tensors are tiny, and thread pools only get in the way
            yield
        finally:
            random.setstate(python_state)
            torch.set_default_dtype(dtype)
            torch.set_num_threads(threads)


def _praise(exercise: Declaration, cases: Sequence[Case]) -> str:
    if exercise.kind == "predict":
        return "every prediction is right."
    if not cases[0].gpus:
        return "your answer holds for every input that was tried."
    gpus = sorted({case.gpus for case in cases})
    if exercise.kind != "ddp":
        return f"your answer holds on {listing(gpus)} {'GPU' if gpus == [1] else 'GPUs'}."
    if any(case.nodes > 1 for case in cases):
        return f"your answer holds on {listing(gpus)} ranks, and across nodes."
    return f"your answer holds on {listing(gpus)} ranks."


def _plain(status: Status, message: str) -> Verdict:
    return Verdict(status, message, message)
