"""grades.csv and totals.csv."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence

from autograder.results.compute import Results
from autograder.status import MarkStatus
from autograder.store.facts import number
from autograder.store.folder import Folder

Row = Sequence[str | float | None]

_FORMULA_STARTS = ("=", "+", "-", "@")


class AsItWas(str):
    """A cell of an LMS's own file, which has to go back unchanged."""


def as_csv(rows: Iterable[Row]) -> str:
    stream = io.StringIO()
    csv.writer(stream, lineterminator="\n").writerows(map(_cell, row) for row in rows)
    return stream.getvalue()


def _cell(value: str | float | None) -> str:
    """Text goes on one line, behind an apostrophe if a spreadsheet would run it."""
    if not isinstance(value, str):
        return number(value)
    if isinstance(value, AsItWas):
        return value
    text = " ".join(value.split())
    return f"'{text}" if text.startswith(_FORMULA_STARTS) and len(text) > 1 else text


def write_tables(folder: Folder, results: Results) -> None:
    folder.write(folder.root / "grades.csv", as_csv(_grades(results)))
    folder.write(folder.root / "totals.csv", as_csv(_totals(results)))


def _grades(results: Results) -> Iterator[Row]:
    yield "student", "lesson", "exercise", "score", "max_score", "status", "note"
    for sheet, lesson, score in results.scores():
        is_plain = score.status == MarkStatus.PASSED and not score.exercise.optional
        remarks = score.mark.notes if is_plain else score.remarks
        if lesson.penalty:
            remarks = [*remarks, lesson.timing]
        # A written answer earns 0 until it is marked, as in nbgrader. Other pending ones are blank.
        has_no_score = score.pending and score.status != MarkStatus.NEEDS_MARKING
        yield (
            sheet.student.key,
            lesson.lesson.name,
            score.exercise.id,
            None if has_no_score else score.points,
            score.exercise.points,
            score.status,
            " ".join([*remarks, *lesson.work.notes, score.comment]),
        )


def _totals(results: Results) -> Iterator[Row]:
    names = [lesson.name for lesson in results.lessons]
    yield "student", "score", "max_score", "pending", "name", "id", "email", *names
    for sheet in results.sheets:
        person = sheet.student.person
        yield (
            *(sheet.student.key, sheet.points, results.max_points, sheet.pending),
            *(person.name, person.id or person.canvas_id, person.email),
            *(sheet.lessons[name].weighted for name in names),
        )
