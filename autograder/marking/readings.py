"""The orders in which a notebook's cells are run. The first that passes an exercise counts."""

import symtable
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from autograder.catalogue import LessonInfo
from autograder.intake.cells import CodeCell
from autograder.sandbox.jobs import CellResult

# With these, code can reach a variable without naming it.
_INDIRECT = {"globals", "locals", "vars", "dir", "eval", "exec", "get_ipython", "_", "__", "Out"}


@dataclass(frozen=True)
class Reading:
    """A `lenient` one allows for what the student's own session may have been like."""

    cells: list[CodeCell]
    lenient: bool = False


def readings(
    cells: list[CodeCell], lesson: LessonInfo, results: dict[int, CellResult]
) -> Iterator[Reading]:
    """Each is offered only if it can differ from those before, which fill in `results`."""
    code = [cell for cell in cells if cell.role != "text"]
    quick = [cell for cell in code if cell.role != "demo"]
    yield Reading(quick)

    read = {name for result in results.values() for name in result.read}
    has_own = any(cell.role == "own" for cell in cells)
    raised = any(result.error for result in results.values())
    demos_matter = has_own or raised or not read.isdisjoint(_demo_names(lesson) | _INDIRECT)
    if demos_matter and quick != code:
        yield Reading(code)

    kept = [cell for cell in cells if demos_matter or cell.role != "demo"]
    joined = _joined(kept, results)
    lacking = any(result.lacking for result in results.values())
    if lacking or joined != kept or code != cells or _has_stale_starter(cells, results):
        yield Reading(joined, lenient=True)
    as_run = sorted(joined, key=lambda cell: cell.run_number or 0)
    if as_run != joined:
        yield Reading(as_run, lenient=True)


@cache
def _demo_names(lesson: LessonInfo) -> set[str]:
    """The variables that our own demonstrations set."""
    tables = (symtable.symtable(source, "<demo>", "exec") for source in lesson.sources("demo"))
    symbols = (symbol for table in tables for symbol in table.get_symbols())
    return {s.get_name() for s in symbols if s.is_assigned() or s.is_imported()}


def _joined(cells: list[CodeCell], results: dict[int, CellResult]) -> list[CodeCell]:
    """Put together the pieces of a cell that was split inside a statement."""
    joined: list[CodeCell] = []
    for cell in cells:
        broken = results.get(cell.number, CellResult()).error.startswith("SyntaxError")
        if joined and (
            cell.source.lstrip("\n")[0] in " \t" or (broken and cell.source[0] in ")]}")
        ):
            joined[-1] = replace(joined[-1], source=f"{joined[-1].source}\n{cell.source}")
        else:
            joined.append(cell)
    return joined


def _has_stale_starter(cells: list[CodeCell], results: dict[int, CellResult]) -> bool:
    """Whether an untouched starter replaced something of the student's."""
    theirs: set[str] = set()
    for cell in cells:
        bound = results.get(cell.number, CellResult()).bound
        if cell.role == "starter" and theirs.intersection(bound):
            return True
        theirs.update(bound if cell.role in ("answer", "own") else ())
    return False
