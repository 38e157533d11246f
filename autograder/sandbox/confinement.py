"""Finds out what this machine can enforce, says what it cannot, and enforces the rest.

Student code may do the same things on every machine, so that no mark depends on the machine.
Where a mechanism is missing, those things reach further, and the instructor is told.
"""

import os
import socket
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from autograder.sandbox import paths
from autograder.sandbox.jobs import MAX_SCRATCH, MEGABYTE, Job
from autograder.sandbox.linux import calls, landlock, seccomp

_SHARED_MEMORY = Path("/dev/shm")  # a DataLoader's workers keep locks and batches there
_THREADS_PER_PROCESS = 32  # RLIMIT_NPROC counts threads


@dataclass(frozen=True)
class Confinement:
    """The mechanisms that work here. The default is a machine with none."""

    landlock: int = 0
    seccomp: bool = False
    namespaces: bool = False
    rules: dict[Path, int] = field(default_factory=dict)

    @classmethod
    def probe(cls, private: Sequence[Path], scratch: Path) -> "Confinement":
        """Try each mechanism in a throwaway process."""
        if sys.platform != "linux":
            return cls()
        rules = dict.fromkeys(paths.libraries(), landlock.LIST)
        rules |= dict.fromkeys(paths.readable(private), landlock.READ)
        rules[Path(os.devnull)] = landlock.EVERYTHING
        if os.environ.get("DP_LESSONS_GPUS") == "real":
            rules |= dict.fromkeys(Path("/dev").glob("nvidia*"), landlock.EVERYTHING)
            rules[Path("/sys")] = landlock.READ
        return cls(
            landlock=landlock.version(),
            seccomp=_works(_try_seccomp),
            namespaces=_works(lambda: _try_namespaces(scratch)),
            rules=rules,
        )

    def gaps(self) -> list[str]:
        """What student code can do here that it could not do when fully confined."""
        gaps = []
        if not self.landlock:
            gaps.append("read and change your files, the gradebook included (no Landlock)")
        elif not self.seccomp:
            harm = "empty" if self.landlock < landlock.GUARDS_TRUNCATION else "change the mode of"
            gaps.append(f"{harm} your files (no seccomp)")
        if not self.namespaces:
            where = " in the DDP lessons" if self.seccomp else ""
            gaps.append(f"reach the network{where} (no user namespaces)")
            gaps.append(f"change files in {_SHARED_MEMORY} (no user namespaces)")
            if self.landlock < landlock.SCOPES_SIGNALS:
                gaps.append("signal your other processes (no user namespaces)")
        if self.landlock < landlock.SCOPES_SOCKET_FILES:
            gaps.append("connect to this machine's Unix sockets (Landlock is too old)")
        return gaps

    def apply(self, job: Job, scratch: Path) -> None:
        """Confine this process for good."""
        if sys.platform == "linux":
            self._cap_resources(job)
            calls.drop_privileges()
        if self.landlock:
            writable = {_SHARED_MEMORY: landlock.OWN_FILES, scratch: landlock.EVERYTHING}
            landlock.restrict(self.rules | writable)
        else:
            _guard_answers()
        if self.seccomp:
            internet = [socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK] * job.distributed
            seccomp.restrict([socket.AF_UNIX, *internet])

    def _cap_resources(self, job: Job) -> None:
        import resource

        caps = {
            resource.RLIMIT_DATA: psutil.Process().memory_info().data
            + job.limits.megabytes * MEGABYTE,
            resource.RLIMIT_FSIZE: MAX_SCRATCH,
            resource.RLIMIT_CORE: 0,
        }
        if self.namespaces:  # elsewhere the count would include the instructor's own processes
            caps[resource.RLIMIT_NPROC] = job.limits.processes * _THREADS_PER_PROCESS
        for kind, cap in caps.items():
            hard = resource.getrlimit(kind)[1]
            value = cap if hard == resource.RLIM_INFINITY else min(cap, hard)
            resource.setrlimit(kind, (value, value))


def _works(action: Callable[[], None]) -> bool:
    if (child := os.fork()) == 0:
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def _try_seccomp() -> None:
    calls.drop_privileges()
    seccomp.restrict([])


def _try_namespaces(scratch: Path) -> None:
    from autograder.sandbox.linux import namespaces

    namespaces.enter(scratch)
    os.listdir(paths.PACKAGE)  # root in a namespace cannot enter another user's home
    if not _works(namespaces.mount_proc):
        raise OSError("mounting is not allowed")


def _guard_answers() -> None:
    """Without Landlock, at least keep Python itself from opening the answers."""
    folders = tuple(f"{path}{os.sep}" for path in paths.secrets())

    def refuse(event: str, args: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(args[0], int):
            return
        if (os.path.realpath(os.fsdecode(args[0])) + os.sep).startswith(folders):
            raise PermissionError("the course's answers cannot be read while grading")

    sys.addaudithook(refuse)
