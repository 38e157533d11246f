"""Canvas's gradebook export: its assignments, their maxima, and the grades that it holds."""

import re
from dataclasses import dataclass

from autograder.intake.words import as_number, plain
from autograder.store.facts import Table

_HEADING = re.compile(r"(.+?) ?\((\d+)\)")


@dataclass(frozen=True)
class CanvasAssignment:
    """Canvas goes by the id, so the title may change from one export to the next."""

    title: str
    id: str

    @classmethod
    def of(cls, heading: str) -> "CanvasAssignment | None":
        found = _HEADING.fullmatch(" ".join(heading.split()))
        return cls(found[1], found[2]) if found else None

    @property
    def heading(self) -> str:
        return f"{self.title} ({self.id})"


class CanvasExport:
    def __init__(self, table: Table) -> None:
        header, *rows = table or [[]]
        self.assignments: dict[str, CanvasAssignment] = {}  # by id
        self._columns: dict[str, int] = {}
        headings = list(map(plain, header))
        for column, heading in enumerate(header):
            if "id" in headings and (assignment := CanvasAssignment.of(heading)):
                self.assignments[assignment.id] = assignment
                self._columns[assignment.id] = column
        self._maxima: list[str] = []
        self._students: dict[str, list[str]] = {}
        for row in rows if self.assignments else []:
            if "pointspossible" in map(plain, row):
                self._maxima = row
            elif user := _cell(row, headings.index("id")):
                self._students[user.removesuffix(".0")] = row

    def maximum(self, assignment_id: str) -> float | None:
        return as_number(_cell(self._maxima, self._columns.get(assignment_id))) or None

    def grade(self, assignment_id: str, user_id: str) -> str:
        return _cell(self._students.get(user_id, []), self._columns.get(assignment_id))


def _cell(row: list[str], column: int | None) -> str:
    return row[column].strip() if column is not None and column < len(row) else ""
