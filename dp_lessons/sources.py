"""Reads a lesson's source, which holds its text, its starters and all its answers.

The format is jupytext's percent format, with the cell headers of docs/own-lessons.md. This module
and the sources are left out of the student bundle.
"""

import ast
import functools
import inspect
import re
from dataclasses import dataclass
from enum import StrEnum
from importlib import import_module
from pathlib import Path
from typing import Any

from dp_lessons.layout import PACKAGE, lesson_stem

# The sources of an instructor's own lessons while they are installed, by the lesson's stem.
OWN_SOURCES: dict[str, Path] = {}

_MISTYPED_HEADER = re.compile(
    r"""(?m)^\s*# ?%%|^ *[#%][ #%]*(reference|wrong|right)[ =]*["'][\w-]+/"""
)


class SourceError(ValueError):
    """A lesson's source is malformed."""


class Role(StrEnum):
    TEXT = "text"
    TASK = "task"
    SETUP = "setup"
    DEMO = "demo"
    ANSWER = "answer"  # the starter
    REFERENCE = "reference"
    WRONG = "wrong"
    RIGHT = "right"

    @property
    def is_secret(self) -> bool:
        return self in (Role.REFERENCE, Role.WRONG, Role.RIGHT)


@dataclass(frozen=True)
class SourceCell:
    role: Role
    source: str
    exercise: str | None = None
    alt: str = ""  # of a demonstration's figure
    only: str = ""  # "lab" for text that the site leaves out
    about: str = ""  # what sets a wrong or another right answer apart
    mistake: str | None = None  # the label that the check must give a wrong answer
    edits: str = ""  # "reference" or "starter", if the cell lists replacements to make in that


@dataclass(frozen=True)
class KnownAnswer:
    """A wrong answer or another right one, by which an exercise's check is tested."""

    name: str
    source: str
    right: bool
    mistake: str | None


def source_folder() -> Path:
    """The course's own sources: inside the package when it is installed, else in the checkout."""
    installed = PACKAGE / "_sources"
    return installed if installed.is_dir() else PACKAGE.parent / "course" / "source"


def source_path(stem: str) -> Path:
    """Where a lesson's source is. In nothing else do an instructor's own lessons differ."""
    path = OWN_SOURCES.get(stem) or next(source_folder().glob(f"??_{stem}.py"), None)
    if path is None:
        raise LookupError(f"There is no source for the lesson {stem} in {source_folder()}")
    return path


def reference(exercise_id: str) -> str:
    return _only_cell(exercise_id, Role.REFERENCE).source


def known_answers(exercise_id: str) -> list[KnownAnswer]:
    """In the source's order. The first wrong one should be the most tempting."""
    answers = []
    for number, cell in enumerate(_cells_of(exercise_id, Role.WRONG, Role.RIGHT), 1):
        name = cell.about or f"{cell.role} answer {number}"
        source = _edited(exercise_id, cell, name) if cell.edits else cell.source
        answers.append(KnownAnswer(name, source, cell.role == Role.RIGHT, cell.mistake))
    return answers


def read_cells(path: Path) -> tuple[SourceCell, ...]:
    return _parse(path.read_text(encoding="utf-8"), path.name)


def _cells_of(exercise_id: str, *roles: Role) -> list[SourceCell]:
    cells = read_cells(source_path(lesson_stem(exercise_id)))
    return [cell for cell in cells if cell.exercise == exercise_id and cell.role in roles]


def _only_cell(exercise_id: str, role: Role) -> SourceCell:
    cells = _cells_of(exercise_id, role)
    if len(cells) != 1:
        raise SourceError(f'there must be one cell with the header {role}="{exercise_id}"')
    return cells[0]


def _edited(exercise_id: str, cell: SourceCell, name: str) -> str:
    role = Role.ANSWER if cell.edits == "starter" else Role.REFERENCE
    source = _only_cell(exercise_id, role).source
    try:
        replacements = dict(ast.literal_eval(cell.source))
    except (ValueError, SyntaxError, TypeError):
        raise SourceError(f'{exercise_id}, {name!r}: write edits as {{"old": "new"}}') from None
    for old, new in replacements.items():
        if old not in source:
            raise SourceError(f"{exercise_id}, {name!r}: the {cell.edits} has no {old!r}")
        source = source.replace(old, new)
    return source


@functools.cache
def _parse(text: str, file_name: str) -> tuple[SourceCell, ...]:
    import jupytext  # slow to load

    # Without comment_magics=False, a comment such as "# why?" would turn into code.
    form = {"extension": ".py", "format_name": "percent", "comment_magics": False}
    cells = []
    for cell in jupytext.reads(text, form).cells:
        if _MISTYPED_HEADER.search(cell.source):  # an answer could otherwise stay in a starter
            raise SourceError(f"{file_name}: cannot read a cell header in {cell.source[:300]!r}")
        header = {key: value for key, value in cell.metadata.items() if key != "lines_to_next_cell"}
        source = _listing(cell.source) if header.pop("listing", False) else cell.source.strip()
        if (parsed := _cell(cell.cell_type, header, source)) is None:
            raise SourceError(f"{file_name}: cannot read the cell header {header}")
        cells.append(parsed)
    return tuple(cells)


def _cell(kind: str, header: dict[str, Any], source: str) -> SourceCell | None:
    """None for any header that is not known, so that a typo cannot leave a cell ungraded."""
    match kind, list(header.items()):
        case "markdown", []:
            return SourceCell(Role.TEXT, source)
        case "markdown", [("only", "lab")]:
            return SourceCell(Role.TEXT, source, only="lab")
        case "markdown", [("task", str(exercise))]:
            return SourceCell(Role.TASK, source, exercise)
        case _, [("answer" | "reference" as role, str(exercise))]:
            return SourceCell(Role(role), source, exercise)
        case "code", [("wrong" | "right" as role, str(exercise)), *options]:
            if all(_is_an_option_of_an_answer(*option) for option in options):
                return SourceCell(Role(role), source, exercise, **dict(options))
        case "code", [("role", "setup")]:
            return SourceCell(Role.SETUP, source)
        case "code", []:
            return SourceCell(Role.DEMO, source)
        case "code", [("alt", str(alt))]:
            return SourceCell(Role.DEMO, source, alt=alt)
    return None


def _is_an_option_of_an_answer(key: str, value: Any) -> bool:
    if key == "edits":
        return value in ("reference", "starter")
    return key in ("about", "mistake") and isinstance(value, str)


def _listing(source: str) -> str:
    """The source of what a cell imports, so that a model or a fix is written only once."""
    parts = []
    for statement in ast.parse(source).body:
        if not isinstance(statement, ast.ImportFrom) or statement.module is None:
            raise SourceError(f"A listing cell may hold only 'from ... import ...': {source!r}")
        module = import_module(statement.module)
        for alias in statement.names:
            text = inspect.getsource(getattr(module, alias.name))
            parts.append(re.sub(rf"\b{alias.name}\b", alias.asname or alias.name, text).strip())
    return "\n\n\n".join(parts)
