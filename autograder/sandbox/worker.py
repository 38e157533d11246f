"""One attempt at one exercise: confine this process, run the student's code, then the checks."""

import json
import os
import random
import sys
import tempfile
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

import numpy
import torch

from autograder.hidden import judge
from autograder.sandbox import paths
from autograder.sandbox.confinement import Confinement
from autograder.sandbox.jobs import Job, Outcome, clip
from autograder.sandbox.session import CappedOutput, Session
from autograder.sandbox.tamper import original_checks

# These come of a package or file that the student has and we lack, so their cell did not stop.
_LOCAL_TROUBLE = (ImportError, OSError)
_MAX_ERRORS = 20


def send(channel: BinaryIO, **event: Any) -> None:
    channel.write(json.dumps(event).encode() + b"\n")
    channel.flush()


def work(job: Job, channel: BinaryIO, confinement: Confinement, scratch: Path) -> None:
    """Do `job`, and report each step and the outcome on `channel`."""
    process = os.getpid()
    try:
        output = _move_into(scratch)
        confinement.apply(job, scratch)
        outcome = _attempt(job, channel, output)
    except Exception:
        outcome = Outcome("grader_error", detail=clip(traceback.format_exc(limit=-8)))
    if os.getpid() == process:  # not a stray fork of the student's
        send(channel, outcome=asdict(outcome))


def _move_into(scratch: Path) -> CappedOutput:
    os.chdir(scratch)
    for name in ("HOME", "USERPROFILE", "TMPDIR", "TEMP", "TMP"):
        os.environ[name] = str(scratch)
    tempfile.tempdir = None
    if sys.platform == "linux":
        # A new interpreter cannot list the checkout, so it finds the package through a link.
        (scratch / ".lib").mkdir()
        (scratch / ".lib" / paths.PACKAGE.name).symlink_to(paths.PACKAGE)
        sys.path.append(str(scratch / ".lib"))
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    sys.path.append(str(scratch))  # last, so that a student's file cannot shadow a library

    null = open(os.devnull, "wb")  # noqa: SIM115 (it lasts as long as the process)
    for descriptor in (1, 2):
        os.dup2(null.fileno(), descriptor)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.stdout = sys.stderr = output = CappedOutput(null)
    return output


def _attempt(job: Job, channel: BinaryIO, output: CappedOutput) -> Outcome:
    random.seed(0)
    numpy.random.seed(0)
    torch.manual_seed(0)
    session, seal, process = Session(job.cells), original_checks(), os.getpid()
    errors: list[tuple[int, str]] = []
    answer_stopped = False
    for index, step in enumerate(job.steps):
        if step.role == "setup":
            session.run(step.cell, step.statement)
            output.text = ""
        elif not (step.role == "answer" and answer_stopped):
            send(channel, step=index)
            try:
                session.run(step.cell, step.statement)
            except BaseException as error:
                errors.append((index, _describe(error)))
                answer_stopped |= step.role == "answer" and not isinstance(error, _LOCAL_TROUBLE)
            if os.getpid() != process:
                os._exit(0)

    printed, replaced = clip(output.text), seal.restore()
    outcome = Outcome("undefined")
    if job.answer in session.namespace:
        send(channel, step=None)
        outcome = _check(job.exercise, session.namespace[job.answer])
    outcome.errors, outcome.output = errors[:_MAX_ERRORS], printed
    outcome.replaced = replaced + seal.restore()
    return outcome


def _check(exercise: str, answer: object) -> Outcome:
    try:
        verdict = judge(exercise, answer)
    except (SystemExit, KeyboardInterrupt) as error:  # only the answer can have raised these
        return Outcome("failed", f"Your answer raised {type(error).__name__}.")
    return Outcome(
        verdict.status, clip(verdict.feedback), clip(verdict.message), verdict.mistake or ""
    )


def _describe(error: BaseException) -> str:
    return clip(traceback.format_exception_only(error)[-1].strip(), 300)
