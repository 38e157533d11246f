"""The folder in which one job may write, and how much it holds."""

import contextlib
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from autograder.sandbox.jobs import MAX_SCRATCH, MAX_SCRATCH_FILES, MEGABYTE, LimitPassed

_BLOCK = 512  # the unit of st_blocks


@dataclass(frozen=True)
class Scratch:
    root: Path

    @classmethod
    def inside(cls, root: Path) -> "Scratch":
        scratch = cls(root.resolve())
        scratch.home.mkdir()
        scratch.shared_memory.mkdir()
        return scratch

    @property
    def home(self) -> Path:
        """The student's working folder."""
        return self.root / "home"

    @property
    def shared_memory(self) -> Path:
        """Where the broker keeps the job's /dev/shm. Student code cannot open this path."""
        return self.root / "shm"

    def require_within_limit(self) -> None:
        """For the process that supervises the job. Raises `LimitPassed`."""
        size, count = self._usage()
        if size > MAX_SCRATCH:
            raise LimitPassed(f"passed the limit of {MAX_SCRATCH // MEGABYTE} MB of scratch space")
        if count > MAX_SCRATCH_FILES:
            raise LimitPassed(f"passed the limit of {MAX_SCRATCH_FILES:,} files")

    def _usage(self) -> tuple[int, int]:
        """The number of bytes, and of files."""
        if self.root.is_mount():  # with namespaces, the job has a file system of its own
            system = os.statvfs(self.root)
            used_blocks = system.f_blocks - system.f_bfree
            return used_blocks * system.f_frsize, system.f_files - system.f_ffree
        sizes = {}
        for file in (*self._named_files(), *_deleted_files()):
            sizes[file.st_ino] = file.st_blocks * _BLOCK
        return sum(sizes.values()), len(sizes)

    def _named_files(self) -> Iterator[os.stat_result]:
        folders = [str(self.root)]
        for folder in folders:
            try:
                entries = [(e.path, e.stat(follow_symlinks=False)) for e in os.scandir(folder)]
            except (FileNotFoundError, NotADirectoryError):
                continue  # it is being changed, and the next look will see the result
            except OSError:
                raise LimitPassed("made a folder whose size cannot be measured") from None
            for path, file in entries:
                yield file
                if stat.S_ISDIR(file.st_mode):
                    folders.append(path)


def _deleted_files() -> Iterator[os.stat_result]:
    """A file without a name keeps its space while one of the job's processes has it open."""
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError), os.scandir(f"/proc/{process.pid}/fd") as descriptors:
            for descriptor in descriptors:
                with contextlib.suppress(OSError):
                    file = descriptor.stat()
                    if stat.S_ISREG(file.st_mode) and file.st_nlink == 0:
                        yield file
