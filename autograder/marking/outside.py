"""Tells an error that the machine may have caused from one that the student's code did.

Errors reach the grader as text, often from a rank or a loader's worker. These are the words of
Python, the C library and torch.
"""

import re

_SHORTAGE = re.compile(
    r"(?<!OutOf)MemoryError|can't allocate memory|Cannot allocate memory|No space left"
    r"|File too large|can't start new thread|Resource temporarily unavailable|Too many open files"
    r"|killed by signal: (Killed|Terminated)|worker \(pid.*\) exited unexpectedly"
    r"|[Aa]ddress already in use"
)
_MISSING_PACKAGE = re.compile(r"No module named '(\w+)'")


def is_shortage(error: str) -> bool:
    """Whether memory, disk space, processes or a port could not be had."""
    return bool(_SHORTAGE.search(error))


def missing_package(error: str) -> str | None:
    found = _MISSING_PACKAGE.search(error)
    return found[1] if found and found[1] != "autograder" else None
