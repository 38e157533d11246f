"""A submitted notebook's code, with each statement marked as ours or the student's."""

import ast
import re
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache

from autograder.catalogue import Lesson, exercise_of, role
from autograder.intake.notebook import Cell, Notebook
from autograder.planning.magics import parse_cell
from autograder.planning.names import Names, names_in

_MARKER = re.compile(r"^# ?Answer: ?([\w/-]+)", re.M)
_CHECK_CALL = re.compile(r"\.check\(\s*(\w+)\s*\)")
_COURSE_CALLS = ("check", "hint", "solution", "picture")
_MAX_PIECES = 8  # of one split statement


@dataclass(eq=False)
class CodeCell:
    """`answer_to` is the exercise whose answer cell this is, or is a copy or a piece of."""

    number: int  # from 1, counting every cell of the file; 0 for a cell of the course's
    source: str
    python: str = ""
    run_number: int | None = None
    answer_to: str | None = None
    untouched: bool = False  # still the starter
    syntax_error: str = ""
    checks: frozenset[str] = frozenset()  # the names that it passes to `ex.check`
    statements: list["Statement"] = field(default_factory=list)


@dataclass(eq=False)
class Statement:
    """`origin` is "student", or the role of the released cell that has the same statement."""

    cell: CodeCell
    index: int
    line: int
    names: Names
    origin: str


@dataclass(frozen=True)
class _Parsed:
    index: int
    line: int
    shape: str  # equal for statements that differ only in layout and comments
    names: Names


def code_cells(notebook: Notebook, lesson: Lesson) -> list[CodeCell]:
    labels = {ex.answer_id: ex.id for ex in lesson.exercises if not ex.written}
    numbered = []
    for number, cell in enumerate(notebook.cells, 1):
        marked = [name for name in _MARKER.findall(cell.source) if name in labels.values()]
        marked += [labels[label] for label in sorted(cell.labels) if label in labels]
        # An answer cell is code even if a stray key press has made it text.
        if cell.kind == "code" or (marked and _parses(cell.source)):
            numbered.append((number, cell, marked[0] if marked else None))
    return [_analyse(*entry, lesson) for entry in _rejoined(numbered)]


@cache
def released_cells(lesson: Lesson, wanted: str) -> list[CodeCell]:
    """The lesson's own cells of one role."""
    cells = []
    for raw in lesson.notebook["cells"]:
        if role(raw) == wanted:
            cell = CodeCell(0, raw["source"])
            cell.python, parsed = _parse(cell.source)
            cell.statements = [Statement(cell, p.index, p.line, p.names, wanted) for p in parsed]
            cells.append(cell)
    return cells


def _rejoined(cells: list[tuple[int, Cell, str | None]]) -> list[tuple[int, Cell, str | None]]:
    """Mend cells that were split in the middle of a statement, such as between two methods."""
    result = []
    start = 0
    while start < len(cells):
        number, cell, exercise = cells[start]
        text, end = cell.source, start + 1
        for position in range(start + 1, min(len(cells), start + _MAX_PIECES)):
            piece = cells[position][1].source
            indented = piece.lstrip("\n").startswith(("  ", "\t"))
            if _parses(text) and not (indented and re.search(r"^(class|def) ", text, re.M)):
                break
            text += "\n" + piece
            if _parses(text):
                cell, end = replace(cell, source=text), position + 1
        result.append((number, cell, exercise))
        start = end
    return result


def _parses(source: str) -> bool:
    try:
        _parse(source)
    except SyntaxError:
        return False
    return True


def _analyse(number: int, raw: Cell, exercise: str | None, lesson: Lesson) -> CodeCell:
    cell = CodeCell(number, raw.source, run_number=raw.run_number, answer_to=exercise)
    cell.checks = frozenset(_CHECK_CALL.findall(raw.source))
    try:
        cell.python, parsed = _parse(raw.source)
    except SyntaxError as error:
        cell.syntax_error = f"{type(error).__name__}: {error.msg} (line {error.lineno or 1})"
        return cell
    given, starters = _released_shapes(lesson)
    if starter_of := starters.get(tuple(statement.shape for statement in parsed)):
        cell.answer_to, cell.untouched = starter_of, True
    for statement in parsed:
        origin = "student" if cell.answer_to else given.get(statement.shape, "student")
        cell.statements.append(
            Statement(cell, statement.index, statement.line, statement.names, origin)
        )
    return cell


@cache
def _released_shapes(lesson: Lesson) -> tuple[dict[str, str], dict[tuple[str, ...], str | None]]:
    """The role of each statement that we wrote, and the exercise of each starter."""
    given: dict[str, str] = {}
    starters = {}
    for raw in lesson.notebook["cells"]:
        if raw["cell_type"] == "code":
            shapes = tuple(statement.shape for statement in _parse(raw["source"])[1])
            if role(raw) == "answer":
                starters[shapes] = exercise_of(raw)
            else:
                given |= dict.fromkeys(shapes, role(raw))
    starters.pop((), None)
    return given, starters


@lru_cache(maxsize=512)  # most cells are the same in every student's notebook
def _parse(source: str) -> tuple[str, list[_Parsed]]:
    python, nodes = parse_cell(source)
    try:
        return python, [
            _Parsed(index, node.lineno, ast.dump(node), names_in(node))
            for index, node in enumerate(nodes)
            if not _is_idle(node)
        ]
    except (RecursionError, ValueError) as error:
        raise SyntaxError("too complex to parse") from error


def _is_idle(node: ast.stmt) -> bool:
    """A magic that was left out, or a call such as `ex.check(...)`, which grading replaces."""
    match node:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name("ex"), method))):
            return method in _COURSE_CALLS
    return isinstance(node, ast.Pass)
