"""Upload files. They hold what the latest run graded and what has been marked by hand since."""

from autograder.config import Options
from autograder.intake.layout import Handin
from autograder.intake.roster import Roster
from autograder.results.lms import canvas, moodle
from autograder.results.scores import LessonScore, Results, Sheet
from autograder.store.folder import Folder
from autograder.store.records import Student, Term, number


def remember_lms(
    term: Term,
    roster: Roster | None,
    handins: list[tuple[Student, Handin]],
    lessons: list[str],
    options: Options,
) -> list[str]:
    """Keep the LMS's own file. Returns the lessons whose Moodle assignment the batch is."""
    term.fresh = []
    canvas.remember(term, roster, lessons, options.assignment)
    return moodle.remember(term, roster, handins, lessons, options.replace)


def begin_uploads(folder: Folder, last_run: int) -> None:
    """Set the last run's files aside, since importing one again would undo later changes."""
    aside = folder.root / "upload" / "earlier" / f"run-{last_run}"
    for path in folder.root.glob("upload/*.csv"):
        aside.mkdir(parents=True, exist_ok=True)
        path.replace(aside / path.name)


def write_uploads(folder: Folder, results: Results) -> None:
    graded: dict[str, list[tuple[Sheet, LessonScore]]] = {x.name: [] for x in results.lessons}
    for sheet in results.sheets:
        for name, score in sheet.lessons.items():
            work, final = score.work, number(score.final)
            if name not in sheet.student.lessons:
                continue
            if work.uploaded != final:
                if work.uploaded is not None or work.changed_in:  # format 1 did not keep it
                    work.upload_run = results.term.runs
                work.uploaded = final
            if work.upload_run >= results.term.runs and final and score.was_graded:
                graded[name].append((sheet, score))
        folder.save(sheet.student)

    files = canvas.files(graded, results) | moodle.files(graded, results)
    for path in (
        *folder.root.glob("upload/canvas-*.csv"),
        *folder.root.glob("upload/moodle-*.csv"),
    ):
        if path.name not in files:
            path.unlink()
    for name, text in files.items():
        folder.write(folder.root / "upload" / name, text)
