"""Files for Canvas's grade import, which posts every cell that differs, blank ones included."""

import re
from collections import defaultdict

from autograder.catalogue import LessonInfo
from autograder.errors import GradingError
from autograder.intake.roster import Roster, plain
from autograder.results.lms.scale import as_number, scaled
from autograder.results.scores import LessonScore, Results, Sheet
from autograder.results.tables import Row, as_csv
from autograder.store.records import Term, number

_ASSIGNMENT = re.compile(r"(.+) \((\d+)\)", re.S)
_IDENTITY = ("Student", "ID", "SIS User ID", "SIS Login ID", "Section")


def remember(term: Term, roster: Roster | None, lessons: list[str], assignment: str | None) -> None:
    if roster and roster.table and _columns(roster.table[0]) and "ID" in roster.table[0]:
        term.canvas_export = roster.table
        term.fresh.append("canvas")
    if assignment is None:
        return
    columns = _columns(term.canvas_export[0]) if term.canvas_export else {}
    found = [column for column, names in columns.items() if assignment in (column, *names)]
    if len(lessons) != 1:
        raise GradingError("--assignment is for one lesson; name it with --lesson")
    if len(found) != 1:
        known = ", ".join(columns) or "none: pass Canvas's gradebook export as --roster"
        raise GradingError(f"{assignment!r} is not one of Canvas's assignments, which are {known}")
    taken = [
        name
        for name, column in term.canvas_columns.items()
        if column == found[0] and name in term.due
    ]
    if set(taken) - set(lessons):
        raise GradingError(
            f"{found[0]} is the assignment for {taken[0]}, not {lessons[0]}. To free it, grade "
            f"{taken[0]} again with its own --assignment, or forget that lesson"
        )
    term.canvas_columns = term.canvas_columns | {lessons[0]: found[0]}


def files(graded: dict[str, list[tuple[Sheet, LessonScore]]], results: Results) -> dict[str, str]:
    """Lessons share a file only if they are for the same students, so that no cell is blank."""
    together = defaultdict(list)
    for lesson in (lesson for lesson in results.lessons if graded[lesson.name]):
        column = _Column(lesson, graded[lesson.name], results)
        together[tuple(column.grades)].append(column)
    groups = sorted(together.items(), key=lambda group: -len(group[0]) * len(group[1]))
    sheets, written = {sheet.student.key: sheet for sheet in results.sheets}, {}
    for place, (keys, columns) in enumerate(groups or [((), [])]):
        rows: list[Row] = [
            (*_IDENTITY, *(column.heading for column in columns)),
            ("Points Possible", "", "", "", "", *(column.maximum for column in columns)),
            *((*_identity(sheets[key]), *(c.grades[key] for c in columns)) for key in keys),
        ]
        written[f"canvas-{columns[0].lesson}.csv" if place else "canvas.csv"] = as_csv(rows)
    if len(written) > 1 and results.uses_canvas:
        results.upload_notes.append(f"For Canvas, import each of {', '.join(written)}.")
    return written


class _Column:
    """One lesson's grades by student, on the scale of its assignment."""

    def __init__(
        self, lesson: LessonInfo, scores: list[tuple[Sheet, LessonScore]], results: Results
    ) -> None:
        term, notes = results.term, results.upload_notes
        self.lesson, self.heading = lesson.name, _heading(lesson, term) or lesson.name
        if self.heading != lesson.name:
            term.canvas_columns[lesson.name] = self.heading
        header, *rows = term.canvas_export or [[]]
        cells = [dict(zip(header, row, strict=False)) for row in rows]
        possible = (row for row in cells if plain(row[header[0]]) == "pointspossible")
        maximum = as_number(next(possible, {}).get(self.heading, ""))
        self.maximum = maximum or lesson.worth
        if not maximum and results.uses_canvas:
            remedy = "pass Canvas's gradebook export as --roster"
            if rows and self.heading not in header:
                remedy = f"pick one of {', '.join(_columns(header))} with --assignment"
            notes.append(
                f"Canvas's maximum for {lesson.name} is unknown, so its grades are out of "
                f"{number(lesson.worth)}. Import them as a new assignment, or {remedy}."
            )
        elif maximum and "canvas" not in term.fresh:
            notes.append(
                f"For {lesson.name}, an earlier export from Canvas was used. Pass a new one as "
                "--roster, or later excusals and edits would be replaced unseen."
            )

        if results.uses_canvas and any(score.penalty for _, score in scores):
            notes.append(
                f"The grades for {lesson.name} include late penalties, since that work did not "
                "come through Canvas. Do not mark it as late there too."
            )

        held = {row.get("ID", "").strip(): row.get(self.heading, "").strip() for row in cells}
        self.grades: dict[str, float] = {}
        for sheet, score in scores:
            key, grade = sheet.student.key, scaled(score, self.maximum)
            old = held.get(sheet.student.person.canvas_id or "-", "")
            if old.upper() == "EX":
                notes.append(f"{key} is excused from {self.heading} in Canvas, and is left out.")
                continue
            self.grades[key] = grade
            if old and as_number(old) != grade:
                notes.append(
                    f"In Canvas, {key}'s {old} for {self.heading} becomes {number(grade)}."
                )


def _columns(header: list[str]) -> dict[str, tuple[str, ...]]:
    """Each assignment's heading, with its title and its id."""
    return {column: found.groups() for column in header if (found := _ASSIGNMENT.fullmatch(column))}


def _heading(lesson: LessonInfo, term: Term) -> str | None:
    """The assignment that the instructor named, or the only one that is named after the lesson."""
    names = plain(lesson.slug), plain(lesson.title)
    columns = _columns(term.canvas_export[0]) if term.canvas_export else {}
    found = [column for column in columns if any(name in plain(column) for name in names)]
    known = [column for column in columns if column == term.canvas_columns.get(lesson.name)]
    return next(iter(known or found), None) if len(known or found) == 1 else None


def _identity(sheet: Sheet) -> Row:
    key, person = sheet.student.key, sheet.student.person
    login = person.login or ("" if person.canvas_id or person.id else key)
    return person.name or key, person.canvas_id, person.id, login, person.section
