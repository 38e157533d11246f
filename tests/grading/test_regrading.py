"""Later runs into the same folder, and the gradebook as nbgrader itself sees it."""

import os
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from autograder import grading, session
from autograder.errors import GradingError
from autograder.sandbox.jobs import Stopped
from autograder.store import gradebook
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
    gradebook_of,
    grades,
    mark_by_hand,
    markdown,
    right,
    solving,
    statuses,
    table,
    write,
    wrong,
)


@pytest.fixture
def folders(tmp_path):
    return write(tmp_path / "in", {f"ada/{FILE}": both(), f"bob/{FILE}": Book()}), tmp_path / "out"


@pytest.mark.slow
def test_the_gradebook_has_nbgraders_own_schema(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    gradebook_of(tmp_path).close()
    gradebook.Gradebook(tmp_path / "ours.db").close()
    theirs, ours = (
        sorted("".join(line.split()) for line in sqlite3.connect(tmp_path / name).iterdump())
        for name in ("gradebook.db", "ours.db")
    )
    assert ours == theirs


def test_nbgrader_reads_the_scores(grade, folders):
    grade(*folders)
    with gradebook_of(folders[1]) as book:
        submission = book.find_submission(LESSON.name, "ada")
        assert submission.score == FIRST.points + SECOND.points
        assert submission.max_score == LESSON.points
        assert not submission.needs_manual_grade


@pytest.mark.slow
def test_only_what_changed_is_run_again(grade, folders, monkeypatch):
    assert [grade(*folders).notebooks_run for _ in range(2)] == [1, 0]
    write(folders[0], {f"ada/{FILE}": both().answer(FIRST, wrong(FIRST))})
    assert grade(*folders).notebooks_run == 1
    assert statuses(grades(folders[1]), "ada") == ("failed", "passed")
    assert grade(*folders, fresh=True).notebooks_run == 1
    monkeypatch.setattr(session, "fingerprint", lambda: "other checks")
    assert grade(*folders).notebooks_run == 1


def test_the_fingerprint_follows_the_checks(tmp_path, monkeypatch):
    monkeypatch.setattr("dp_lessons.__file__", str(tmp_path / "package" / "__init__.py"))
    prints = set()
    for tolerance in ("1e-4", "1e-5", "1e-5"):
        write(tmp_path, {"package/lessons/check.py": tolerance})
        prints.add(session.fingerprint())
    assert len(prints) == 2


def test_the_fingerprint_follows_the_installed_packages(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    before = session.fingerprint()
    (tmp_path / "einops.py").touch()
    assert session.fingerprint() != before


@pytest.mark.parametrize(
    ("content", "status"),
    [
        ("{", "unreadable"),
        (Book().stripped(), "not_attempted"),
        (Book().answer(FIRST, "import os; os._exit(1)"), "crashed"),
        (None, "missing"),
    ],
)
@pytest.mark.slow
def test_with_replace_nothing_keeps_the_old_score(grade, folders, content, status):
    grade(*folders)
    (folders[0] / "ada" / FILE).unlink()
    if content:
        write(folders[0], {"ada/new.ipynb": content})
    grade(*folders, replace=True)
    assert grades(folders[1])["ada", FIRST.id]["status"] == status
    with gradebook_of(folders[1]) as book:
        assert book.find_submission(LESSON.name, "ada").score == 0


def test_manual_marks_outlast_a_regrade(grade, folders):
    source, out = folders
    grade(source, out)
    mark_by_hand(out, "bob", LESSON, FIRST, 0.5, "Close <enough>")
    assert ["blank" in todo.reason for todo in grade(source, out, fresh=True).results.todo] == [
        True
    ]

    write(source, {f"bob/{FILE}": Book(FIRST)})
    for _ in range(2):
        (todo,) = grade(source, out).results.todo
        assert "changed since it was marked by hand" in todo.reason
    row = grades(out)["bob", FIRST.id]
    assert (row["score"], row["status"]) == ("0.5", "marked")
    assert "Close &lt;enough&gt;" in (out / "feedback" / "bob.html").read_text()


@pytest.mark.slow
def test_next_weeks_batch_keeps_last_weeks_marks(grade, tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    grade(write(source, {f"{name}/{FILE}": both() for name in ("ada", "bob", "cy")}), out)
    for name in ("ada", "bob"):  # cy hands in last week's lesson by mistake
        (source / name / FILE).unlink()
    write(source, {"ada/next.ipynb": Book(lesson=OTHER), f"bob/{LESSON.name}.pdf": "%PDF"})
    write(source, {"dee/next.ipynb": solving(1, OTHER), "eve/next.ipynb": solving(1, OTHER)})
    grade(source, out)
    rows = grades(out)
    assert {statuses(rows, name) for name in ("ada", "bob", "cy")} == {("passed", "passed")}
    this_week = [rows[name, coded(OTHER)[0].id]["status"] for name in ("ada", "bob", "cy")]
    assert this_week == ["not_attempted", "unreadable", "missing"]
    assert table(out / "totals.csv")[0]["max_score"] == str(LESSON.points + OTHER.points)


def test_a_named_lesson_is_the_only_one_graded(grade, folders):
    write(folders[0], {"ada/next.ipynb": solving(1, OTHER)})
    grade(*folders, lessons=[OTHER.name[:2]])
    assert {row["lesson"] for row in grades(folders[1]).values()} == {OTHER.name}
    with pytest.raises(GradingError, match="there is no lesson 'x'"):
        grade(*folders, lessons=["x"])


@pytest.mark.slow
def test_of_two_attempts_the_newer_is_marked_and_reported(grade, folders):
    write(folders[0], {"ada/a.ipynb": both().answer(FIRST, wrong(FIRST))})
    os.utime(folders[0] / "ada" / FILE, (0, 0))
    todo, _ = grade(*folders).results.todo
    assert f"a.ipynb was marked: it is the newest. Left aside: {FILE}" in todo.reason
    assert statuses(grades(folders[1]), "ada") == ("failed", "passed")


@pytest.mark.slow
def test_our_fault_is_no_zero_and_is_tried_again(grade, folders, sandbox, monkeypatch):
    def kernel(job):
        raise Stopped("grader_error", "Oops", final=True)

    with monkeypatch.context() as patch:
        patch.setattr(sandbox, "kernel", kernel)
        results = grade(*folders)
    row = grades(folders[1])["ada", FIRST.id]
    assert (row["score"], row["status"]) == ("", "grader_error")
    assert "Oops" in results.results.todo[0].reason
    assert "ada" not in (folders[1] / "upload" / "canvas.csv").read_text()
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
    todo = grade(source, out).results.todo
    assert [item.student for item in todo if "written" in item.reason] == ["ada", "bob", "cy"]
    assert [row["pending"] for row in table(out / "totals.csv")] == [str(item.points)] * 3 + ["0"]
    shown = (out / "autograded" / "bob" / lesson.name / f"{lesson.name}.ipynb").read_text()
    assert "alert(1)" in shown and "<script" not in shown
    with gradebook_of(out) as book:
        assert book.find_submission(lesson.name, "ada").needs_manual_grade

    mark_by_hand(out, "ada", lesson, item, item.points, "Good")
    assert len(grading.report(out).results.todo) == len(todo) - 1
    assert grades(out)["ada", item.id]["score"] == str(item.points)


@pytest.mark.slow
def test_a_worker_killed_from_outside_costs_no_mark(grade, tmp_path):
    name = f"killme{os.getpid()}"
    source = f"import subprocess\nsubprocess.run(['bash', '-c', 'exec -a {name} sleep 1.5'])"
    write(tmp_path, {"in/ada/w.ipynb": both().answer(FIRST, f"{source}\n{right(FIRST)}")})
    with ThreadPoolExecutor() as pool:
        run, found = pool.submit(grade, tmp_path / "in", tmp_path / "out"), []
        while not found and not run.done():
            processes = psutil.process_iter(["cmdline"], ad_value=[])
            found = [p for p in processes if name in p.info["cmdline"][:1]]
        found[0].parent().kill()
        run.result()
    assert statuses(grades(tmp_path / "out"), "ada") == ("passed", "passed")


@pytest.mark.slow
def test_a_crash_is_never_cached(grade, tmp_path):
    write(tmp_path, {"in/ada/w.ipynb": Book().answer(FIRST, "import os; os.kill(os.getpid(), 9)")})
    assert [grade(tmp_path / "in", tmp_path / "out").notebooks_run for _ in range(2)] == [1, 1]
