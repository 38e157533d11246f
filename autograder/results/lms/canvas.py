"""Files for Canvas's grade import, which posts every cell that differs, blank ones included."""

from collections import defaultdict
from collections.abc import Iterator

from autograder.intake.canvas_export import CanvasAssignment, CanvasExport
from autograder.results.columns import Column, GradeCell
from autograder.results.tables import Row, as_csv
from autograder.store.facts import Student, Term, number

_IDENTITY = ("Student", "ID", "SIS User ID", "SIS Login ID", "Section")


def files(uploads: list[tuple[Column, list[GradeCell]]]) -> dict[str, str]:
    """Columns share a file only if they are for the same students, so that no cell is blank."""
    together = defaultdict(list)
    for column, cells in uploads:
        together[tuple(cell.sheet.student.key for cell in cells)].append(column)
    largest_first = sorted(together.items(), key=lambda group: -len(group[0]) * len(group[1]))
    written: dict[str, str] = {}
    for keys, columns in largest_first:
        rows: list[Row] = [
            (*_IDENTITY, *(column.title for column in columns)),
            ("Points Possible", "", "", "", "", *(column.maximum for column in columns)),
        ]
        for key in keys:
            student = columns[0].cells[key].sheet.student
            rows.append((*_identity(student), *(column.cells[key].grade for column in columns)))
        name = f"canvas-{columns[0].names[0]}.csv" if written else "canvas.csv"
        written[name] = as_csv(rows)
    return written


def notes(column: Column, cells: list[GradeCell], term: Term) -> Iterator[str]:
    """What to know before importing these cells of the column."""
    lessons, maximum = ", ".join(column.names), number(column.maximum)
    assignments = CanvasExport(term.canvas_export).assignments
    chosen = CanvasAssignment.of(column.title)
    if chosen is None:
        remedy = "pass Canvas's gradebook export as --roster"
        if assignments:
            headings = ", ".join(each.heading for each in assignments.values())
            remedy = f"pick one of {headings} with --assignment (ASSIGNMENT)"
        yield (
            f"No column of Canvas's is known to be {lessons}, so the import makes a new "
            f"assignment out of {maximum}. To use one that exists, {remedy}."
        )
    else:
        yield f"{lessons} goes into Canvas's {column.title}, out of {maximum}."
        if chosen.id not in assignments or column.lms_maximum is None:
            yield (
                f"The last export from Canvas lacks {column.title} or its maximum. Pass a whole "
                "export as --roster before you import."
            )
        elif column.file_run != term.runs:
            yield (
                f"For {lessons}, an earlier export from Canvas was used. Pass a new one as "
                "--roster, or later excusals and edits would be replaced unseen."
            )
    if any(cell.sheet.lessons[name].penalty for cell in cells for name in column.names):
        yield (
            f"The grades for {lessons} include late penalties, since that work did not come "
            "through Canvas. Do not mark it as late there too."
        )


def _identity(student: Student) -> Row:
    person = student.person
    login = person.login or ("" if person.canvas_id or person.id else student.key)
    return person.name or student.key, person.canvas_id, person.id, login, person.section
