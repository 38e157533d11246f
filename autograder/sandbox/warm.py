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
from functools import partial
from importlib import import_module
from pathlib import Path

from autograder.catalogue import describe_course
from autograder.sandbox.confinement import Confinement
from autograder.sandbox.jobs import Job, send
from autograder.sandbox.scratch import Scratch
from autograder.sandbox.shell import Shell
from autograder.sandbox.worker import work
from dp_lessons import layout
from dp_lessons.gpus import simulated_gpus

# What nearly every worker would otherwise import for itself.
_PRELOADED = ("torch._dynamo", "torch.distributed", "dp_lessons.diagnosis")


def main() -> None:
    settings = json.loads(sys.argv[1])
    scratch_root = Path(settings["scratch"])
    if secret := [name for name in sys.modules if not layout.is_allowed(name)]:
        raise RuntimeError(f"the checks import {secret[0]}, which student code could then use")
    if "socket" in settings:
        _serve(socket.socket(fileno=settings["socket"]), scratch_root, settings["private"])
    else:
        _work_once(scratch_root)
    os._exit(0)  # torch takes a second to shut down in good order


def _work_once(scratch_root: Path) -> None:
    confinement = Confinement()
    with os.fdopen(os.dup(0), "rb") as incoming, os.fdopen(os.dup(1), "wb") as channel:
        send(channel, course=describe_course(), gaps=confinement.gaps())
        if incoming.peek():
            job = Job.receive(incoming)
            scratch = Scratch.inside(Path(tempfile.mkdtemp(dir=scratch_root)))
            work(job, incoming, channel, scratch, lambda: confinement.apply(job, scratch, None))


def _serve(control: socket.socket, scratch_root: Path, private: list[str]) -> None:
    from autograder.sandbox import supervisor  # it needs Linux

    confinement = Confinement.probe([Path(name) for name in private], scratch_root)
    for name in _PRELOADED:
        import_module(name)
    if os.environ["DP_LESSONS_GPUS"] == "simulated":
        with simulated_gpus(2):  # its self-test is then done for every fork
            pass
    Shell.start()
    course = describe_course()
    gc.freeze()  # or each fork's first collection would copy every page
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    def start_job(descriptor: int) -> None:
        control.close()
        os.set_inheritable(descriptor, False)
        supervisor.run_job(channel, confinement, scratch_root)

    with contextlib.suppress(ConnectionError):
        with control.makefile("wb") as greeting:
            send(greeting, course=course, gaps=confinement.gaps())
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            with os.fdopen(descriptors[0], "wb") as channel:
                supervisor.fork_to(partial(start_job, descriptors[0]), channel)
    shutil.rmtree(scratch_root, ignore_errors=True)  # the grader may have been killed
