"""The upload files. They hold what the last run graded, and every grade that has changed since."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from autograder.results.changes import Comparison
from autograder.results.columns import Column, GradeCell
from autograder.results.lms import canvas, moodle
from autograder.results.lms_grades import is_edit
from autograder.store.facts import Lms, Term, number
from autograder.store.folder import Folder
from autograder.store.published import PublishedColumn
from dp_lessons.render.wording import some_of


@dataclass
class Uploads:
    files: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # to read before importing them


def prepare_uploads(comparison: Comparison) -> Uploads:
    uploads, for_canvas = Uploads(), []
    term = comparison.results.facts.term
    uses_moodle = any(column.lms == Lms.MOODLE for column in comparison.results.columns)
    for column in comparison.results.columns:
        published = comparison.published.columns[column.key]
        cells = [cell for key, cell in column.cells.items() if published.grades[key].in_upload]
        is_just_read = comparison.is_new_run and column.file_run == term.runs
        if cells and column.lms == Lms.MOODLE:
            text = moodle.file_text(column, cells, published, is_just_read)
            uploads.files[moodle.file_name(column)] = text
            uploads.notes += moodle.notes(column, cells, published)
        elif cells and (column.is_in_use or not uses_moodle):
            for_canvas.append((column, cells))
            if column.is_in_use:
                uploads.notes += canvas.notes(column, cells, term)
        uploads.notes += _notes_on_students(column, cells, published, term)

    canvas_files = canvas.files(for_canvas)
    uploads.files |= canvas_files
    if len(canvas_files) > 1 and for_canvas[0][0].is_in_use:
        uploads.notes.append(f"For Canvas, import each of {', '.join(canvas_files)}.")
    if comparison.left_behind:
        uploads.notes.append(
            f"The last upload files have moved to upload/earlier/run-{comparison.previous_run}. If "
            "you have not imported them yet, do that first."
        )
    return uploads


def write_uploads(folder: Folder, uploads: Uploads, comparison: Comparison) -> None:
    home = folder.root / "upload"
    aside = home / "earlier" / f"run-{comparison.previous_run}"
    # Importing an old file again would undo later changes, so it must not lie among the new ones.
    if comparison.is_new_run and not aside.exists():
        for path in list(home.glob("*.csv")):
            aside.mkdir(parents=True, exist_ok=True)
            path.replace(aside / path.name)
    for path in (*home.glob("canvas*.csv"), *home.glob("moodle-*.csv")):
        if path.name not in uploads.files:
            path.unlink()
    for name, text in uploads.files.items():
        folder.write(home / name, text)


def _notes_on_students(
    column: Column, uploaded: list[GradeCell], published: PublishedColumn, term: Term
) -> Iterator[str]:
    is_current = bool(uploaded) or not set(column.names).isdisjoint(term.latest)
    is_file_new = bool(column.lms_maximum) and column.file_run == term.runs
    lms, title, not_imported = column.lms, column.title, []
    for key, cell in column.cells.items():
        grade = published.grades[key]
        if cell.remark and (is_current or _is_in_last_run(cell, column, term)):
            yield cell.remark
        if cell.grade is None:
            continue
        differs = is_edit(cell.in_file, [cell.grade])
        if grade.in_upload and differs:
            yield f"In {lms}, {key}'s {cell.in_file} for {title} becomes {number(cell.grade)}."
        elif is_current and is_edit(cell.in_file, grade.known):
            yield (
                f"In {lms}, {key}'s grade for {title} has been changed to {cell.in_file}. That "
                f"stands, and our {number(cell.grade)} is left out."
            )
        elif is_file_new and not grade.in_upload:
            shows_an_earlier_grade = differs and not is_edit(cell.in_file, grade.known)
            if shows_an_earlier_grade or not cell.in_file:
                not_imported.append(key)
    if not_imported:
        yield (
            f"The roster from {lms} lacks the latest grade for {title} of {some_of(not_imported)}. "
            "If you never imported that upload, grade that assignment's download again."
        )


def _is_in_last_run(cell: GradeCell, column: Column, term: Term) -> bool:
    return any(cell.sheet.lessons[name].work.last_run == term.runs for name in column.names)
