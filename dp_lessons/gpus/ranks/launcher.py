"""`launch`: run a function in several processes, as torchrun runs a script."""

import contextlib
import functools
import importlib
import math
import os
import random
import re
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from dp_lessons.gpus.hardware import Hardware, asked_for
from dp_lessons.gpus.machine import machines
from dp_lessons.gpus.ranks.processes import RankProcess, can_fork
from dp_lessons.gpus.ranks.rank import Rank
from dp_lessons.gpus.selection import prepare, wants_real
from dp_lessons.gpus.selftest import exercise_rank
from dp_lessons.gpus.simulator_errors import UnsupportedTorchError, hide_own_frames
from dp_lessons.gpus.torch_versions import IS_UNTESTED

_POLL = 0.005
_STARTUP_LIMIT = 300.0  # for a new interpreter to import torch; not counted against `timeout`
_GRACE = 0.25  # for the other ranks to fail too, so that the same rank is blamed on every run
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Broken pipe|NCCL.*remote process")
_KILLED = (-9, -15)  # exit codes after SIGKILL and SIGTERM

# Each is told when a rank was killed or ran out of time, even if the error is then caught. The
# machine may be the cause of either, so the grader must not take it for a wrong answer.
disturbance_listeners: list[Callable[[str], None]] = []


class RankError(RuntimeError):
    """A rank raised an exception or died. The message holds its traceback."""

    def __init__(self, message: str, rank: int = 0) -> None:
        super().__init__(message)
        self.rank = rank


