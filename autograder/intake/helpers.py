"""Which of the files beside a notebook are a part of the work."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath

from autograder.intake.cells import CodeCell
from autograder.intake.text import decode

_WORD = re.compile(r"\w+")


def named_files(cells: list[CodeCell], files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Those that the student's code names, or that such a module names in turn."""
    words = {word for cell in cells if cell.is_theirs for word in _WORD.findall(cell.source)}
    named: dict[str, bytes] = {}
    while found := [path for path in files if path not in named and _name(path) <= words]:
        for path in found:
            named[path] = files[path]
            if path.endswith(".py"):
                words.update(_WORD.findall(decode(files[path])))
    return named


def _name(path: str) -> set[str]:
    """The words by which code would refer to the file."""
    file = PurePosixPath(path)
    return set(_WORD.findall(file.parent.name if file.name == "__init__.py" else file.stem))
