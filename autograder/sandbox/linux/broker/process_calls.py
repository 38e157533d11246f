"""Brokered calls on processes: how many a job may start, and which it may signal."""

import contextlib
import errno
import os

import psutil

from autograder.sandbox.jobs import LimitPassed, Limits
from autograder.sandbox.linux.broker.request import Request, failure

_CLONE_THREAD = 0x10000


class ProcessCalls:
    """The job's processes are the broker's descendants, since it adopts every orphan."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        # Counting is slow, so these only go up until one of them reaches its limit.
        self._processes_at_most = self._threads_at_most = 1

    def start(self, request: Request) -> None:
        """The kernel's own limit would not bind root, and would count the instructor's programs."""
        self._threads_at_most += 1
        if not _starts_a_thread(request):
            self._processes_at_most += 1
        if self._limit_passed():
            self._count()
        if reason := self._limit_passed():
            raise LimitPassed(reason)

    def act_on(self, request: Request) -> None:
        """For a signal or a setting. The target is in a register, so it cannot be changed now."""
        target = request.integer(0)
        if target == 0:  # the caller, or its group, which holds no process of ours
            return
        if target > 0 and _is_descendant(target):
            return
        if target < -1 and -target in _groups():
            return
        raise failure(errno.ESRCH)

    def _limit_passed(self) -> str:
        if self._processes_at_most > self._limits.processes:
            return f"passed the limit of {self._limits.processes} processes"
        if self._threads_at_most > self._limits.threads:
            return f"passed the limit of {self._limits.threads} threads"
        return ""

    def _count(self) -> None:
        """What there would be after the call that is waiting."""
        self._processes_at_most = self._threads_at_most = 1
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                self._threads_at_most += process.num_threads()
                self._processes_at_most += 1


def _starts_a_thread(request: Request) -> bool:
    if request.name == "clone":
        return bool(request.arguments[0] & _CLONE_THREAD)
    if request.name == "clone3":
        return bool(int.from_bytes(request.memory(0, 8), "little") & _CLONE_THREAD)
    return False


def _is_descendant(process: int) -> bool:
    with contextlib.suppress(psutil.Error):
        while process > 1:
            process = psutil.Process(process).ppid()
            if process == os.getpid():
                return True
    return False


def _groups() -> set[int]:
    groups = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(ProcessLookupError):
            groups.add(os.getpgid(process.pid))
    return groups
