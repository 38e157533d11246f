"""`dp-grade` from end to end."""

import contextlib
import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
import zipfile

import psutil
import pytest

from autograder import cli
from autograder.course.sample_class import write_sample_class
from tests.grading.conftest import using
from tests.grading.handins import (
    COURSE,
    FILE,
    FIRST,
    LESSON,
    Book,
    both,
    grades,
    right,
    table,
    write,
    wrong,
)


def start(*args):
    command = [sys.executable, "-m", "autograder", *map(str, args)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.02)


@pytest.mark.slow
def test_without_submissions_the_sample_class_is_graded(sandbox, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = [*list(COURSE)[:6], "10_capstone"]
    with using(sandbox):
        assert cli.main(["grade"]) == 0
        said = capsys.readouterr()
        assert cli.main(["grade", "--lesson", "10"]) == 0
    assert "no submissions/ folder" in said.err
    assert "Lessons: 00, 01, 02, 03, 04, 05." in said.out and "For all of them" in said.out
    assert not (tmp_path / "grades").exists()

    rows = grades(tmp_path / "build" / "sample-grades")
    for item in (item for name in names for item in COURSE[name].exercises):
        assert rows["blank", item.id]["status"] == "not_attempted"
        for student in ("solved", "alternative"):
            row = rows[student, item.id]
            assert row["status"] == ("needs_marking" if item.written else "passed"), row
        if not item.written:
            assert rows["tempting", item.id]["status"] == "failed", rows["tempting", item.id]
    report = (tmp_path / "build" / "sample-grades" / "report.html").read_text()
    assert "Held" not in report and "machine may be" not in report
    totals = {row["student"]: row for row in table(tmp_path / "build/sample-grades/totals.csv")}
    solved = totals["solved"]
    assert int(solved["score"]) + int(solved["pending"]) == int(solved["max_score"])
    assert totals["blank"]["score"] == totals["tempting"]["score"] == "0"


@pytest.mark.slow
def test_every_reference_gets_full_marks(grade, tmp_path):
    write_sample_class(tmp_path / "class")
    (tmp_path / "in").mkdir()
    (tmp_path / "class" / "solved").rename(tmp_path / "in" / "solved")
    grade(tmp_path / "in", tmp_path / "out")
    rows = grades(tmp_path / "out")
    for item in (item for lesson in COURSE.values() for item in lesson.exercises):
        row = rows["solved", item.id]
        assert row["status"] == ("needs_marking" if item.written else "passed"), row


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["grade", "submissions"], "submissions does not exist"),
        (["grade", "."], "holds no student's folder"),
        (["grade", ".", "--out", "."], "name another folder"),
        (["grade", ".", "--roster", "r.csv"], "cannot read the roster r.csv"),
        (["report"], "nothing has been graded"),
        (["formgrader", "--out", "x"], "nothing has been graded into x"),
    ],
)
def test_refusals(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    assert cli.main(arguments) == 2
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="uses signals")
@pytest.mark.slow
def test_after_a_kill_two_runs_at_once_give_the_undisturbed_marks(grade, tmp_path):
    answers = [
        f"{(right, wrong)[n % 2](FIRST)}\nimport time; time.sleep(0.1)  # {n}" for n in range(8)
    ]
    files = {f"s{n:02}/{FILE}": Book().answer(FIRST, text) for n, text in enumerate(answers)}
    source, out = write(tmp_path / "in", files), tmp_path / "out"
    grade(source, tmp_path / "undisturbed")

    with start("grade", source, "--out", out, "--jobs", 1) as run:
        wait_until(lambda: len(list(out.glob(".grader/notebooks/*"))) >= 2, run)
        children = psutil.Process(run.pid).children(recursive=True)
        run.kill()
    assert not (out / "grades.csv").exists()
    _, alive = psutil.wait_procs(children, timeout=1)
    assert children and all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    with contextlib.closing(sqlite3.connect(out / "gradebook.db")) as book:
        assert book.execute("PRAGMA integrity_check").fetchone() == ("ok",)

    runs = [start("grade", source, "--out", out) for _ in range(2)]
    said = [run.communicate()[0] for run in runs]
    assert [run.returncode for run in runs] == [0, 0], said
    ran = sorted(int(text.split("Ran ")[1].split()[0]) for text in said)
    assert ran[0] == 0 < ran[1] <= len(answers) - 2
    for name in ("grades.csv", "totals.csv"):
        assert (out / name).read_text() == (tmp_path / "undisturbed" / name).read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="uses signals")
@pytest.mark.slow
def test_an_interrupt_stops_the_workers_and_stores_no_verdict(tmp_path):
    source = write(tmp_path / "in", {f"ada/{FILE}": Book().answer(FIRST, "while True: pass")})
    with start("grade", source, "--out", tmp_path / "out") as run:
        process = psutil.Process(run.pid)
        # Until it has described the course, the sandbox's forks only probe the confinement.
        wait_until(lambda: list(tmp_path.glob("out/.grader/cache/*/*.json")), run)
        wait_until(lambda: len(process.children(recursive=True)) >= 3, run)
        run.send_signal(signal.SIGINT)
        assert "carry on" in run.communicate(timeout=20)[0]
    assert run.returncode == 130
    cached = [json.loads(file.read_text()) for file in tmp_path.glob("out/.grader/cache/*/*")]
    assert [list(entry) for entry in cached] == [list(COURSE)]  # the course's description alone


@pytest.mark.skipif(sys.platform != "linux", reason="Gradescope runs Linux")
@pytest.mark.slow
def test_the_gradescope_autograder_runs_from_its_zip(tmp_path):
    assert cli.main(["gradescope", "--out", str(tmp_path / "g.zip"), "--lesson", LESSON.slug]) == 0
    with zipfile.ZipFile(tmp_path / "g.zip") as archive:
        assert not [name for name in archive.namelist() if "/fixes/" in name or "/answers/" in name]
        archive.extractall(tmp_path / "source")
    subprocess.run(["bash", "-n", tmp_path / "source" / "setup.sh"], check=True)
    write(tmp_path, {"submission/mine (1).ipynb": both().answer(FIRST, wrong(FIRST))})
    where = {"AUTOGRADER_ROOT": str(tmp_path), "AUTOGRADER_PYTHON": sys.executable}
    subprocess.run(["bash", tmp_path / "source/run_autograder"], env=os.environ | where, check=True)

    tests = json.loads((tmp_path / "results" / "results.json").read_text())["tests"]
    assert [test["max_score"] for test in tests] == [item.points for item in LESSON.exercises]
    failed = tests[LESSON.exercises.index(FIRST)]
    assert (failed["score"], failed["visibility"]) == (0, "visible")
    assert failed["output"].startswith("Not yet")
    assert sum(test["score"] == test["max_score"] for test in tests) == 1
