"""Moodle's grading worksheets, filled in.

Moodle skips a row whose "Last modified (grade)" is older than its own grade. So each of our rows
has the time at which that grade last changed here. A correction then imports, and a row that is
imported again leaves a later edit in Moodle alone.
"""

from collections.abc import Iterator
from datetime import datetime

from autograder.intake.worksheet import Worksheet
from autograder.policy.lateness import read_time
from autograder.results.columns import Column, GradeCell
from autograder.results.tables import AsItWas, Row, as_csv
from autograder.store.facts import number
from autograder.store.published import PublishedColumn

_HEADER = (
    *("Identifier", "Full name", "Email address"),
    *("Grade", "Maximum Grade", "Last modified (grade)"),
)
_TICK_BOX = (
    "Allow updating records that have been modified more recently in Moodle than in the spreadsheet"
)


def file_name(column: Column) -> str:
    first, *others = column.names
    return "+".join([f"moodle-{first}", *(name[:2] for name in others)]) + ".csv"


def file_text(
    column: Column, cells: list[GradeCell], published: PublishedColumn, is_just_read: bool
) -> str:
    """`is_just_read` says that this very command was given the worksheet."""
    times = {key: grade.changed_at for key, grade in published.grades.items()}
    if column.worksheet is None:
        return as_csv(_bare(column, cells, times))
    return as_csv(_filled(column, column.worksheet, cells, times, is_just_read))


def notes(column: Column, cells: list[GradeCell], published: PublishedColumn) -> Iterator[str]:
    maximum = number(column.maximum)
    if column.worksheet is None:
        yield (
            f"Moodle's worksheet for {column.title} is unknown, so its grades are out of "
            f"{maximum}, and group work would go to the wrong people. Pass it as --roster."
        )
    else:
        yield f"Import {file_name(column)} into Moodle's assignment for it, out of {maximum}."
    if any(len(published.grades[cell.sheet.student.key].known) > 1 for cell in cells):
        yield (
            f"{file_name(column)} corrects earlier grades. If Moodle's preview skips one, it was "
            f'edited there since. To replace it anyway, tick "{_TICK_BOX}".'
        )


def _bare(column: Column, cells: list[GradeCell], times: dict[str, str]) -> Iterator[Row]:
    yield _HEADER
    for cell in cells:
        student = cell.sheet.student
        identity = f"Participant {cell.participant}", student.person.name or student.key
        yield *identity, student.person.email, cell.grade, column.maximum, times[student.key]


def _filled(
    column: Column,
    worksheet: Worksheet,
    cells: list[GradeCell],
    times: dict[str, str],
    is_just_read: bool,
) -> Iterator[Row]:
    """Moodle's own worksheet, in its own language."""
    grade_column, time_column = worksheet.grade_column, worksheet.grade_time_column
    assert grade_column is not None
    # Moodle saves any comment that differs, so an old copy of the comments would undo new ones.
    width = None if is_just_read or time_column is None else time_column + 1
    ours = {cell.participant: cell for cell in cells}
    decimal_mark = "," if "," in worksheet.maximum_text[-3:] else "."

    yield worksheet.header[:width]
    for participant, original in worksheet.rows.items():
        row = list(original)
        if cell := ours.get(participant):
            row[grade_column] = number(cell.grade).replace(".", decimal_mark)
            if time_column is not None:
                changed_at = times[cell.sheet.student.key]
                row[time_column] = _later(changed_at, worksheet.graded_at(participant), column)
        elif not is_just_read:
            continue
        yield *row[:grade_column], *map(AsItWas, row[grade_column:width])


def _later(ours: str, moodles: str, column: Column) -> str:
    """Moodle's own time also moves when only a comment is saved."""
    theirs = read_time(moodles, column.lessons[0].rules.zone) if moodles else None
    if theirs is None or theirs < datetime.fromisoformat(ours):
        return ours
    return theirs.isoformat(" ")
