"""Starting the process of a rank, and making sure that it ends."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import warnings
from collections.abc import Callable
from typing import Any

import cloudpickle
import psutil
import torch

from dp_lessons.gpus.ranks import rank as rank_code
from dp_lessons.gpus.ranks.rank import Rank
from dp_lessons.gpus.selection import real_gpu_count
from dp_lessons.process_tree import kill_tree


def can_fork() -> bool:
    """A fork saves each rank the seconds that torch takes to import, but is not always safe."""
    in_group = torch.distributed.is_initialized()
    return sys.platform == "linux" and real_gpu_count() == 0 and not in_group


class RankProcess:
    """A rank's process. On POSIX it leads a process group, which holds whatever it starts."""

    def __init__(self, rank: Rank, fn: Callable[..., Any], args: tuple[Any, ...], fork: bool):
        self.rank = rank
        self._exit_code: int | None = None
        self._popen = None if fork else self._spawn(fn, args)
        self.pid = self._popen.pid if self._popen else self._fork(fn, args)

    def _fork(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> int:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about a kernel's other threads
            pid = os.fork()
        with contextlib.suppress(OSError):
            os.setpgid(pid, 0)  # in both processes, so that neither has to wait for the other
        if pid == 0:
            rank_code.run(self.rank, lambda: (fn, args))
        return pid

    def _spawn(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> "subprocess.Popen[bytes]":
        try:
            job = cloudpickle.dumps((fn, args))
        except (pickle.PicklingError, TypeError) as error:
            raise TypeError(f"launch cannot send this function or its arguments: {error}") from None
        path = self.rank.file("job")
        path.write_bytes(pickle.dumps((self.rank, job)))
        code = f"import sys, {rank_code.__name__} as rank; rank.main(sys.argv[1])"
        with self.rank.file("stderr").open("ab") as stderr:
            return subprocess.Popen(
                [sys.executable, "-c", code, str(path)],
                stdin=subprocess.DEVNULL,
                stderr=stderr,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,
            )

    def exit_code(self, wait: bool = False) -> int | None:
        """None while it runs; a signal's number negated if one killed it."""
        if self._popen:
            return self._popen.wait() if wait else self._popen.poll()
        if self._exit_code is None:
            pid, status = os.waitpid(self.pid, 0 if wait else os.WNOHANG)
            if pid:
                self._exit_code = os.waitstatus_to_exitcode(status)
        return self._exit_code

    def kill(self) -> None:
        if self.exit_code() is None:
            with contextlib.suppress(psutil.Error):
                kill_tree(psutil.Process(self.pid))
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        self.exit_code(wait=True)
