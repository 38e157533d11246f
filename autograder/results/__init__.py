"""Turns the records and the gradebook's manual marks into tables, upload files and pages."""

from autograder.catalogue import Course
from autograder.gradebook import Gradebook
from autograder.records import Folder, Student
from autograder.results.pages import write_pages
from autograder.results.scores import Results, collect
from autograder.results.tables import write_tables
from autograder.results.uploads import write_uploads

__all__ = ["Results", "publish"]


def publish(folder: Folder, course: Course, students: list[Student], book: Gradebook) -> Results:
    results = collect(course, students, book, folder.settings())
    write_tables(folder, results)
    write_uploads(folder, results)
    write_pages(folder, results)
    return results
