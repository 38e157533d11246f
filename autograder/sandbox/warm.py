"""The warm process: imports torch once, then forks a confined worker for each run of a notebook.

It never reads a notebook and never loads an answer, so a fork's memory holds neither. It must
stay single-threaded and leave CUDA alone, or its forks would hang.

Where forking is not safe (macOS, Windows), it is the one worker itself.
"""

import contextlib
import gc
import json
import os
import shutil
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import psutil

from autograder.catalogue import describe_course
from autograder.sandbox.confinement import Confinement
from autograder.sandbox.jobs import send
from autograder.sandbox.linux import calls
from autograder.sandbox.shell import Shell
from autograder.sandbox.watchdog import kill_descendants
from autograder.sandbox.worker import work
from dp_lessons import layout
from dp_lessons.gpus import simulated_gpus

# What nearly every worker would otherwise import for itself.
_PRELOADED = ("torch._dynamo", "torch.distributed", "dp_lessons.diagnosis")


def main() -> None:
    settings = json.loads(sys.argv[1])
    scratch = Path(settings["scratch"])
    if secret := [name for name in sys.modules if not layout.is_allowed(name)]:
        raise RuntimeError(f"the checks import {secret[0]}, which student code could then use")
    if "socket" in settings:
        _serve(socket.socket(fileno=settings["socket"]), scratch, settings["private"])
    else:
        _work_once(scratch)
    os._exit(0)  # torch takes a second to shut down in good order


def _work_once(scratch: Path) -> None:
    with os.fdopen(os.dup(0), "rb") as incoming, os.fdopen(os.dup(1), "wb") as channel:
        send(channel, course=describe_course(), gaps=Confinement().gaps())
        if incoming.peek():
            work(incoming, channel, Confinement(), Path(tempfile.mkdtemp(dir=scratch)))


def _serve(control: socket.socket, scratch: Path, private: list[str]) -> None:
    confinement = Confinement.probe([Path(name) for name in private], scratch)
    for name in _PRELOADED:
        import_module(name)
    if os.environ["DP_LESSONS_GPUS"] == "simulated":
        with simulated_gpus(2):  # its self-test is then done for every fork
            pass
    Shell.start()
    gc.freeze()  # or each fork's first collection would copy every page
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with contextlib.suppress(ConnectionError):
        with control.makefile("wb") as greeting:
            send(greeting, course=describe_course(), gaps=confinement.gaps())
        while True:
            request, descriptors, _, _ = socket.recv_fds(control, 1, 1)
            if not request:
                break
            if os.fork() == 0:
                control.close()
                _exit_after(_start, os.fdopen(descriptors[0], "wb"), confinement, scratch)
            os.close(descriptors[0])
    shutil.rmtree(scratch, ignore_errors=True)  # the grader may have been killed


def _exit_after(function: Callable[..., None], channel: BinaryIO, *args: Any) -> NoReturn:
    """A fork must never return into its parent's loop."""
    try:
        function(channel, *args)
    except Exception:
        send(channel, fault=traceback.format_exc())
    finally:
        os._exit(0)


def _start(channel: BinaryIO, confinement: Confinement, root: Path) -> None:
    from autograder.sandbox.linux import namespaces

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # an interrupt is for the running cell alone
    os.setsid()
    calls.prctl(calls.PR_SET_PDEATHSIG, signal.SIGTERM)
    send(channel, pid=os.getpid())
    if not confinement.namespaces:
        with tempfile.TemporaryDirectory(dir=root, ignore_cleanup_errors=True) as scratch:
            _supervise(channel, confinement, Path(scratch))
        return
    namespaces.enter(root)
    if os.fork() == 0:
        calls.prctl(calls.PR_SET_PDEATHSIG, signal.SIGKILL)
        namespaces.mount_proc()
        _supervise(channel, confinement, root)
    else:
        os.wait()


def _supervise(channel: BinaryIO, confinement: Confinement, scratch: Path) -> None:
    """Run the worker, say how it ended, and leave no process of its behind."""
    calls.prctl(calls.PR_SET_CHILD_SUBREAPER, 1)
    if (worker := os.fork()) == 0:
        _exit_after(_read_and_work, channel, confinement, scratch)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        send(channel, exit=os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]))
    finally:
        if not confinement.namespaces:  # there, the end of process 1 is the end of all
            kill_descendants(psutil.Process())


def _read_and_work(channel: BinaryIO, confinement: Confinement, scratch: Path) -> None:
    with open(channel.fileno(), "rb", closefd=False) as incoming:
        work(incoming, channel, confinement, scratch)
