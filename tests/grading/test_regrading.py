"""Later runs into the same folder, and the gradebook as nbgrader itself sees it."""

import os
import sqlite3
import sys
from pathlib import Path

import pytest
from nbgrader.api import Gradebook

from autograder import gradebook, grading
from autograder.errors import GradingError
from autograder.sandbox.jobs import Outcome
from tests.grading.handins import (
    COURSE,
    FILE,
    FIRST,
    LESSON,
    OTHER,
    SECOND,
    Book,
    both,
    coded,
    grades,
    markdown,
    right,
    statuses,
    table,
    write,
    wrong,
)


@pytest.fixture
def folders(tmp_path):
    return write(tmp_path / "in", {f"ada/{FILE}": both(), f"bob/{FILE}": Book()}), tmp_path / "out"


def opened(out):
    return Gradebook(f"sqlite:///{out / 'gradebook.db'}", gradebook.COURSE_ID)


def mark_by_hand(out, student, lesson, item, score, comment):
    """What Formgrader does."""
    with opened(out) as book:
        grade = book.find_grade(item.grade_id, lesson.name, lesson.name, student)
        grade.manual_score, grade.needs_manual_grade = score, False
        book.find_comment(
            item.answer_id, lesson.name, lesson.name, student
        ).manual_comment = comment
        book.db.commit()


