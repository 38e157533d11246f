"""Moodle's grading worksheets. Each assignment numbers its participants anew."""

import re
from collections.abc import Iterator

from autograder.intake.layout import Handin
from autograder.intake.roster import Roster
from autograder.results.lms.scale import as_number, scaled
from autograder.results.scores import LessonScore, Results, Sheet
from autograder.results.tables import AsItWas, Row, as_csv
from autograder.store.records import Student, Table, Term, number

Scores = list[tuple[Sheet, LessonScore]]

_HEADER = (
    *("Identifier", "Full name", "Email address"),
    *("Grade", "Maximum Grade", "Last modified (grade)"),
)


def remember(
    term: Term,
    roster: Roster | None,
    handins: list[tuple[Student, Handin]],
    lessons: list[str],
    replace: bool,
) -> list[str]:
    """A lesson stays with the assignment in which it first came, unless `replace` is set."""
    worksheet = roster.table if roster and any(p.moodle_id for p in roster.people) else []
    numbers = {handin.moodle_id for _, handin in handins} - {""} | _participants(worksheet)
    # Only a student's own folder shows which assignment a worksheet is from.
    proven = any(handin.moodle_id and not handin.group for _, handin in handins)
    elsewhere = {number for table in term.worksheets.values() for number in _participants(table)}
    accepted = []
    for name in lessons if numbers else ():
        known = {s.lessons[name].moodle_id for s, _ in handins if name in s.lessons} - {""}
        known |= _participants(term.worksheets.get(name, []))
        is_foreign = (
            known.isdisjoint(numbers) if known else not proven and bool(numbers & elsewhere)
        )
        if is_foreign and not replace:
            term.notes.append(
                f"The participant numbers are those of another Moodle assignment than {name}'s, "
                "or a namesake's, so they are not used for it. Pass --replace if they are right."
            )
            continue
        accepted.append(name)
        if worksheet and _grade_column(worksheet[1:]) is not None:
            term.worksheets = term.worksheets | {name: worksheet}
            term.fresh.append(name)
    if len(accepted) > 1:
        term.notes.append(
            f"One Moodle assignment holds {', '.join(accepted)}. It has one grade, so each "
            "lesson's upload file would replace the last."
        )
    return accepted


def files(graded: dict[str, Scores], results: Results) -> dict[str, str]:
    return {
        f"moodle-{name}.csv": as_csv(
            (_filled if name in results.term.worksheets else _bare)(name, scores, results)
        )
        for name, scores in graded.items()
        if scores
    }


def _bare(name: str, scores: Scores, results: Results) -> Iterator[Row]:
    yield _HEADER
    from_moodle = [(sheet, score) for sheet, score in scores if score.work.moodle_id]
    if from_moodle:
        results.upload_notes.append(
            f"Moodle's worksheet for {name} is unknown, so its grades are out of "
            f"{number(scores[0][1].lesson.worth)}, and group work would go to the wrong people. "
            "Pass the "
            "worksheet as --roster."
        )
    for sheet, score in from_moodle or scores:
        person, participant = sheet.student.person, score.work.moodle_id
        identity = participant and f"Participant {participant}", person.name or sheet.student.key
        yield *identity, person.email, score.weighted, score.lesson.worth, "-"


def _filled(name: str, scores: Scores, results: Results) -> Iterator[Row]:
    """Moodle's own worksheet, in its own language, with grades on its own scale."""
    header, *rows = results.term.worksheets[name]
    column, notes = _grade_column(rows), results.upload_notes
    assert column is not None
    graded = {}
    for sheet, score in scores:
        own = [row for row in rows if _participant(row) == score.work.moodle_id]
        own = own or [row for row in rows if sheet.student.person.email in filter(None, row)]
        if len(own) == 1:
            graded[_participant(own[0])] = sheet.student.key, score
        else:
            notes.append(f"{sheet.student.key} has no row in Moodle's worksheet for {name}.")

    yield header
    for row in rows:
        old, limit = row[column : column + 2]
        grade = old
        if found := graded.get(_participant(row)):
            key, maximum = found[0], as_number(limit) or 0.0
            if (points := scaled(found[1], maximum)) > maximum:  # Moodle would skip the row
                notes.append(f"{key}'s {number(points)} for {name} is cut to Moodle's {limit}.")
            grade = number(min(points, maximum)).replace(".", "," if "," in limit else ".")
            if old.strip() and as_number(old) != as_number(grade):
                notes.append(f"In Moodle, {key}'s {old} for {name} becomes {grade}.")
        elif name not in results.term.fresh:  # an old row would undo what was entered since
            continue
        yield *row[:column], *map(AsItWas, [grade, *row[column + 1 :]])


def _participant(row: list[str]) -> str:
    return re.sub(r"\D", "", row[0])


def _participants(worksheet: Table) -> set[str]:
    return {_participant(row) for row in worksheet[1:]} - {""}


def _grade_column(rows: Table) -> int | None:
    """The grade comes just before the maximum: the last column with one number all the way down."""
    for column in reversed(range(3, min(map(len, rows), default=0))):
        values = {row[column] for row in rows}
        if len(values) == 1 and as_number(values.pop()):
            return column - 1
    return None
