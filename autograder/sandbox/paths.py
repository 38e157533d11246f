"""Which files student code may read: Python, its libraries, and what students are given."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from dp_lessons import layout

PACKAGE = layout.PACKAGE.resolve()

_SYSTEM = (
    *("/usr", "/bin", "/lib", "/lib64", "/nix/store", "/proc"),
    *("/sys/devices", "/sys/bus/pci", "/sys/class/net", "/sys/fs/cgroup", "/sys/kernel/mm"),
    *("/etc/ld.so.cache", "/etc/localtime", "/etc/fonts", "/etc/alternatives"),
    *("/etc/passwd", "/etc/group", "/etc/hosts", "/etc/nsswitch.conf", "/etc/gai.conf"),
    *("/dev/random", "/dev/urandom", "/dev/zero"),
)


def secrets() -> set[Path]:
    """What is not for students, in every copy of the course within reach."""
    homes = {PACKAGE.parent, *_import_path()}
    for pattern in ("lib/python*/*-packages", "envs/*/lib/python*/site-packages"):
        homes.update(Path(sys.base_prefix).glob(pattern))
    return {path.resolve() for home in homes for path in layout.secrets(home)}


def libraries() -> set[Path]:
    """Folders that imports search, and so must be able to list."""
    return _import_path() - _checkout() | {PACKAGE, *filter(None, [layout.own_lessons()])}


def readable(private: Iterable[Path]) -> list[Path]:
    """Files and folders that together hold what is allowed and none of `private`."""
    allowed = {Path(name).resolve() for name in (*_SYSTEM, sys.prefix, sys.base_prefix)}
    denied = secrets() | _checkout() | {path.resolve() for path in private}
    allowed |= libraries()
    denied |= {Path.cwd()} - allowed  # a container's /usr/src/app, say
    return [part for root in allowed for part in _without(root, denied)]


def _import_path() -> set[Path]:
    return {Path(entry).resolve() for entry in sys.path if entry}


def _checkout() -> set[Path]:
    return {PACKAGE.parent} if (PACKAGE.parent / "course").is_dir() else set()


def _without(path: Path, denied: set[Path]) -> Iterator[Path]:
    """Landlock can only allow, so a folder with a secret in it is allowed entry by entry."""
    if path in denied:
        return
    if not any(secret.is_relative_to(path) for secret in denied):
        yield path
        return
    for entry in path.iterdir():
        if not entry.is_symlink():  # a link is as readable as the place it leads to
            yield from _without(entry, denied)
