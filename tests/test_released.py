"""What users stored with earlier releases opens whole. See tests/released."""

import csv
import json
import shutil
import zipfile
from pathlib import Path

import pytest

import dp_lessons
from autograder.grading import Options, grade, report
from autograder.intake.cells import attempts
from autograder.intake.notebook import read_notebook
from autograder.store import formats
from autograder.store.records import Mark, Person, Student, Term, Work
from tests.grading.handins import COURSE

FORMAT_1 = Path(__file__).parent / "released" / "format_1"


def rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def test_a_graded_folder_keeps_every_mark_and_can_be_graded_into(tmp_path):
    shutil.unpack_archive(FORMAT_1 / "grades.zip", tmp_path)
    out = tmp_path / "grades"
    before = {name: rows(out / name) for name in ("grades.csv", "totals.csv")}
    waiting = [todo.reason for todo in report(out).todo()]
    assert {name: rows(out / name) for name in before} == before
    assert len(waiting) == 3 and any("late" in reason for reason in waiting)
    assert "the <em>schedule</em> is not" in (out / "feedback/halfwayb_12.html").read_text()
    assert rows(out / "upload/moodle-10_capstone.csv")[1][4] == "26.09"
    assert rows(out / "upload/canvas.csv")[0][5] == "Lost buffers (77)"

    for download, roster in (("canvas.zip", "canvas.csv"), ("moodle.zip", "worksheet.csv")):
        results = grade(FORMAT_1 / download, out, Options(FORMAT_1 / roster))
        assert rows(out / "totals.csv")[0] == before["totals.csv"][0]
        assert [row[:4] for row in rows(out / "totals.csv")] == [
            r[:4] for r in before["totals.csv"]
        ]
        assert not results.lowered()
        assert not [todo for todo in results.todo() if "has changed" in todo.reason]


def test_a_learners_folder_keeps_its_progress_and_its_notebook_is_graded(tmp_path):
    shutil.unpack_archive(FORMAT_1 / "work.zip", tmp_path)
    lesson = dp_lessons.status(tmp_path / "work").standings[2]
    assert list(lesson.statuses.values()) == ["passed", "passed", "failed", "not_attempted"]
    scores = grade(tmp_path / "work", tmp_path / "out").scores()
    assert [score.status for _, _, score in scores] == list(lesson.statuses.values())


def test_an_untouched_notebook_of_an_earlier_release_attempts_nothing():
    with zipfile.ZipFile(FORMAT_1 / "notebooks.zip") as archive:
        notebooks = {name[:-6]: read_notebook(archive.read(name)) for name in archive.namelist()}
    assert len(notebooks) == 11
    assert [name for name, each in notebooks.items() if attempts(each, COURSE[name])] == []


@pytest.mark.parametrize("record", [Mark("passed"), Person(), Work({}), Student("a"), Term()])
def test_every_field_of_a_record_has_a_stored_key(record):
    student = Student("a", lessons={"x": Work({"y": Mark("passed")})})
    stored = json.dumps([formats.student_document(student), formats.term_document(Term())])
    assert [name for name in vars(record) if f'"{name}":' not in stored] == []
