"""Files for Canvas's and Moodle's grade imports. A lesson with points pending is left blank."""

import re
from collections.abc import Iterator
from typing import Any

from autograder.catalogue import Lesson
from autograder.intake.roster import Roster, plain
from autograder.records import Folder, Student
from autograder.results.scores import LessonScore, Results, number
from autograder.results.tables import Row, as_csv

_CANVAS_ASSIGNMENT = re.compile(r"(.+) \(\d+\)")
_MOODLE_HEADER = (
    *("Identifier", "Full name", "Email address"),
    *("Grade", "Maximum Grade", "Last modified (grade)"),
)


def remember_roster(settings: dict[str, Any], roster: Roster, students: list[Student]) -> None:
    """Keep what an LMS's own file says about its assignments, for this run and later ones."""
    if columns := list(filter(_CANVAS_ASSIGNMENT.fullmatch, roster.header)):
        settings["canvas_columns"] = columns
    participants = {person.moodle_id for person in roster.people} - {""}
    if participants and _grade_column(roster.rows):
        for student in students:
            for name, work in student.lessons.items():
                if work.moodle_id in participants:
                    settings.setdefault("worksheets", {})[name] = [roster.header, *roster.rows]


def write_uploads(folder: Folder, results: Results) -> None:
    folder.write(folder.root / "upload" / "canvas.csv", as_csv(_canvas(results)))
    for lesson in results.lessons:
        worksheet = results.settings.get("worksheets", {}).get(lesson.name)
        rows = _filled(worksheet, lesson, results) if worksheet else _moodle(lesson, results)
        folder.write(folder.root / "upload" / f"moodle-{lesson.name}.csv", as_csv(rows))


def _final(lesson: LessonScore) -> float | None:
    return None if lesson.pending else lesson.points


def _canvas(results: Results) -> Iterator[Row]:
    known = results.settings.get("canvas_columns", [])
    columns = [_canvas_column(lesson, known) for lesson in results.lessons]
    yield "Student", "ID", "SIS User ID", "SIS Login ID", "Section", *columns
    yield "Points Possible", "", "", "", "", *(lesson.points for lesson in results.lessons)
    for sheet in results.sheets:
        key, person = sheet.student.key, sheet.student.person
        login = person.login or ("" if person.canvas_id or person.id else key)
        identity = person.name or key, person.canvas_id, person.id, login, person.section
        yield *identity, *map(_final, sheet.lessons.values())


def _canvas_column(lesson: Lesson, known: list[str]) -> str:
    """Canvas's heading for the assignment, if exactly one is named after the lesson."""
    names = plain(lesson.slug), plain(lesson.title)
    found = [column for column in known if any(name in plain(column) for name in names)]
    return found[0] if len(found) == 1 else lesson.name


def _moodle(lesson: Lesson, results: Results) -> Iterator[Row]:
    yield _MOODLE_HEADER
    scores = [(sheet.student, sheet.lessons[lesson.name]) for sheet in results.sheets]
    from_moodle = [(student, score) for student, score in scores if score.work.moodle_id]
    for student, score in from_moodle or scores:
        participant = score.work.moodle_id and f"Participant {score.work.moodle_id}"
        name = student.person.name or student.key
        yield participant, name, student.person.email, _final(score), lesson.points, "-"


def _filled(worksheet: list[list[str]], lesson: Lesson, results: Results) -> Iterator[Row]:
    """Moodle's own worksheet, in its own language, with grades on its own scale."""
    header, *rows = worksheet
    column = _grade_column(rows)
    assert column is not None
    scores = {s.lessons[lesson.name].work.moodle_id: s.lessons[lesson.name] for s in results.sheets}
    yield header
    for row in rows:
        score, maximum = scores.get(re.sub(r"^\D+", "", row[0])), row[column + 1]
        points = 0.0 if score is None else _final(score)
        if points is None or (score is None and row[column]):
            yield row
            continue
        grade = number(round(points / lesson.points * float(maximum.replace(",", ".")), 2))
        yield *row[:column], grade.replace(".", "," if "," in maximum else "."), *row[column + 1 :]


def _grade_column(rows: list[list[str]]) -> int | None:
    """The grade comes just before the maximum: the last column with one number all the way down."""
    for column in reversed(range(3, min(map(len, rows), default=0))):
        values = {row[column] for row in rows}
        if len(values) == 1 and re.fullmatch(r"\d+([.,]\d+)?", values.pop()):
            return column - 1
    return None
