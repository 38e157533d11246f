"""The released course under stock nbgrader."""

import subprocess
import sys

import nbformat
import pytest
from nbgrader.api import Gradebook
from nbgrader.validator import Validator

from autograder.course.notebooks import learner_notebook
from autograder.release import build_release
from autograder.store.gradebook import COURSE_ID
from dp_lessons.lessons import all_lessons
from tests.grading.handins import FILE, FIRST, LESSON, SECOND, right, write, wrong

pytestmark = pytest.mark.xdist_group("grading-release")


@pytest.fixture(scope="module")
def course(tmp_path_factory):
    root = tmp_path_factory.mktemp("nbgrader")
    build_release(root, all_lessons())
    return root


def attempt(course, stream):
    """The released notebook with all right but FIRST, and later cells writing to `stream`."""
    notebook = nbformat.read(course / "release" / LESSON.name / FILE, as_version=4)
    answers = {item.answer_id: right(item) for item in LESSON.exercises}
    answers[FIRST.answer_id] = wrong(FIRST)
    noise = f"get_ipython().events.register('post_run_cell', lambda _: print(1, file=sys.{stream}))"
    answers[SECOND.answer_id] += f"\nimport sys\n{noise}"
    for cell in notebook.cells:
        cell.source = answers.get(cell.id, cell.source)
    return nbformat.writes(notebook)


def test_released_notebooks_are_the_learners(course):
    for lesson in all_lessons():
        (path,) = (course / "release" / lesson.name).iterdir()
        released, expected = (
            [(cell.id, cell.cell_type, cell.source) for cell in notebook.cells]
            for notebook in (nbformat.read(path, as_version=4), learner_notebook(lesson))
        )
        assert released == expected


@pytest.mark.slow
def test_stock_autograde_gives_the_right_marks_and_a_new_release_keeps_them(course):
    write(
        course,
        {f"submitted/ada/{LESSON.name}/{FILE}": attempt(course, "stderr")},
    )
    subprocess.run(
        [sys.executable, "-m", "nbgrader", "autograde", LESSON.name], cwd=course, check=True
    )
    build_release(course, [lesson for lesson in all_lessons() if lesson.name == LESSON.name])
    with Gradebook(f"sqlite:///{course / 'gradebook.db'}", COURSE_ID) as book:
        for item in LESSON.exercises:
            grade = book.find_grade(item.grade_id, LESSON.name, LESSON.name, "ada")
            assert grade.score == (0 if item is FIRST else item.points)
    assert "hidden.require" in (course / "autograded" / "ada" / LESSON.name / FILE).read_text()


@pytest.mark.slow
def test_validate_names_the_failing_exercise(course, tmp_path):
    write(tmp_path, {FILE: attempt(course, "stdout")})
    results = Validator().validate(str(tmp_path / FILE))
    assert list(results) == ["failed"]
    assert [FIRST.id in failure["source"] for failure in results["failed"]] == [True]
