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
from dp_lessons.exercises.predictions import Predictions, is_blank
from dp_lessons.exercises.trial import Trial
from dp_lessons.exercises.verdict import Case, Failure, Verdict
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
class Found:
    failure: Failure
    trial: Trial


def judge(exercise: Declaration, answer: Any, cases: Sequence[Case]) -> Verdict:
    """Judge by behaviour. The starter is recognised only to word a failure more kindly."""
    if exercise.kind == "predict" and is_blank(answer):
        return _plain("not_attempted", "Not attempted: replace each ... with your prediction.")
    failures = {part: _first_failure(exercise, part, answer, cases) for part in _parts(exercise)}
    found = next(filter(None, failures.values()), None)
    if found is None:
        return replace(_plain("passed", f"Passed: {_praise(exercise, cases)}"), share=1.0)
    failure = found.failure
    if exercise.kind != "predict" and texts.is_starter(exercise.starter, exercise.answer, answer):
        message = "Not attempted: this is still the starter code."
        if not failure.problem.endswith("NotImplementedError"):
            message += f"\nAs it stands, {failure.detail}"
        return _plain("not_attempted", message)
    advice = f"\n{failure.mistake.advice}" if failure.mistake else ""
    message = feedback = f"Not yet: {failure.detail}{advice}"
    if found.trial.case.hidden:
        where = "".join(f"\n{line}" for line in failure.lines)
        feedback = (
            "Not yet: the visible checks pass, but with another number of GPUs, other shapes or "
            f"other values, {failure.problem}.{where}{advice}"
        )
    passed = [part for part, each in failures.items() if each is None]
    if exercise.parts:
        tally = f"\n{len(passed)} of {len(failures)} parts pass"
        tally += f": {listing(part.name for part in passed)}." if passed else "."
        message, feedback = message + tally, feedback + tally
    label = failure.mistake.label if failure.mistake else None
    share = _share(passed, list(failures))
    return Verdict("failed", message, feedback, label, share, failure.error)


def partial_share(exercise: Declaration, answer: Any, cases: Sequence[Case]) -> float:
    """What a failed answer earns where the course gives partial credit."""
    pieces = list(exercise.pieces)
    if isinstance(exercise.test, Predictions):
        pieces = [Part(key, test) for key, test in exercise.test.one_by_one().items()]
    return _share([p for p in pieces if not _first_failure(exercise, p, answer, cases)], pieces)


def _share(passed: list[Part], parts: list[Part]) -> float:
    return sum(part.weight for part in passed) / (sum(part.weight for part in parts) or 1)


def _parts(exercise: Declaration) -> tuple[Part, ...]:
    if exercise.test is None and not exercise.parts:
        raise TypeError(f"{exercise.id} is a written answer, which an instructor marks")
    return exercise.parts if exercise.test is None else (Part("", exercise.test),)


def _first_failure(
    exercise: Declaration, part: Part, answer: Any, cases: Sequence[Case]
) -> Found | None:
    for case in cases:
        trial = Trial(case)
        if failure := _attempt(exercise, part, answer, trial):
            return Found(failure, trial)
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
            if ours and not report.lines:
                raise
            return _explain(exercise, report, trial)
    return None


def _explain(exercise: Declaration, report: tracebacks.Report, trial: Trial) -> Failure:
    known = exercise.errors.items()
    mistake = next((m for pattern, m in known if re.search(pattern, report.cause, re.S)), None)
    problem = f"your answer raised {report.kind}"
    detail = f"{problem} {trial.context}:\n{report}"
    return Failure(problem, detail, mistake, report.lines[-2:], report.cause)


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
    *some, last = sorted({case.gpus for case in cases})
    counts = f"{', '.join(map(str, some))} and {last}" if some else str(last)
    if exercise.kind == "ddp":
        nodes = ", and across nodes" * any(case.nodes > 1 for case in cases)
        return f"your answer holds on {counts} ranks{nodes}."
    return f"your answer holds on {counts} GPU{'s' * (counts != '1')}."


def _plain(status: Any, message: str) -> Verdict:
    return Verdict(status, message, message)