class RankTimeout(TimeoutError):
    """Some ranks did not finish in time. The message says where each one was."""

    def __init__(self, message: str, ranks: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


class RankDeadlock(RankError, RankTimeout):
    """The ranks' collectives can never be paired. On GPUs, that is a hang."""

    def __init__(self, message: str, rank: int = 0, ranks: Sequence[int] = ()) -> None:
        RuntimeError.__init__(self, message)
        self.rank, self.ranks = rank, tuple(ranks)


class _Echo:
    """Copies what the ranks print to this process's streams, in whole lines."""

    def __init__(self, ranks: list[Rank]) -> None:
        self._done = {(r.file(name), name): 0 for r in ranks for name in ("stdout", "stderr")}
        for path, _ in self._done:
            path.touch()

    def forward(self, final: bool = False) -> None:
        for (path, name), done in self._done.items():
            if path.stat().st_size > done:
                with path.open("rb") as file:
                    file.seek(done)
                    data = file.read()
                if not final:
                    data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
                self._done[path, name] += len(data)
                getattr(sys, name).write(data.decode(errors="replace"))
                getattr(sys, name).flush()


def _failure(process: RankProcess) -> str | None:
    rank, code = process.rank, process.exit_code()
    if code is None or rank.file("result").exists():
        return None
    if rank.file("error").exists():
        return f"failed.\n{rank.file('error').read_text(encoding='utf-8').rstrip()}"
    how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
    return f"{how} before its function returned."


def _blame(processes: list[RankProcess]) -> RankError:
    """The lowest rank with a fault of its own, rather than one that only lost its peer."""
    failures = {p.rank.number: text for p in processes if (text := _failure(p))}
    fault_files = {p.rank.number: p.rank.file("fault") for p in processes}
    faults = {
        number: file.read_text("utf-8") for number, file in fault_files.items() if file.exists()
    }
    stopped = list(faults)
    number = min(failures, key=lambda n: (n in stopped or bool(_LOST_PEER.search(failures[n])), n))
    message = f"Rank {number} of {len(processes)} {failures[number]}"
    if (
        number in stopped and faults[number] != "gpu"
    ):  # two ranks on one GPU is an error, not a hang
        return RankDeadlock(message, number, stopped)
    finished = [p.rank.number for p in processes if p.rank.file("result").exists()]
    if finished and _LOST_PEER.search(failures[number]):
        message += (
            f"\nRank {finished[0]} had already finished. "
            "Every rank must make the same collective calls, in the same order."
        )
    return RankError(message, number)


def _timed_out(running: list[Rank], timeout: float) -> RankTimeout:
    running[0].stack_request.touch()
    deadline = time.monotonic() + 2
    while time.monotonic() < deadline and not all(r.file("stack").exists() for r in running):
        time.sleep(_POLL)
    lines = [f"Not every rank finished within {timeout:g} s."]
    for rank in running:
        path = rank.file("stack")
        stack = path.read_text(encoding="utf-8").rstrip() if path.exists() else "  (no answer)"
        lines.append(f"Rank {rank.number} was here:\n{stack}")
    return RankTimeout("\n".join(lines), [rank.number for rank in running])


def _disturbed(how: str) -> None:
    for listener in disturbance_listeners:
        listener(how)


def _supervise(processes: list[RankProcess], echo: _Echo, timeout: float, grace: float) -> None:
    deadline, started, failed = time.monotonic() + _STARTUP_LIMIT, False, False
    while True:
        running = [p.rank for p in processes if p.exit_code() is None]
        echo.forward()
        for rank in (p.rank for p in processes if p.rank not in running):
            rank.file("ended").touch()
        now = time.monotonic()
        if not failed and any(map(_failure, processes)):
            deadline, failed = now + grace, True
        elif not (started or failed) and all(p.rank.file("started").exists() for p in processes):
            deadline, started = now + timeout, True
        if failed and (now > deadline or not running):
            for process in processes:
                if (code := process.exit_code()) in _KILLED:
                    _disturbed(f"Rank {process.rank.number} was killed by signal {-code}.")
            raise _blame(processes)
        if not running:
            return
        if now > deadline:
            _disturbed(f"Not every rank finished within {timeout:g} s.")
            raise _timed_out(running, timeout)
        time.sleep(_POLL)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def node_hardware(world_size: int, nodes: int) -> Hardware:
    """One GPU for each of a node's ranks, with the limit that this process's GPUs have."""
    if isinstance(nodes, bool) or not isinstance(nodes, int) or nodes < 1:
        raise ValueError(f"nodes must be a positive integer, not {nodes!r}.")
    if isinstance(world_size, int) and world_size % nodes:
        raise ValueError(f"{world_size} ranks cannot be shared equally among {nodes} nodes.")
    each = world_size // nodes if type(world_size) is int else world_size
    return asked_for(each, machines[-1].hardware.memory if machines else None)


def run_ranks(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    size: int,
    hardware: Hardware,
    *,
    nodes: int = 1,
    timeout: float = math.inf,
    is_script: bool = False,
    grace: float = _GRACE,
) -> list[Any]:
    """A script gets new interpreters, as under torchrun. A function gets forks where it can."""
    simulated = None if wants_real(hardware.gpus * nodes, for_ranks=True) else hardware
    if simulated and IS_UNTESTED:
        self_test_ranks()
    return _run(fn, args, size, simulated, timeout, nodes, is_script, grace)


@functools.cache
def self_test_ranks() -> None:
    """Raise `UnsupportedTorchError` unless DDP and FSDP work on two simulated ranks."""
    try:
        _run(exercise_rank, (), 2, asked_for(2), timeout=120)
    except (RankError, RankTimeout) as error:
        last_line = str(error).rpartition("\n")[2]
        raise UnsupportedTorchError.caused_by(type(error)(last_line)) from error


def _run(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    size: int,
    simulated: Hardware | None,
    timeout: float,
    nodes: int = 1,
    is_script: bool = False,
    grace: float = _GRACE,
) -> list[Any]:
    fork = can_fork() and not is_script
    if fork:  # DDP and the optimizers import this, which takes seconds: do it once, not per rank
        importlib.import_module("torch._dynamo")
        prepare()
    seeds = random.Random(torch.initial_seed()).sample(range(2**32), size)
    with contextlib.ExitStack() as cleanup:
        temporary = tempfile.TemporaryDirectory(prefix="dp-lessons-", ignore_cleanup_errors=True)
        folder, port = Path(cleanup.enter_context(temporary)), _free_port()
        parent = os.getpid()
        ranks = [
            Rank(n, size, folder, port, seeds[n], simulated, parent, nodes, is_script)
            for n in range(size)
        ]
        echo = _Echo(ranks)
        cleanup.callback(echo.forward, final=True)
        processes = []
        for rank in ranks:
            processes.append(RankProcess(rank, fn, args, fork))
            cleanup.callback(processes[-1].kill)
        _supervise(processes, echo, timeout, grace)
        return [torch.load(r.file("result"), map_location="cpu", weights_only=False) for r in ranks]


def launch(
    fn: Callable[..., Any], world_size: int, *args: Any, timeout: float = 60.0, nodes: int = 1
) -> list[Any]:
    """Run `fn(*args)` in `world_size` processes, and return what each rank returned.

    Each process has torchrun's environment variables and sees a GPU for each rank of its node,
    real ones if there are enough. `fn` calls `init_process_group` itself, and may be defined in a
    notebook.
    Tensors in the results come back on the CPU. Ranks start with different random seeds, which
    follow from this process's last `torch.manual_seed`.

    Raises `RankError` if a rank fails and `RankTimeout` after `timeout` seconds. Collectives that
    can never be paired raise `RankDeadlock`, which is both, at once. No process is left running.
    """
    if not callable(fn):
        raise TypeError(f"launch needs a function as its first argument, not {fn!r}.")
    hardware = node_hardware(world_size, nodes)
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    try:
        return run_ranks(fn, args, world_size, hardware, nodes=nodes, timeout=timeout)
    except (RankError, RankTimeout) as error:
        hide_own_frames(error)
        raise
