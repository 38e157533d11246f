"""The grader's conversation with one worker. What the worker sends is untrusted.

Each message is one line of JSON. A cell that calls `ex.check` goes like this:

    grader: source              worker: check (the cell has called ex.check, and waits)
    grader: exercise, cells     a fork: visible, verdict (for the answer, then for each control)
    grader: nothing more        worker: check_ended
    grader: status, message     worker: done (the cell has shown the verdict, and ended)

A prediction needs no fork. The grader sends its guesses to another worker, which replies with the
verdict. A sighting or a disturbance may come at any time.
"""

import contextlib
import json
import secrets
import signal
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import IO, Any, TypeVar

from pydantic import TypeAdapter

from autograder.sandbox.jobs import (
    MEGABYTE,
    CellResult,
    CheckResult,
    Control,
    Job,
    Sighting,
    Stopped,
    clip,
    send,
)
from autograder.sandbox.watchdog import Watchdog
from autograder.status import MarkStatus

# Is given an exercise's id and the guesses, if it is a prediction. Returns the visible verdict.
OnCheck = Callable[[str, Any], CheckResult]
_Record = TypeVar("_Record", CellResult, CheckResult, Sighting)
_VALIDATORS: dict[type, TypeAdapter[Any]] = {
    kind: TypeAdapter(kind) for kind in (CellResult, CheckResult, Sighting)
}
_VERDICTS = (
    MarkStatus.PASSED,
    MarkStatus.FAILED,
    MarkStatus.NOT_ATTEMPTED,
    MarkStatus.GRADER_ERROR,
)
# Faulty code ends with other signals. These two come from the system or from a person.
_SIGNALS_FROM_OUTSIDE = (9, 15)


