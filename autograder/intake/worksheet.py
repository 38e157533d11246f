"""Moodle's grading worksheet. Its headings are translated, so columns are found by their shape."""

import re
from collections import Counter
from functools import cached_property

from autograder.intake.words import as_number, plain
from autograder.store.facts import Table

# As in "Participant 7". Only in other scripts is the word as short as the letters of an id.
PARTICIPANT = re.compile(r"(?:\D{7,}|\D+ |\D*[^\0-\x7f]\D*)\d+")

_DATE = r"(?=.*\d{4})(?=.*\d:\d\d)[^:\uff1a]*\d:\d\d.*"
_EXTENSION = re.compile(rf"\D[:\uff1a]\s*({_DATE})$")  # "Extension granted until: ..."
_STATUS_HEADINGS = {"status", "statut", "estado", "stato", "durum", "статус", "状态", "ステータス"}


class Worksheet:
    def __init__(self, table: Table) -> None:
        self.header = [heading.strip() for heading in table[0]]
        headings = list(map(plain, self.header))
        self._id_column = headings.index("identifier") if "identifier" in headings else 0
        # By participant number. A row of totals, which somebody may have added, has none.
        self.rows: dict[str, list[str]] = {}
        for cells in table[1:]:
            row = cells + [""] * (len(self.header) - len(cells))
            if found := re.fullmatch(r"\D*(\d+)\s*", row[self._id_column]):
                row[self._id_column] = row[self._id_column].strip()
                self.rows[found[1]] = row

    @cached_property
    def grade_column(self) -> int | None:
        """None if there is no maximum after it, as when the assignment uses a scale of words."""
        headings = list(map(plain, self.header))
        if "grade" in headings and "maximumgrade" in headings:
            return headings.index("grade") if self.maximum else None
        return self._maximum_column - 1 if self._maximum_column else None

    @cached_property
    def maximum_text(self) -> str:
        if self._maximum_column is None:
            return ""
        cells = filter(None, self._cells(self._maximum_column))
        return next(iter(Counter(cells).most_common(1)), ("", 0))[0]

    @property
    def maximum(self) -> float | None:
        return as_number(self.maximum_text)

    @cached_property
    def grade_time_column(self) -> int | None:
        """That of "Last modified (grade)". Only feedback comes after it."""
        return self._bracketed[-1] if self._bracketed else None

    @property
    def is_anonymous(self) -> bool:
        """Under anonymous marking, the status follows the identifier. There is no name."""
        return plain(self.header[1]) in _STATUS_HEADINGS or self.grade_column == 2

    def grade(self, participant: str) -> str:
        return self._cell(participant, self.grade_column)

    def graded_at(self, participant: str) -> str:
        return self._cell(participant, self.grade_time_column)

    def handed_in(self, participant: str) -> str:
        return self._cell(participant, self._bracketed[0] if len(self._bracketed) > 1 else None)

    def due(self, participant: str) -> str:
        """The student's own due time: an extension, or else an override. Empty if it has none."""
        for cell in self.rows.get(participant, [])[: self.grade_column]:
            if extension := _EXTENSION.search(" ".join(cell.split())):
                return extension[1]
        return self._cell(participant, self._due_column)

    @cached_property
    def _maximum_column(self) -> int | None:
        """The last one with one number all the way down."""
        headings = list(map(plain, self.header))
        if "maximumgrade" in headings:
            return headings.index("maximumgrade")
        for column in reversed(range(3, len(self.header))):
            numbers = set(map(as_number, self._cells(column)))
            if len(numbers) == 1 and numbers.pop():
                return column
        return None

    @cached_property
    def _bracketed(self) -> list[int]:
        """The two "Last modified" columns: that of the submission, and that of the grade."""
        after_grade = range(self.grade_column or 0, len(self.header))
        return [at for at in after_grade if re.search(r"[(\uff08]", self.header[at])][:2]

    @cached_property
    def _due_column(self) -> int | None:
        """It stands alone, or between the times at which the assignment opens and closes."""
        headings = list(map(plain, self.header))
        if "duedate" in headings:
            return headings.index("duedate")
        times: list[int] = []
        for column in range(2, self.grade_column or 0):
            cells = set(self._cells(column)) - {"", "-"}
            if all(re.fullmatch(_DATE, cell) for cell in cells):
                times.append(column)
            elif any(set(self._cells(at)) - {"", "-"} for at in times):
                break
            else:
                times = []
        if len(times) >= 3:
            return times[1]
        return times[0] if len(times) == 1 else None

    def _cells(self, column: int) -> list[str]:
        return [row[column].strip() for row in self.rows.values()]

    def _cell(self, participant: str, column: int | None) -> str:
        if column is None or participant not in self.rows:
            return ""
        text = " ".join(self.rows[participant][column].split())
        return "" if text == "-" else text
