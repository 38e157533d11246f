"""Watches a worker's processes from outside, and stops them when they pass a limit."""

import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator

import psutil

from autograder.sandbox.jobs import MEGABYTE, Limits, Stopped
from dp_lessons.time_limits import CELLS_PER_NOTEBOOK

_INTERVAL = 0.2
_IDLE_SHARE = 0.03  # of a core: below this, the job is asleep rather than short of a processor
_PATIENCE = 10  # times the limit, by the wall clock, however busy the machine is
_GRACE = 3.0  # seconds that an interrupted cell has to end
_SUPERVISORS = 2  # processes of ours above the worker


def kill_descendants(root: psutil.Process) -> None:
    """Kill everything below `root`, also what forks in the meantime."""
    with contextlib.suppress(psutil.NoSuchProcess):
        # A scan misses the children of a process that ends during it. The next finds them adopted.
        while living := _living_below(root) or _living_below(root):
            for child in living:
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            time.sleep(0.005)


def kill_tree(root: psutil.Process) -> None:
    kill_descendants(root)
    with contextlib.suppress(psutil.NoSuchProcess):
        root.kill()


def _living_below(root: psutil.Process) -> list[psutil.Process]:
    return [child for child in root.children(recursive=True) if _alive(child)]


def _alive(process: psutil.Process) -> bool:
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


class Watchdog(threading.Thread):
    """Time spent computing or asleep counts, and time spent waiting for a busy core does not,
    so the load on the machine does not change a mark."""

    def __init__(self, root: psutil.Process, limits: Limits) -> None:
        super().__init__(daemon=True)
        self.breach: Stopped | None = None
        self.interrupted = False
        self._root, self._limits = root, limits
        self._done = threading.Event()
        self._lock = threading.Lock()
        self._processor_time: dict[int, float] = {}
        self._spent = self._waited = 0.0  # by the count above, and by the wall clock
        self._since = 0.0, 0.0
        self._allowed, self._interrupt = max(limits.seconds, 60), False  # for the set-up

    def allow(self, seconds: float, interrupt: bool = False) -> None:
        """Start the clock again. When it runs out, interrupt first or else kill at once."""
        with self._lock:
            self._since = self._spent, self._waited
            self._allowed, self._interrupt, self.interrupted = seconds, interrupt, False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Time in this block is not the cell's, which gets its allowance anew afterwards."""
        allowed = self._allowed
        self.allow(math.inf)
        yield
        self.allow(allowed, interrupt=True)

    def stop(self) -> None:
        self._done.set()

    def run(self) -> None:
        while not self._done.wait(_INTERVAL):
            try:
                processes = [self._root, *self._root.children(recursive=True)]
            except psutil.NoSuchProcess:
                return
            self.breach = self._over_limit(processes) or self._out_of_time(processes)
            if self.breach:
                kill_tree(self._root)
                return

    def _over_limit(self, processes: list[psutil.Process]) -> Stopped | None:
        limits = self._limits
        if len(processes) > limits.processes + _SUPERVISORS:
            return Stopped("over_limit", f"started more than {limits.processes} processes")
        if _exceeds(processes, limits.megabytes * MEGABYTE):
            return Stopped("over_limit", f"used more than {limits.megabytes} MB of memory")
        return None

    def _out_of_time(self, processes: list[psutil.Process]) -> Stopped | None:
        busy = sum(self._new_processor_time(process) for process in processes)
        with self._lock:
            self._spent += _INTERVAL if busy < _IDLE_SHARE * _INTERVAL else busy
            self._waited += _INTERVAL
            whole = CELLS_PER_NOTEBOOK * self._limits.seconds
            if max(self._spent, self._waited / _PATIENCE) > whole:
                return Stopped("timeout", f"took the notebook past {whole:g} s in all", final=True)
            spent, waited = self._spent - self._since[0], self._waited - self._since[1]
            if max(spent, waited / _PATIENCE) <= self._allowed + _GRACE * self.interrupted:
                return None
            if self.interrupted or not self._interrupt or sys.platform == "win32":
                return Stopped("timeout", f"ran for more than {self._limits.seconds:g} s")
            self.interrupted = True
            with contextlib.suppress(OSError):
                os.killpg(self._root.pid, signal.SIGINT)  # the whole group, as Jupyter does
            return None

    def _new_processor_time(self, process: psutil.Process) -> float:
        try:
            total = float(sum(process.cpu_times()[:2]))
        except psutil.Error:
            return 0.0
        before = self._processor_time.get(process.pid, 0.0)
        self._processor_time[process.pid] = total
        return max(0.0, total - before)


def _exceeds(processes: list[psutil.Process], limit: int) -> bool:
    """Resident size is quick to read but counts torch once in each fork, so it only screens."""
    resident = unshared = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            resident += process.memory_info().rss
    if resident <= limit:
        return False
    for process in processes:
        with contextlib.suppress(psutil.Error):
            try:
                unshared += process.memory_full_info().uss
            except psutil.AccessDenied:  # as on macOS, where nothing is forked
                unshared += process.memory_info().rss
    return unshared > limit
