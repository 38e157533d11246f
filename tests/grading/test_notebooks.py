"""Notebooks as people really save and hand them in get the marks of a clean one."""

import re

import pytest

from autograder.intake.notebook import read_notebook
from autograder.planning.cells import released_cells
from autograder.planning.readings import plan
from autograder.sandbox.jobs import Limits
from tests.grading import edited_cells, saved_files
from tests.grading.handins import (
    COURSE,
    FILE,
    FIRST,
    LESSON,
    Book,
    as_bytes,
    both,
    grades,
    statuses,
    write,
)

pytestmark = pytest.mark.xdist_group("grading-notebooks")

NAME = FIRST.answer
CASES = saved_files.CASES | edited_cells.CASES


@pytest.fixture(scope="module")
def rows(grade, tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    for student, make in CASES.items():
        files = make()
        write(root / "in" / student, files if isinstance(files, dict) else {FILE: files})
    grade(root / "in", root / "out", limits=Limits(seconds=5))
    return grades(root / "out")


@pytest.mark.parametrize("student", CASES)
def test_gets_the_marks_of_a_clean_notebook(rows, student):
    assert statuses(rows, student) == ("passed", "failed"), rows[student, FIRST.id]["note"]
    for item in LESSON.exercises:
        assert rows[student, item.id]["score"] == str(item.points if item is FIRST else 0)


def test_no_other_lesson_is_seen_in_them(rows):
    assert {row["lesson"] for row in rows.values()} == {LESSON.name}


def test_notes_say_what_was_chosen(rows):
    assert (
        "a.ipynb was marked: it attempts the most" in rows["beside_a_blank_copy", FIRST.id]["note"]
    )
    note = rows["earlier_attempt_kept_above", FIRST.id]["note"]
    first, second, marked = re.findall(r"\d+", note)
    assert int(first) + 1 == int(second) == int(marked)
    assert "left out" in rows["scratch_cells_that_try_the_answer_and_go_wrong", FIRST.id]["note"]


def test_of_the_demonstrations_only_what_an_answer_uses_is_run():
    for lesson in COURSE.values():
        solved = read_notebook(as_bytes(Book(*lesson.exercises, lesson=lesson)))
        for (reading,) in plan(solved, lesson).readings.values():
            assert not [s for s in reading.statements if s.origin in ("demo", "check")]

    demos = [s for cell in released_cells(LESSON, "demo") for s in cell.statements]
    name = min(next(s.names.binds for s in demos if s.names.binds and s.names.replaces))
    for deleted in (False, True):
        book = both().answer(FIRST, f"{NAME} = {name}")
        for cell in book.of_role("demo") * deleted:
            book.cells.remove(cell)
        reading = plan(read_notebook(as_bytes(book)), LESSON).readings[FIRST.id][0]
        used = [s for s in reading.statements if s.origin == "demo"]
        assert name in used[-1].names.binds and len(used) < len(demos)
