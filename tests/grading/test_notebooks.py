"""Notebooks as people really save and hand them in get the marks of a clean one."""

import inspect
import re
import tracemalloc

import pytest

from autograder.sandbox.jobs import Limits
from dp_lessons.workspace.saved_notebook import run_saved
from tests.grading import edited_cells, saved_files
from tests.grading.handins import (
    FILE,
    FIRST,
    LESSON,
    SECOND,
    clean,
    grades,
    statuses,
    write,
)

pytestmark = pytest.mark.xdist_group("grading-notebooks")

CASES = saved_files.CASES | edited_cells.CASES


@pytest.fixture(scope="module")
def rows(grade, tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    for student, make in CASES.items():
        files = make()
        write(root / "in" / student, files if isinstance(files, dict) else {FILE: files})
    grade(root / "in", root / "out", limits=Limits(seconds=3))
    return grades(root / "out")


@pytest.mark.parametrize("student", CASES)
@pytest.mark.slow
def test_gets_the_marks_of_a_clean_notebook(rows, student):
    assert statuses(rows, student) == ("passed", "failed"), rows[student, FIRST.id]["note"]
    for item in LESSON.exercises:
        assert rows[student, item.id]["score"] == str(item.points if item is FIRST else 0)


@pytest.mark.slow
def test_no_other_lesson_is_seen_in_them(rows):
    assert {row["lesson"] for row in rows.values()} == {LESSON.name}


@pytest.mark.slow
def test_notes_say_what_was_chosen(rows):
    note = rows["beside_a_blank_copy", FIRST.id]["note"]
    assert "a.ipynb was marked: it attempts the most" in note
    note = rows["earlier_attempt_kept_above", FIRST.id]["note"]
    first, second, check = map(int, re.findall(r"\d+", note))
    assert first + 2 == second + 1 == check
    note = rows["scratch_cells_that_try_the_answer_and_go_wrong", FIRST.id]["note"]
    assert "was interrupted after 3 s" in note and "was left out" in note


@pytest.mark.slow
def test_the_learners_own_check_agrees(tmp_path):
    """One notebook with much of what sets a kernel apart from plain Python."""
    book = edited_cells.slow_experiment_after_the_definition(1)
    book.before(SECOND, "%%writefile mine.py\nx = 1", "import mine\n!ls\n%time y = mine.x")
    book.after(SECOND, f"ex = dp_lessons.exercise({FIRST.id!r})\nex.check(None)", wanted="check")
    book.cells[:] = [cell for cell in book.cells if cell not in book.of_role("demo")]
    results = run_saved(write(tmp_path, {FILE: book}) / FILE).results
    found = {item.id: each.status for item, each in results.items()}
    assert (found[FIRST.id], found[SECOND.id]) == ("passed", "failed")
    assert Limits().seconds == inspect.signature(run_saved).parameters["timeout"].default


@pytest.mark.slow
def test_the_learners_check_keeps_no_output_but_its_verdicts(tmp_path):
    book = clean().before(FIRST, "for _ in range(100):\n    print('x' * 2**20, flush=True)")
    book.cells[:] = [cell for cell in book.cells if cell not in book.of_role("demo")]
    tracemalloc.start()
    try:
        results = run_saved(write(tmp_path, {FILE: book}) / FILE).results
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 50 * 2**20 and "passed" in [each.status for each in results.values()]