def test_the_gradebook_has_nbgraders_own_schema(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    opened(tmp_path).close()
    gradebook.Gradebook(tmp_path / "ours.db").close()
    theirs, ours = (
        sorted("".join(line.split()) for line in sqlite3.connect(tmp_path / name).iterdump())
        for name in ("gradebook.db", "ours.db")
    )
    assert ours == theirs


def test_nbgrader_reads_the_scores(grade, folders):
    grade(*folders)
    with opened(folders[1]) as book:
        submission = book.find_submission(LESSON.name, "ada")
        assert submission.score == FIRST.points + SECOND.points
        assert submission.max_score == LESSON.points
        assert not submission.needs_manual_grade


def test_only_what_changed_is_run_again(grade, folders, monkeypatch):
    assert [grade(*folders).ran for _ in range(2)] == [2, 0]
    write(folders[0], {f"ada/{FILE}": both().answer(FIRST, wrong(FIRST))})
    assert grade(*folders).ran == 1
    assert statuses(grades(folders[1]), "ada") == ("failed", "passed")
    assert grade(*folders, fresh=True).ran == 2
    monkeypatch.setattr(grading, "fingerprint", lambda: "other checks")
    assert grade(*folders).ran == 2


def test_the_fingerprint_follows_the_checks(tmp_path, monkeypatch):
    monkeypatch.setattr("dp_lessons.__file__", str(tmp_path / "package" / "__init__.py"))
    prints = set()
    for tolerance in ("1e-4", "1e-5", "1e-5"):
        write(tmp_path, {"package/lessons/check.py": tolerance})
        prints.add(grading.fingerprint())
    assert len(prints) == 2


@pytest.mark.parametrize(
    ("content", "status"),
    [
        ("{", "unreadable"),
        (Book().stripped(), "not_attempted"),
        (Book().answer(FIRST, "import os; os._exit(1)"), "crashed"),
        (None, "missing"),
    ],
)
def test_a_resubmission_never_keeps_the_old_score(grade, folders, content, status):
    grade(*folders)
    (folders[0] / "ada" / FILE).unlink()
    if content:
        write(folders[0], {"ada/new.ipynb": content})
    grade(*folders)
    assert grades(folders[1])["ada", FIRST.id]["status"] == status
    with opened(folders[1]) as book:
        assert book.find_submission(LESSON.name, "ada").score == 0


def test_manual_marks_outlast_a_regrade(grade, folders):
    source, out = folders
    grade(source, out)
    mark_by_hand(out, "bob", LESSON, FIRST, 0.5, "Close <enough>")
    assert not grade(source, out, fresh=True).todo()

    write(source, {f"bob/{FILE}": Book(FIRST)})
    for _ in range(2):
        (todo,) = grade(source, out).todo()
        assert "changed since it was marked by hand" in todo.reason
    row = grades(out)["bob", FIRST.id]
    assert (row["score"], row["status"]) == ("0.5", "marked")
    assert "Close &lt;enough&gt;" in (out / "feedback" / "bob.html").read_text()


def test_next_weeks_batch_keeps_last_weeks_marks(grade, tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    grade(write(source, {f"{name}/{FILE}": both() for name in ("ada", "bob", "cy")}), out)
    for name in ("ada", "bob"):  # cy hands in last week's lesson by mistake
        (source / name / FILE).unlink()
    write(source, {"ada/next.ipynb": Book(lesson=OTHER), f"bob/{LESSON.name}.pdf": "%PDF"})
    grade(source, out)
    rows = grades(out)
    assert {statuses(rows, name) for name in ("ada", "bob", "cy")} == {("passed", "passed")}
    this_week = [rows[name, coded(OTHER)[0].id]["status"] for name in ("ada", "bob", "cy")]
    assert this_week == ["not_attempted", "unreadable", "missing"]
    assert table(out / "totals.csv")[0]["max_score"] == str(LESSON.points + OTHER.points)


def test_a_named_lesson_is_the_only_one_graded(grade, folders):
    grade(*folders, lessons=[OTHER.name[:2]])
    rows = grades(folders[1]).values()
    assert {(row["lesson"], row["status"]) for row in rows} == {(OTHER.name, "missing")}
    with pytest.raises(GradingError, match="there is no lesson 'x'"):
        grade(*folders, lessons=["x"])


def test_of_two_attempts_the_newer_is_marked_and_reported(grade, folders):
    write(folders[0], {"ada/a.ipynb": both().answer(FIRST, wrong(FIRST))})
    os.utime(folders[0] / "ada" / FILE, (0, 0))
    (todo,) = grade(*folders).todo()
    assert f"a.ipynb was marked: it is the newest. Left aside: {FILE}" in todo.reason
    assert statuses(grades(folders[1]), "ada") == ("failed", "passed")


def test_our_fault_is_no_zero_and_is_tried_again(grade, folders, sandbox, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sandbox, "run", lambda job: Outcome("grader_error", detail="Oops"))
        results = grade(*folders)
    row = grades(folders[1])["ada", FIRST.id]
    assert (row["score"], row["status"]) == ("", "grader_error")
    assert "Oops" in results.todo()[0].reason
    assert table(folders[1] / "upload" / "canvas.csv")[1][LESSON.name] == ""
    grade(*folders)
    assert statuses(grades(folders[1]), "ada") == ("passed", "passed")


def test_a_written_answer_waits_for_a_person(grade, tmp_path):
    lesson, item = next((x, e) for x in COURSE.values() for e in x.exercises if e.written)
    text = f"{right(item)}\n\n<script>alert(1)</script>"
    books = {
        "ada": Book(lesson=lesson).answer(item, text),
        "bob": Book(lesson=lesson).answer(item, text).stripped(),
        "cy": Book(lesson=lesson).after(item, markdown(text)),
        "dee": Book(lesson=lesson).stripped(),
    }
    source = write(tmp_path / "in", {f"{name}/x.ipynb": book for name, book in books.items()})
    out = tmp_path / "out"
    assert [todo.sheet.student.key for todo in grade(source, out).todo()] == ["ada", "bob", "cy"]
    assert [row["pending"] for row in table(out / "totals.csv")] == [str(item.points)] * 3 + ["0"]
    shown = (out / "autograded" / "bob" / lesson.name / f"{lesson.name}.ipynb").read_text()
    assert "alert(1)" in shown and "<script" not in shown
    with opened(out) as book:
        assert book.find_submission(lesson.name, "ada").needs_manual_grade

    mark_by_hand(out, "ada", lesson, item, item.points, "Good")
    assert len(grading.report(out).todo()) == 2
    assert grades(out)["ada", item.id]["score"] == str(item.points)


def test_a_late_batch_for_another_lesson_changes_no_earlier_mark(grade, folders):
    source, out = folders
    grade(source, out)
    (source / "ada" / FILE).unlink()
    (source / "bob" / FILE).unlink()
    grade(write(source, {"ada/next.pdf": "%PDF"}), out, lessons=[OTHER.name])
    rows = grades(out)
    assert statuses(rows, "ada") == ("passed", "passed")
    assert rows["ada", coded(OTHER)[0].id]["status"] == "unreadable"
