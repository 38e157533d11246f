"""The grade that each student should have in each assignment of an LMS, on that one's scale."""

from dataclasses import dataclass, field

from autograder.catalogue import LessonInfo
from autograder.intake.canvas_export import CanvasAssignment, CanvasExport
from autograder.intake.worksheet import Worksheet
from autograder.results.scores import Sheet
from autograder.store.facts import Assignment, Lms, Term, number

# What Canvas's export has in place of a grade. An upload must leave these students out.
_NOT_GRADED = {"EX": "is excused from", "N/A": "is not assigned"}


@dataclass
class GradeCell:
    sheet: Sheet
    grade: float | None  # None where the LMS's own entry should stand
    in_file: str = ""  # what the LMS held when its file was downloaded
    participant: str = ""  # Moodle's number
    remark: str = ""  # for the instructor, before they upload


@dataclass
class Column:
    key: str  # the same from one command to the next
    lms: Lms
    title: str
    lessons: list[LessonInfo]
    lms_maximum: float | None  # None if it is unknown, and the grades are in points
    is_in_use: bool  # the class is known to use this LMS
    file_run: int = -1  # the run that was given the LMS's own file
    worksheet: Worksheet | None = None
    cells: dict[str, GradeCell] = field(default_factory=dict)  # by student

    @property
    def maximum(self) -> float:
        return self.lms_maximum or sum(lesson.worth for lesson in self.lessons)

    @property
    def names(self) -> list[str]:
        return [lesson.name for lesson in self.lessons]

    def grade_of(self, sheet: Sheet) -> float | None:
        """An assignment has one grade, so its lessons are added up with their weights."""
        scores = [sheet.lessons[name] for name in self.names]
        if any(score.pending for score in scores) or not any(x.was_graded for x in scores):
            return None
        if worth := sum(lesson.worth for lesson in self.lessons):
            share = sum(score.weighted for score in scores) / worth
        else:  # a lesson with no weight still has a grade of its own in the LMS
            share = sum(x.points for x in scores) / sum(x.lesson.points for x in scores)
        return round(share * self.maximum, 2)


def lms_columns(term: Term, lessons: list[LessonInfo], sheets: list[Sheet]) -> list[Column]:
    """A lesson that has not come from Moodle gets a column for Canvas."""
    columns = []
    for assignment in (each for each in term.assignments if each.lms == Lms.MOODLE):
        if its_lessons := [lesson for lesson in lessons if lesson.name in assignment.lessons]:
            columns.append(_moodle_column(assignment, its_lessons, sheets))
    from_canvas = (x for each in term.assignments if each.lms == Lms.CANVAS for x in each.lessons)
    only_in_moodle = {x for each in columns for x in each.names} - {
        *from_canvas,
        *term.canvas_columns,
    }

    export = CanvasExport(term.canvas_export)
    by_assignment: dict[str, list[LessonInfo]] = {}
    for lesson in (lesson for lesson in lessons if lesson.name not in only_in_moodle):
        chosen = CanvasAssignment.of(term.canvas_columns.get(lesson.name, ""))
        by_assignment.setdefault(chosen.id if chosen else lesson.name, []).append(lesson)
    for key, its_lessons in by_assignment.items():
        columns.append(_canvas_column(key, its_lessons, sheets, term, export))
    return columns


def _canvas_column(
    key: str, lessons: list[LessonInfo], sheets: list[Sheet], term: Term, export: CanvasExport
) -> Column:
    """`key` is the assignment's id, or the name of a lesson for which Canvas will make one."""
    title = term.canvas_columns.get(lessons[0].name, key)
    if key in export.assignments:
        title = export.assignments[key].heading
    maximum = export.maximum(key) or term.canvas_maxima.get(key)
    is_in_use = any(sheet.student.person.canvas_id for sheet in sheets)
    column = Column(f"canvas {key}", Lms.CANVAS, title, lessons, maximum, is_in_use)
    column.file_run = term.canvas_export_run
    for sheet in sheets:
        student = sheet.student
        cell = GradeCell(sheet, column.grade_of(sheet), export.grade(key, student.person.canvas_id))
        if (state := _NOT_GRADED.get(cell.in_file.upper())) and cell.grade is not None:
            cell.grade = None
            cell.remark = f"{student.key} {state} {title} in Canvas, and is left out."
        column.cells[student.key] = cell
    return column


def _moodle_column(
    assignment: Assignment, lessons: list[LessonInfo], sheets: list[Sheet]
) -> Column:
    worksheet = Worksheet(assignment.worksheet) if assignment.worksheet else None
    column = Column(
        key=f"moodle {assignment.id}",
        lms=Lms.MOODLE,
        title=" and ".join(lesson.name for lesson in lessons),
        lessons=lessons,
        lms_maximum=worksheet.maximum if worksheet else None,
        is_in_use=True,
        file_run=assignment.worksheet_run,
        worksheet=worksheet,
    )
    participants = _participants(assignment, worksheet, sheets)
    for sheet in sheets:
        key = sheet.student.key
        cell = GradeCell(sheet, column.grade_of(sheet), participant=participants.get(key, ""))
        if worksheet:
            cell.in_file = worksheet.grade(cell.participant)
        if cell.grade is not None and not cell.participant:
            cell.grade = None
            cell.remark = f"{key} has no row in Moodle's worksheet for {column.title}."
        elif cell.grade is not None and cell.grade > column.maximum:  # Moodle would skip the row
            cell.remark = (
                f"{key}'s {number(cell.grade)} for {column.title} is cut to Moodle's "
                f"{number(column.maximum)}."
            )
            cell.grade = column.maximum
        column.cells[key] = cell
    return column


def _participants(
    assignment: Assignment, worksheet: Worksheet | None, sheets: list[Sheet]
) -> dict[str, str]:
    """A student whose work came some other way is found in the worksheet by address or name."""
    if worksheet is None:
        return assignment.participants
    found = {key: each for key, each in assignment.participants.items() if each in worksheet.rows}
    free_rows: dict[str, list[str]] = {}
    for participant in worksheet.rows.keys() - found.values():
        for text in {cell.strip() for cell in worksheet.rows[participant]} - {""}:
            free_rows.setdefault(text, []).append(participant)
    for student in (sheet.student for sheet in sheets if sheet.student.key not in found):
        rows = free_rows.get(student.person.email or student.person.name, [])
        if len(rows) == 1:
            found[student.key] = rows[0]
    return found