class Kernel:
    """Each method raises `Stopped` if the worker passes a limit or ends."""

    def __init__(self, job: Job, requests: IO[bytes], events: IO[bytes], watchdog: Watchdog):
        self.on_sighting: Callable[[Sighting], None] = lambda sighting: None
        self._requests, self._events, self._watchdog = requests, events, watchdog
        self._seconds = job.limits.seconds
        self._token = ""
        self._disturbance = ""
        with contextlib.suppress(OSError):  # it has ended, and will have said why
            send(requests, **asdict(job))
        try:
            self._next()
        except Stopped as stop:
            if stop.from_outside:
                raise
            cause = f"Before any student code ran, the worker {stop.reason}"
            raise Stopped(MarkStatus.GRADER_ERROR, cause, final=True) from None

    def run(
        self,
        source: str,
        number: int,
        on_check: OnCheck,
        skip_errors: bool = False,
        share: float = 1,
    ) -> CellResult:
        """Run one cell, and interrupt it after `share` of the time limit."""
        self._watchdog.allow(share * self._seconds, interrupt=True)
        self._ask(source=source, number=number, skip_errors=skip_errors)
        disturbance = ""
        while "check" in (event := self._next()):
            disturbance = self._take_disturbance() or disturbance
            with self._watchdog.paused():
                visible = on_check(str(event["check"]), event.get("guesses"))
            self._ask(status=visible.status, message=visible.feedback)
        result = _typed(CellResult, event.get("done"))
        result.interrupted = self._watchdog.interrupted
        result.disturbance = self._take_disturbance() or disturbance
        if result.interrupted and self._watchdog.is_starved:
            result.disturbance = "The machine was too busy to run it."
        return result

    def check(self, exercise: str, controls: Sequence[Control]) -> tuple[CheckResult, CheckResult]:
        """From within `on_check`: the verdict of the visible cases, and of all.

        A verdict that earns points stands only if the same process then rejects each control.
        """
        visible, verdict = self._judge(exercise, [])
        if verdict.status == MarkStatus.PASSED or verdict.share:
            for control in controls:
                if self._is_accepted(control):
                    how = f"altered the checks, so that they accept {control.name}"
                    verdict = CheckResult(MarkStatus.TAMPERED, how)
                    break
        self._ask()  # an empty request ends the fork
        if "check_ended" not in self._next():
            raise _forged()
        return visible, verdict

    def compare(self, exercise: str, guesses: Any) -> CheckResult:
        """Judge a prediction. The worker should be one that has run no student's code."""
        self._watchdog.allow(self._seconds)
        self._ask(exercise=exercise, guesses=guesses)
        verdict = _typed(CheckResult, self._next().get("verdict"))
        verdict.disturbance = self._take_disturbance()
        return verdict

    def _is_accepted(self, control: Control) -> bool:
        _, verdict = self._judge(control.exercise, control.cells)
        return verdict.status == MarkStatus.PASSED or verdict.share > control.share

    def _judge(self, exercise: str, cells: list[str]) -> tuple[CheckResult, CheckResult]:
        """With no `cells`, the answer is the one that the notebook gave to `ex.check`."""
        self._watchdog.allow(self._seconds)
        self._ask(exercise=exercise, cells=cells)
        visible = None
        while "visible" in (event := self._next()):
            visible = _typed(CheckResult, event["visible"])
            self._watchdog.allow(self._seconds)
        if "check_ended" in event:
            raise _crashed(event["check_ended"])
        verdict = _typed(CheckResult, event.get("verdict"))
        verdict.disturbance = self._take_disturbance()
        return visible or verdict, verdict

    def _take_disturbance(self) -> str:
        disturbance, self._disturbance = self._disturbance, ""
        return disturbance

    def _ask(self, **request: Any) -> None:
        self._token = secrets.token_hex(8)
        with contextlib.suppress(OSError):
            send(self._requests, token=self._token, **request)

    def _next(self) -> dict[str, Any]:
        """The worker's next reply. What any of its processes reports on the way is noted."""
        while True:
            event = self._read()
            if "sighting" in event:
                self.on_sighting(_typed(Sighting, event["sighting"]))
            elif "disturbance" in event:
                self._disturbance = clip(str(event["disturbance"]), 200)
            else:
                break
        if "fault" in event and not self._token:
            raise Stopped(MarkStatus.GRADER_ERROR, f"failed: {event['fault']}")
        if "limit" in event:
            raise Stopped(MarkStatus.OVER_LIMIT, clip(str(event["limit"]), 200))
        if "exit" in event:
            raise self._watchdog.breach or _crashed(event["exit"])
        # The parent of a check's fork has not seen the requests that the fork has read.
        if event.get("token") != self._token and "check_ended" not in event:
            raise _forged()
        return event

    def _read(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._events.readline(16 * MEGABYTE)))
        except (ValueError, TypeError, RecursionError, OSError):
            return {"exit": None}


def _typed(kind: type[_Record], sent: Any) -> _Record:
    """What was sent, if it has the fields and the types of this kind of record."""
    try:
        record: _Record = _VALIDATORS[kind].validate_json(json.dumps(sent), strict=True)
    except ValueError as error:
        raise _forged() from error
    if isinstance(record, CheckResult) and not (
        record.status in _VERDICTS and 0 <= record.share <= 1
    ):
        raise _forged()
    return record


def _forged() -> Stopped:
    return Stopped(MarkStatus.TAMPERED, "sent the grader a message of its own", final=True)


def _crashed(code: object) -> Stopped:
    if not isinstance(code, int) or -code >= signal.NSIG:
        # Student code cannot signal the supervisor, which would otherwise have said more.
        return Stopped(MarkStatus.CRASHED, "ended without a result", from_outside=True)
    if code >= 0:
        return Stopped(MarkStatus.CRASHED, f"ended the Python process (exit status {code})")
    if -code in _SIGNALS_FROM_OUTSIDE:
        return Stopped(MarkStatus.CRASHED, f"was killed by signal {-code}", from_outside=True)
    return Stopped(MarkStatus.CRASHED, f"crashed the Python process ({signal.strsignal(-code)})")
