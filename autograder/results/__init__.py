"""Turns the records and the gradebook's manual marks into tables, upload files and pages."""

from autograder.catalogue import Course
from autograder.policy.applying import with_students
from autograder.results.formgrader import write_config
from autograder.results.lms import write_uploads
from autograder.results.pages import write_pages
from autograder.results.rules import notes_on_rules, update_gradebook
from autograder.results.scores import Results, collect
from autograder.results.tables import write_tables
from autograder.store.folder import Folder
from autograder.store.gradebook import Gradebook
from autograder.store.records import Student, Term

__all__ = ["Results", "publish"]


def publish(
    folder: Folder,
    course: Course,
    students: list[Student],
    book: Gradebook,
    term: Term | None = None,
    new_rules: bool = False,
) -> Results:
    course, faults = with_students(course, [each for each in students if not each.forgotten])
    results = collect(course, students, book, term or folder.load()[0])
    results.policy_notes = [*(f"{f}." for f in faults), *notes_on_rules(results, new_rules)]
    update_gradebook(results, book, new_rules)
    write_config(folder)
    write_tables(folder, results)
    write_uploads(folder, results)
    write_pages(folder, results)
    return results
