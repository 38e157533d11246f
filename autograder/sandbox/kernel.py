"""The grader's conversation with one worker. What the worker sends is untrusted."""

import contextlib
import json
import secrets
import signal
from collections.abc import Callable
from dataclasses import asdict
from typing import IO, Any, TypeVar

from autograder.sandbox.jobs import MEGABYTE, CellResult, CheckResult, Job, Stopped, send
from autograder.sandbox.watchdog import Watchdog

# Is given an exercise's id and the guesses, if it is a prediction. Returns the visible verdict.
OnCheck = Callable[[str, Any], CheckResult]
_Result = TypeVar("_Result", CellResult, CheckResult)
_VERDICTS = ("passed", "failed", "not_attempted", "tampered", "grader_error")


class Kernel:
    """Each method raises `Stopped` if the worker passes a limit or ends."""

    def __init__(self, job: Job, requests: IO[bytes], events: IO[bytes], watchdog: Watchdog):
        self._requests, self._events, self._watchdog = requests, events, watchdog
        self._seconds = job.limits.seconds
        self._token = ""
        with contextlib.suppress(OSError):  # it has ended, and will have said why
            send(requests, **asdict(job))
        try:
            self._next()
        except Stopped as stop:
            cause = f"Before any student code ran, the worker {stop.reason}"
            raise Stopped("grader_error", cause, final=True) from None

    def run(
        self, source: str, number: int, on_check: OnCheck, go_on: bool = False, share: float = 1
    ) -> CellResult:
        """Run one cell, and interrupt it after `share` of the time limit."""
        self._watchdog.allow(share * self._seconds, interrupt=True)
        self._ask(source=source, number=number, go_on=go_on)
        while "check" in (event := self._next()):
            with self._watchdog.paused():
                visible = on_check(str(event["check"]), event.get("guesses"))
            self._ask(status=visible.status, message=visible.feedback)
        result = _typed(CellResult(), event.get("done"))
        result.interrupted = self._watchdog.interrupted
        return result

    def check(self) -> tuple[CheckResult, CheckResult]:
        """From within `on_check`: the verdict of the visible cases, and of all."""
        self._watchdog.allow(self._seconds)
        self._ask(check=True)
        visible = verdict = None
        while "checked" not in (event := self._next()):
            if "visible" in event:
                visible = _typed(CheckResult(""), event["visible"])
                self._watchdog.allow(self._seconds)
            else:
                verdict = _typed(CheckResult(""), event.get("verdict"))
        if verdict is None:
            raise _crashed(event["checked"])
        return visible or verdict, verdict

    def compare(self, exercise: str, guesses: Any) -> CheckResult:
        """Judge a prediction. The worker should be one that has run no student's code."""
        self._watchdog.allow(self._seconds)
        self._ask(exercise=exercise, guesses=guesses)
        return CheckResult(**self._next()["verdict"])

    def _ask(self, **request: Any) -> None:
        self._token = secrets.token_hex(8)
        with contextlib.suppress(OSError):
            send(self._requests, token=self._token, **request)

    def _next(self) -> dict[str, Any]:
        try:
            event = dict(json.loads(self._events.readline(16 * MEGABYTE)))
        except (ValueError, TypeError, RecursionError, OSError):
            event = {"exit": None}
        if "fault" in event and not self._token:
            raise Stopped("grader_error", f"failed: {event['fault']}")
        if "exit" in event:
            raise self._watchdog.breach or _crashed(event["exit"])
        if event.get("token") != self._token:
            raise _forged()
        return event


def _typed(model: _Result, sent: Any) -> _Result:
    """What was sent, if it has the fields and the types of `model`."""
    try:
        for name, example in asdict(model).items():
            if type(sent[name]) is not type(example):
                raise TypeError(name)
            if isinstance(example, str | list):
                "".join(sent[name]).encode()  # raises unless it is all text
        if sent.get("status", "passed") not in _VERDICTS:
            raise ValueError(sent["status"])
        return type(model)(**sent)
    except (KeyError, TypeError, ValueError) as error:
        raise _forged() from error


def _forged() -> Stopped:
    return Stopped("tampered", "sent the grader a message of its own", final=True)


def _crashed(code: object) -> Stopped:
    if not isinstance(code, int) or -code >= signal.NSIG:
        return Stopped("crashed", "ended without a result")
    if code >= 0:
        return Stopped("crashed", f"ended the Python process (exit status {code})")
    return Stopped("crashed", f"crashed the Python process ({signal.strsignal(-code)})")
