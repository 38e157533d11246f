"""Reads a lesson's source (jupytext percent format), refusing whatever would go unnoticed.

A code cell's header gives its role: none for a demonstration, `role="setup"` for imports and
definitions, `answer="<exercise id>"` for a starter. `task="<exercise id>"` marks the text that
sets an exercise. A cell that only imports from `dp_lessons.lessons` and has `listing=true` is
replaced by the source of what it imports, so that a broken model is written once. A demonstration
that plots has `alt="what the figure shows"`. Text with `only="lab"` is left off the site.
In an instructor's own lesson, `reference="<id>"` and `wrong="<id>"` hold answers, and reach no
learner's notebook.
"""

import ast
import inspect
import re
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import jupytext

from dp_lessons.exercises import Lesson


class SourceError(ValueError):
    """A lesson's source is malformed."""


@dataclass(frozen=True)
class SourceCell:
    role: str  # "text", "task", "setup", "demo", "answer", "reference" or "wrong"
    source: str
    exercise: str | None = None
    alt: str = ""
    only: str = ""


SECRET_ROLES = ("reference", "wrong")
_MISTYPED_HEADER = re.compile(r"""(?m)^\s*# ?%%|^ *[#%][ #%]*(reference|wrong)[ =]*["'][\w-]+/""")
OWN_SOURCES: dict[str, Path] = {}  # of an instructor's lessons, by name, while they are installed


def source_folder() -> Path:
    installed = Path(__file__).parent / "_source"
    return installed if installed.is_dir() else Path(__file__).parents[2] / "course" / "source"


def read_lesson(lesson: Lesson) -> list[SourceCell]:
    """The cells that learners get."""
    path = OWN_SOURCES.get(lesson.name, source_folder() / f"{lesson.name}.py")
    cells = [cell for cell in read_cells(path) if cell.role not in SECRET_ROLES]
    found = [(cell.role, cell.exercise) for cell in cells if cell.exercise]
    expected = [(role, item.id) for item in lesson.exercises for role in ("task", "answer")]
    if found != expected:
        raise SourceError(
            f"{path.name} must have a task cell and then an answer cell for each exercise, in the "
            f"order of its LESSON. Expected {expected}, found {found}"
        )
    return cells


def own_answers(lesson: Lesson, role: str) -> list[tuple[str, str]]:
    """The exercise and the text of each reference or wrong answer in an instructor's lesson."""
    cells = read_cells(OWN_SOURCES[lesson.name]) if lesson.name in OWN_SOURCES else []
    return [(cell.exercise or "", cell.source) for cell in cells if cell.role == role]


def references(lesson: Lesson) -> dict[str, str]:
    if lesson.name in OWN_SOURCES:
        return dict(own_answers(lesson, "reference"))
    return {item.id: item.reference() for item in lesson.exercises}


def read_cells(path: Path) -> list[SourceCell]:
    # Without comment_magics=False, a comment such as "# why?" would turn into code.
    form = {"extension": ".py", "format_name": "percent", "comment_magics": False}
    cells = []
    for cell in jupytext.reads(path.read_text(encoding="utf-8"), form).cells:
        header = {k: v for k, v in cell.metadata.items() if k != "lines_to_next_cell"}
        if _MISTYPED_HEADER.search(cell.source):  # or an answer could stay in a starter
            raise SourceError(f"{path.name}: cannot read a cell header in {cell.source[:300]!r}")
        source = _listing(cell.source) if header.pop("listing", False) else cell.source.strip()
        match cell.cell_type, list(header.items()):
            case "markdown", []:
                cells.append(SourceCell("text", source))
            case "markdown", [("only", "lab")]:
                cells.append(SourceCell("text", source, only="lab"))
            case "markdown", [("task", str(exercise))]:
                cells.append(SourceCell("task", source, exercise))
            case _, [("answer", str(exercise))]:
                cells.append(SourceCell("answer", source, exercise))
            case _, [("reference" | "wrong" as role, str(exercise))]:
                cells.append(SourceCell(role, source, exercise))
            case "code", [("role", "setup")]:
                cells.append(SourceCell("setup", source))
            case "code", []:
                cells.append(SourceCell("demo", source))
            case "code", [("alt", str(alt))]:
                cells.append(SourceCell("demo", source, alt=alt))
            case _:
                raise SourceError(f"{path.name}: cannot read the cell header {header}")
    return cells


def _listing(source: str) -> str:
    parts = []
    for statement in ast.parse(source).body:
        if not isinstance(statement, ast.ImportFrom) or statement.module is None:
            raise SourceError(f"A listing cell may hold only 'from ... import ...': {source!r}")
        module = import_module(statement.module)
        for alias in statement.names:
            text = inspect.getsource(getattr(module, alias.name))
            parts.append(re.sub(rf"\b{alias.name}\b", alias.asname or alias.name, text).strip())
    return "\n\n\n".join(parts)
