"""Computes the results, compares them with the last ones, and writes every file that shows them."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime

from autograder.results.changes import Comparison, compare, gradebook_entry
from autograder.results.compute import Facts, Results, compute_results
from autograder.results.formgrader_notebooks import with_points_of
from autograder.results.lms.uploads import Uploads, prepare_uploads, write_uploads
from autograder.results.pages import write_pages
from autograder.results.scores import LessonScore
from autograder.results.tables import write_tables
from autograder.store.facts import Student
from autograder.store.folder import Folder, remove
from autograder.store.gradebook import COURSE_ID, Gradebook
from autograder.store.published import Published, PublishedScore
from autograder.store.upgrade import OldPublication

_CONFIG = f"""\
c = get_config()
c.CourseDirectory.course_id = "{COURSE_ID}"

# There is no such folder, so nbgrader's own autograder cannot run student code unconfined.
c.CourseDirectory.submitted_directory = ".grader/handed-in"
c.Exchange.root = ".grader"
"""
_FEEDBACK = """
# nbgrader's own feedback shows hidden inputs, so it must not land among the students' pages.
c.CourseDirectory.feedback_directory = ".grader/formgrader-feedback"
"""


@dataclass
class Publication:
    comparison: Comparison
    uploads: Uploads
    notebooks_run: int = 0  # how many this command sent to the sandbox

    @property
    def results(self) -> Results:
        return self.comparison.results


def publish(folder: Folder, facts: Facts, before: Published, gradebook: Gradebook) -> Publication:
    """What is published is saved last, so a command that is cut short lists its changes again."""
    now = _now()
    comparison = compare(before, compute_results(facts), now)
    _update_gradebook(folder, gradebook, before, comparison)
    # A new answer under a manual mark has now been noted in the gradebook.
    if (manual := gradebook.manual_marks()) != facts.manual:
        comparison = compare(before, compute_results(replace(facts, manual=manual)), now)
    uploads = prepare_uploads(comparison)
    _write_config(folder)
    write_tables(folder, comparison.results)
    write_uploads(folder, uploads, comparison)
    write_pages(folder, comparison, uploads.notes)
    folder.save_published(comparison.published)
    return Publication(comparison, uploads)


def published_by_an_old_release(facts: Facts, old: OldPublication) -> Published:
    """`facts` are those of the folder's last command."""
    published = compare(Published(facts.term.runs), compute_results(facts), _now()).published
    for column in published.columns.values():
        for key, grade in column.grades.items():
            grade.in_upload &= any((key, name) in old.in_upload for name in column.lessons)
    published.changes = old.falls
    published.changes_ever = max((fall.serial for fall in old.falls), default=0)
    return published


def _now() -> str:
    return datetime.now(UTC).isoformat(" ", "seconds")


def _update_gradebook(
    folder: Folder, gradebook: Gradebook, before: Published, comparison: Comparison
) -> None:
    """Bring the automatic scores, and the notebooks that Formgrader shows, up to date."""
    published = comparison.published.scores
    for student in comparison.results.facts.students:
        for name, earlier in before.scores.get(student.key, {}).items():
            now = published.get(student.key, {}).get(name)
            if earlier.work is not None and (now is None or now.work is None):
                gradebook.forget(student, name)
                remove(folder.formgrader_notebook(student, name).parent)
        if student.forgotten:
            folder.feedback(student).unlink(missing_ok=True)

    for sheet in comparison.results.sheets:
        student = sheet.student
        for name, score in sheet.lessons.items():
            old, new = before.scores.get(student.key, {}).get(name), published[student.key][name]
            if new.work is None or (old and old.in_gradebook == new.in_gradebook):
                continue
            changed = _changed_answers(student, score, old)
            gradebook.record(student, score.lesson, gradebook_entry(score), changed)
            stored = folder.stored_notebook(score.work.notebook)
            if stored.exists():
                shown = with_points_of(score.lesson, stored.read_bytes())
                folder.write(folder.formgrader_notebook(student, name), shown)


def _changed_answers(student: Student, score: LessonScore, old: PublishedScore | None) -> list[str]:
    """The exercises whose answer is not the one that Formgrader showed last."""
    history = student.history[score.lesson.name]
    if old and old.work is not None and old.work < len(history):
        earlier = history[old.work]
    else:  # a manual mark may have been made on work that has since been forgotten
        earlier = next((work for work in reversed(history) if work.forgotten), score.work)
    marks = score.work.marks.items()
    return [
        id for id, mark in marks if id in earlier.marks and earlier.marks[id].answer != mark.answer
    ]


def _write_config(folder: Folder) -> None:
    """What an instructor has put into the file stays."""
    path = folder.root / "nbgrader_config.py"
    text = path.read_text(encoding="utf-8") if path.exists() else _CONFIG
    folder.write(path, text if "feedback_directory" in text else text + _FEEDBACK)
