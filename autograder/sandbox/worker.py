"""A confined process that runs the cells it is sent, and forks for each check.

kernel.py is the other end, and describes the messages.
"""

import base64
import contextlib
import json
import os
import random
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import numpy
import torch

from autograder.sandbox import checks, paths
from autograder.sandbox.integrity import Integrity
from autograder.sandbox.jobs import CellResult, Job, Sighting, clip, send
from autograder.sandbox.lookout import Lookout
from autograder.sandbox.scratch import Scratch
from autograder.sandbox.shell import CappedOutput, Shell
from dp_lessons.exercises import Verdict, definition, judging
from dp_lessons.exercises.predictions import as_plain_data
from dp_lessons.exercises.running import run_cells
from dp_lessons.exercises.verdict import Status
from dp_lessons.gpus.ranks import launcher

_MAX_GUESSES = 100_000  # characters of JSON
_VISIBLE = {status.value: status for status in Status}  # the grader has more statuses
_UNBOUND = object()


def work(
    job: Job,
    incoming: IO[bytes],
    outgoing: IO[bytes],
    scratch: Scratch,
    confine: Callable[[], None],
) -> None:
    """Set the job up, and then answer each request."""
    try:
        output = _move_into(scratch.home, job.files)
        confine()
        worker = _Worker(job, incoming, outgoing, output, scratch)
    except Exception:
        send(outgoing, fault=clip(traceback.format_exc(limit=-8)))
        return
    worker.serve()


def _move_into(home: Path, files: dict[str, str]) -> CappedOutput:
    os.chdir(home)
    for name in ("HOME", "USERPROFILE", "TMPDIR", "TEMP", "TMP"):
        os.environ[name] = str(home)
    tempfile.tempdir = None
    sys.dont_write_bytecode = True  # so that any compiled module here is the student's own doing
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    if sys.platform == "linux":
        # A new interpreter cannot list the checkout, so it finds the package through a link.
        (home / ".lib").mkdir()
        (home / ".lib" / paths.PACKAGE.name).symlink_to(paths.PACKAGE)
        os.environ["PYTHONPATH"] = os.pathsep.join([*sys.path, str(home / ".lib")])
        sys.path.append(str(home / ".lib"))
    # As in a kernel, the working folder comes after the standard library and before packages.
    packages = (at for at, entry in enumerate(sys.path) if entry.endswith("-packages"))
    sys.path.insert(next(packages, 0), "")
    for name, text in files.items():
        with contextlib.suppress(OSError):  # an archive may hold names that a disk cannot
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_bytes(base64.b64decode(text))

    null = open(os.devnull, "wb")  # noqa: SIM115 (it lasts as long as the process)
    for descriptor in (1, 2):
        os.dup2(null.fileno(), descriptor)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.stdout = sys.stderr = output = CappedOutput(null)
    return output


class _Worker:
    def __init__(
        self,
        job: Job,
        incoming: IO[bytes],
        outgoing: IO[bytes],
        output: CappedOutput,
        scratch: Scratch,
    ) -> None:
        self._job, self._incoming, self._outgoing, self._output = job, incoming, outgoing, output
        self._main_thread = os.getpid(), threading.get_ident()
        self._token = ""
        self._shell = Shell.start()
        random.seed(0)
        numpy.random.seed(0)
        torch.manual_seed(0)
        for source in job.setup:
            if error := self._shell.run(source, 0).error:
                raise RuntimeError(f"the lesson's set-up raised {error}")
        definition.check_hook.judge = self._judge
        launcher.disturbance_listeners.append(lambda text: self._send(disturbance=text))
        self._integrity = Integrity()
        self._lookout = Lookout(scratch, outgoing.fileno(), self._report)
        self._lookout.install()

    def serve(self) -> None:
        self._send(ready=True)
        while request := self._receive():
            if "guesses" in request:
                exercise = checks.find_exercise(request["exercise"])
                verdict = checks.check(exercise, request["guesses"], report=lambda visible: None)
                self._send(verdict=asdict(verdict))
            else:
                self._send(done=asdict(self._run(**request)))

    def _run(self, source: str, number: int, skip_errors: bool) -> CellResult:
        namespace, self._output.text = self._shell.user_ns, ""
        before = {name: namespace.get(name, _UNBOUND) for name in self._job.answers}
        result = self._shell.run(source, number, skip_errors)
        if os.getpid() != self._main_thread[0]:  # a stray fork of the student's
            os._exit(0)
        result.bound = [name for name, old in before.items() if namespace.get(name, old) is not old]
        result.output = clip(self._output.text)
        return result

    def _judge(self, exercise: Any, answer: Any, cases: Any) -> Verdict:
        """Let the grader decide whether to check, and give the notebook the visible verdict."""
        if (os.getpid(), threading.get_ident()) != self._main_thread:
            return judging.judge(exercise, answer, cases)
        self._report_replaced_parts()
        guesses = as_plain_data(answer) if exercise.kind == "predict" else None
        too_long = len(json.dumps(guesses)) > _MAX_GUESSES
        self._send(check=exercise.id, guesses=None if too_long else guesses)
        reply = self._receive()
        if "exercise" in reply:
            self._in_a_fork(lambda: self._serve_checks(reply, answer))
            reply = self._receive()
        return Verdict(
            _VISIBLE.get(reply["status"], Status.FAILED), reply["message"], reply["message"]
        )

    def _in_a_fork(self, function: Callable[[], None]) -> None:
        """A check must leave no trace in the notebook's state."""
        if sys.platform != "linux" or os.environ["DP_LESSONS_GPUS"] == "real":
            function()  # CUDA does not survive a fork
            self._send(check_ended=0)
        elif (child := os.fork()) == 0:
            try:
                function()
            finally:
                os._exit(0)
        else:
            self._send(check_ended=os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    def _serve_checks(self, request: dict[str, Any], notebooks_answer: Any) -> None:
        """The controls arrive as the answer's own check does, and take the same path."""
        process = os.getpid()
        self._lookout.is_checking = True
        while "exercise" in request:
            exercise = checks.find_exercise(request["exercise"])
            # With no cells, this is the student's answer. A control's cells overwrite it.
            namespace = run_cells(request["cells"], {exercise.answer: notebooks_answer})
            verdict = checks.check(
                exercise,
                namespace[exercise.answer],
                lambda visible: self._send(visible=asdict(visible)),
            )
            if os.getpid() != process:  # a stray fork of the student's
                os._exit(0)
            self._report_replaced_parts()
            self._send(verdict=asdict(verdict))
            request = self._receive()
        self._lookout.is_checking = False

    def _report_replaced_parts(self) -> None:
        if replaced := self._integrity.replaced():
            self._report(Sighting("the notebook", "", f"has replaced {clip(replaced[0], 200)}"))

    def _report(self, sighting: Sighting) -> None:
        self._send(sighting=asdict(sighting))

    def _receive(self) -> dict[str, Any]:
        request: dict[str, Any] = json.loads(self._incoming.readline() or "{}")
        self._token = request.pop("token", "")
        return request

    def _send(self, **event: Any) -> None:
        data = json.dumps({"token": self._token, **event}).encode() + b"\n"
        with _turn_to_write(self._outgoing.fileno()):
            while data:
                data = data[os.write(self._outgoing.fileno(), data) :]


@contextlib.contextmanager
def _turn_to_write(channel: int) -> Iterator[None]:
    """Forked ranks share the channel, and their long messages must not be mixed."""
    if sys.platform != "linux":
        yield
        return
    os.lockf(channel, os.F_LOCK, 0)
    try:
        yield
    finally:
        os.lockf(channel, os.F_ULOCK, 0)
