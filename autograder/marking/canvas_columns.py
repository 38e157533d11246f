"""Chooses the column of Canvas's gradebook that each lesson's grades go into."""

import re

from autograder.catalogue import Course, LessonInfo
from autograder.errors import GradingError
from autograder.intake.canvas_export import CanvasAssignment, CanvasExport
from autograder.intake.words import plain
from autograder.store.facts import Table, Term

# Such as "Week 2: " or "HW 3 - ". An exam's number is not among them, lest "Exam 2: Final" match.
_NUMBERING = re.compile(
    r"^\W*(week|lesson|homework|hw|assignment|lab|exercise|notebook|unit|module|part)?\W*\d+\W*",
    re.I,
)


def keep_export(term: Term, table: Table) -> None:
    """If the roster is Canvas's export. A maximum is kept even if a later export lacks it."""
    if not CanvasExport(table).assignments:
        return
    for export in (CanvasExport(term.canvas_export), CanvasExport(table)):
        for id in export.assignments:
            if maximum := export.maximum(id):
                term.canvas_maxima[id] = maximum
    term.canvas_export, term.canvas_export_run = table, term.runs


def name_column(term: Term, lessons: list[str], wanted: str) -> None:
    """For --assignment, which is a title, an id or a whole heading."""
    export = CanvasExport(term.canvas_export)
    assignments = export.assignments.values()
    found = [each for each in assignments if wanted.strip() in (each.title, each.id, each.heading)]
    if len(found) != 1:
        known = ", ".join(each.heading for each in assignments)
        known = known or "none: pass Canvas's gradebook export as --roster"
        raise GradingError(f"{wanted!r} is not one of Canvas's assignments, which are {known}")
    heading = found[0].heading
    if found[0].id not in term.canvas_maxima and not export.maximum(found[0].id):
        raise GradingError(f"the export gives no Points Possible for {heading}. Download it again")
    for name in _lessons_in(term, found[0]):
        if name not in lessons:
            raise GradingError(
                f"{heading} is the assignment for {name}, not {', '.join(lessons)}. To free it, "
                f"grade {name} again with its own --assignment, or forget that lesson"
            )
    _free(term, found[0])
    term.canvas_columns |= dict.fromkeys(lessons, heading)


def match_titles(term: Term, course: Course) -> None:
    """Give each lesson that has no column the one that has its whole title, if only one does."""
    export = CanvasExport(term.canvas_export)
    for name in term.counted:
        chosen = CanvasAssignment.of(term.canvas_columns.get(name, ""))
        if name not in course or (chosen and chosen.id in export.assignments):
            continue
        found = [each for each in export.assignments.values() if _has_title(each, course[name])]
        if len(found) == 1 and not _lessons_in(term, found[0]) and export.maximum(found[0].id):
            _free(term, found[0])
            term.canvas_columns[name] = found[0].heading


def _has_title(assignment: CanvasAssignment, lesson: LessonInfo) -> bool:
    titles = plain(lesson.title), plain(lesson.slug)
    return plain(_NUMBERING.sub("", assignment.title)) in titles


def _lessons_in(term: Term, assignment: CanvasAssignment) -> list[str]:
    columns = term.canvas_columns.items()
    ending = f"({assignment.id})"
    return [name for name, heading in columns if heading.endswith(ending) and name in term.counted]


def _free(term: Term, assignment: CanvasAssignment) -> None:
    """A forgotten lesson must not share the column if it is brought back."""
    for name, heading in list(term.canvas_columns.items()):
        if heading.endswith(f"({assignment.id})"):
            del term.canvas_columns[name]
