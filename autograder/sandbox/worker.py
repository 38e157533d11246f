"""A confined process that runs the cells it is sent, and forks for each check."""

import base64
import contextlib
import json
import os
import random
import sys
import tempfile
import threading
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import numpy
import torch

from autograder.sandbox import checks, paths
from autograder.sandbox.confinement import Confinement
from autograder.sandbox.jobs import CellResult, CheckResult, Job, Limits, clip, send
from autograder.sandbox.shell import CappedOutput, Shell
from dp_lessons import exercise
from dp_lessons.exercises import Exercise, Verdict, definition, judging
from dp_lessons.exercises.predictions import as_plain_data

_MAX_GUESSES = 100_000  # characters of JSON
_UNBOUND = object()


def work(incoming: IO[bytes], outgoing: IO[bytes], confinement: Confinement, scratch: Path) -> None:
    """Start as the first message says, and then answer each request."""
    fields = json.loads(incoming.readline())
    job = Job(**fields | {"limits": Limits(**fields["limits"])})
    try:
        output = _move_into(scratch, job.files)
        confinement.apply(job, scratch)
        worker = _Worker(job, incoming, outgoing, output)
    except Exception:
        send(outgoing, fault=clip(traceback.format_exc(limit=-8)))
        return
    worker.serve()


def _move_into(scratch: Path, files: dict[str, str]) -> CappedOutput:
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
    # As in a kernel, the working folder comes after the standard library and before packages.
    packages = (at for at, entry in enumerate(sys.path) if entry.endswith("-packages"))
    sys.path.insert(next(packages, 0), "")
    for name, text in files.items():
        with contextlib.suppress(OSError):  # an archive may hold names that a disk cannot
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).write_bytes(base64.b64decode(text))

    null = open(os.devnull, "wb")  # noqa: SIM115 (it lasts as long as the process)
    for descriptor in (1, 2):
        os.dup2(null.fileno(), descriptor)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.stdout = sys.stderr = output = CappedOutput(null)
    return output


class _Worker:
    def __init__(
        self, job: Job, incoming: IO[bytes], outgoing: IO[bytes], output: CappedOutput
    ) -> None:
        self._job, self._incoming, self._outgoing, self._output = job, incoming, outgoing, output
        self._home = os.getpid(), threading.get_ident()
        self._token = ""
        self._shell = Shell.start()
        random.seed(0)
        numpy.random.seed(0)
        torch.manual_seed(0)
        for source in job.setup:
            if error := self._shell.run(source, 0).error:
                raise RuntimeError(f"the lesson's set-up raised {error}")
        definition.judge = self._judge  # what `ex.check` calls

    def serve(self) -> None:
        self._send(ready=True)
        while request := self._receive():
            if "guesses" in request:
                verdict = checks.judged(exercise(request["exercise"]), request["guesses"])
                self._send(verdict=asdict(verdict))
            else:
                self._send(done=asdict(self._run(**request)))

    def _run(self, source: str, number: int, go_on: bool) -> CellResult:
        namespace, self._output.text = self._shell.user_ns, ""
        before = {name: namespace.get(name, _UNBOUND) for name in self._job.answers}
        result = self._shell.run(source, number, go_on)
        if os.getpid() != self._home[0]:  # a stray fork of the student's
            os._exit(0)
        result.bound = [name for name, old in before.items() if namespace.get(name, old) is not old]
        result.output = clip(self._output.text)
        return result

    def _judge(self, exercise: Any, answer: Any, cases: Any) -> Verdict:
        """Let the grader decide whether to check, and give the notebook the visible verdict."""
        if (os.getpid(), threading.get_ident()) != self._home:
            return judging.judge(exercise, answer, cases)
        guesses = as_plain_data(answer) if exercise.kind == "predict" else None
        too_long = len(json.dumps(guesses)) > _MAX_GUESSES
        self._send(check=exercise.id, guesses=None if too_long else guesses)
        if (reply := self._receive()).get("check"):
            self._check(exercise, answer)
            reply = self._receive()
        return Verdict(reply["status"], reply["message"], reply["message"])

    def _check(self, exercise: Exercise, answer: Any) -> None:
        def run() -> None:
            def report(visible: CheckResult) -> None:
                self._send(visible=asdict(visible))

            process = os.getpid()
            verdict = checks.check(exercise, answer, self._job.setup, report)
            if os.getpid() != process:
                os._exit(0)
            self._send(verdict=asdict(verdict))

        if sys.platform != "linux" or os.environ["DP_LESSONS_GPUS"] == "real":
            run()  # CUDA does not survive a fork
            return self._send(checked=0)
        if (child := os.fork()) == 0:
            try:
                run()
            finally:
                os._exit(0)
        self._send(checked=os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    def _receive(self) -> dict[str, Any]:
        request: dict[str, Any] = json.loads(self._incoming.readline() or "{}")
        self._token = request.pop("token", "")
        return request

    def _send(self, **event: Any) -> None:
        send(self._outgoing, token=self._token, **event)
