"""Watches a job's processes from outside, and kills them when they pass a limit."""

import contextlib
import threading
import time

import psutil

from autograder.sandbox.jobs import MEGABYTE, Limits

_INTERVAL = 0.2
_IDLE_SHARE = 0.03  # of a core: below this, the job is asleep rather than short of a processor
_PATIENCE = 10  # times the limit, by the wall clock, however busy the machine is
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
        self.breach: tuple[str, str] | None = None  # (status, reason)
        self._root, self._limits = root, limits
        self._done = threading.Event()
        self._processor_time: dict[int, float] = {}
        self.restart_clock()

    def restart_clock(self) -> None:
        self._spent, self._since = 0.0, time.monotonic()

    def stop(self) -> None:
        self._done.set()

    def run(self) -> None:
        while not self._done.wait(_INTERVAL):
            try:
                self.breach = self._inspect([self._root, *self._root.children(recursive=True)])
            except psutil.NoSuchProcess:
                return
            if self.breach:
                kill_tree(self._root)
                return

    def _inspect(self, processes: list[psutil.Process]) -> tuple[str, str] | None:
        limits = self._limits
        if len(processes) > limits.processes + _SUPERVISORS:
            return "over_limit", f"started more than {limits.processes} processes"
        if _exceeds(processes, limits.megabytes * MEGABYTE):
            return "over_limit", f"used more than {limits.megabytes} MB of memory"
        busy = sum(self._new_processor_time(process) for process in processes)
        self._spent += _INTERVAL if busy < _IDLE_SHARE * _INTERVAL else busy
        waited = time.monotonic() - self._since
        if self._spent > limits.seconds or waited > _PATIENCE * limits.seconds:
            return "timeout", f"ran for more than {limits.seconds:g} s"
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
