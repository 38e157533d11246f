"""Folders and archives as one kind of thing. Nothing is ever unpacked onto the disk."""

import contextlib
import io
import os
import re
import tarfile
import time
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

MEGABYTE = 2**20
MAX_FILE = 64 * MEGABYTE


@dataclass(frozen=True)
class ArchiveLimits:
    size: int  # unpacked
    entries: int


CLASS_ARCHIVE = ArchiveLimits(8192 * MEGABYTE, 100_000)
STUDENT_ARCHIVE = ArchiveLimits(256 * MEGABYTE, 5_000)

# Skipping part of a tar file still takes time, so even what is skipped must end somewhere.
_MAX_SKIPPED, _HEADER = 32_768 * MEGABYTE, 32_768
_MAX_PADDING = 256 * MEGABYTE
_ARCHIVE_ENDINGS = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_CLUTTER = {"__MACOSX", "__pycache__", "site-packages", "node_modules", "venv"}
_CLUTTER |= {"Thumbs.db", "desktop.ini"}


class Unreadable(Exception):
    """A file cannot be used. The text says why, and reads on from the file's name."""


@dataclass(frozen=True)
class File:
    """A file, or an empty folder if `open` is None."""

    path: PurePosixPath
    size: int = 0
    modified: float = 0.0
    open: Callable[[], IO[bytes]] | None = None
    prefix: str = ""  # the start of the path, if an LMS put it there
    upload: int = 0  # Canvas numbers uploads as they arrive

    @property
    def is_archive(self) -> bool:
        return self.open is not None and self.path.name.lower().endswith(_ARCHIVE_ENDINGS)

    def at(self, *parts: str) -> "File":
        return replace(self, path=PurePosixPath(*parts))

    def head(self, length: int) -> bytes:
        assert self.open is not None
        try:
            with self.open() as stream:
                return stream.read(length)
        except RuntimeError as error:  # zipfile's word for encrypted, or oddly compressed
            raise Unreadable("is protected by a password or packed in an unknown way") from error
        except Unreadable:
            raise
        except Exception as error:  # each compression library has errors of its own
            cause = getattr(error, "strerror", None) or error
            raise Unreadable(f"could not be read ({cause})") from error

    def read(self) -> bytes:
        if self.size > MAX_FILE:
            raise Unreadable(f"is {_size(self.size)}, over the limit of {_size(MAX_FILE)} a file")
        return self.head(self.size)


def _size(count: int) -> str:
    return f"{-(-count // MEGABYTE):,} MB"


def is_clutter(name: str) -> bool:
    """Checkpoints, environments and what operating systems leave behind."""
    return name.startswith(".") or name in _CLUTTER


def on_disk(path: Path, name: str) -> File:
    details = path.stat()
    return File(PurePosixPath(name), details.st_size, details.st_mtime, lambda: path.open("rb"))


def in_folder(root: Path, skip: Path | None = None) -> Iterator[File]:
    """Every file and empty folder below `root`. A link may not leave its top-level folder."""
    for entry in sorted(root.iterdir()):
        if not is_clutter(entry.name) and entry.resolve() != skip:
            yield from _walk(entry.resolve(), _printable(entry.name), entry.resolve())


def _walk(path: Path, name: str, home: Path) -> Iterator[File]:
    try:
        if path.is_symlink() and not (path.is_file() and path.resolve().is_relative_to(home)):
            yield _refused(name, "is a link that leads out of its folder")
        elif path.is_dir():
            entries = [entry for entry in sorted(path.iterdir()) if not is_clutter(entry.name)]
            for entry in entries:
                yield from _walk(entry, f"{name}/{_printable(entry.name)}", home)
            if not entries:
                yield File(PurePosixPath(name))
        elif path.is_file():
            yield on_disk(path, name)
        else:
            yield _refused(name, "is not an ordinary file")
    except OSError as error:
        inside = f"{name}/*" if os.path.isdir(path) else name
        yield _refused(inside, f"could not be read ({error.strerror})")


def _printable(name: str) -> str:
    return name.encode("utf-8", "replace").decode()


def _refused(name: str, reason: str) -> File:
    def refuse() -> IO[bytes]:
        raise Unreadable(reason)

    return File(PurePosixPath(name), open=refuse)


def in_archive(
    archive: File, limits: ArchiveLimits, cleanup: contextlib.ExitStack
) -> Iterator[File]:
    """The entries of a zip or tar file, which stays open until `cleanup` closes."""
    assert archive.open is not None
    try:
        if limits is STUDENT_ARCHIVE and archive.size <= MAX_FILE:
            # Seeking inside another archive would unpack it each time.
            stream: IO[bytes] = io.BytesIO(archive.read())
        else:
            stream = cleanup.enter_context(archive.open())
        size = count = skipped = 0
        for entry in _entries(stream, cleanup):
            parts = entry.path.parts
            if entry.path.is_absolute() or ".." in parts or re.match(r"\w:/", str(entry.path)):
                raise Unreadable(f"holds a path that leaves its folder: {entry.path}")
            if not parts or any(map(is_clutter, parts)):
                skipped += entry.size + _HEADER
            else:
                size, count = size + entry.size, count + 1
                yield replace(entry, prefix=archive.prefix, upload=archive.upload)
            if size > limits.size:
                raise Unreadable(f"unpacks to more than the limit of {_size(limits.size)}")
            if count > limits.entries:
                raise Unreadable(f"holds more than the limit of {limits.entries:,} files")
            if skipped > _MAX_SKIPPED:
                raise Unreadable(f"holds more than {_size(_MAX_SKIPPED)} in skipped folders")
    except Unreadable:
        raise
    except Exception as error:
        raise Unreadable("is damaged, or is not a zip or tar archive") from error


def _entries(stream: IO[bytes], cleanup: contextlib.ExitStack) -> Iterator[File]:
    is_zip = stream.read(2) == b"PK"
    stream.seek(0)
    if is_zip:
        package = cleanup.enter_context(zipfile.ZipFile(stream))
        for info in package.infolist():
            name = _zip_name(info).replace("\\", "/")
            opener = None if name.endswith("/") else partial(package.open, info)
            modified = time.mktime((*info.date_time, 0, 0, -1))
            yield File(PurePosixPath(name), info.file_size, modified, opener)
        return
    tape = cleanup.enter_context(tarfile.open(fileobj=stream))  # noqa: SIM115
    for member in tape:
        name = _printable(member.name)
        if member.isfile():
            extract = partial(_extract, tape, member)
            yield File(PurePosixPath(name), member.size, member.mtime, extract)
        else:
            yield File(PurePosixPath(name)) if member.isdir() else _refused(name, "is a link")
    # tarfile takes a damaged entry for the end. The compression's checksum comes after that.
    for _ in range(_MAX_PADDING // MEGABYTE):
        tape.fileobj.read(MEGABYTE)


def _extract(tape: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes]:
    stream = tape.extractfile(member)
    assert stream is not None
    return stream


def _zip_name(info: zipfile.ZipInfo) -> str:
    """Many programs write UTF-8 names without saying so, and zipfile then reads code page 437."""
    if not info.flag_bits & 0x800:
        with contextlib.suppress(UnicodeError):
            return info.filename.encode("cp437").decode("utf-8")
    return info.filename
