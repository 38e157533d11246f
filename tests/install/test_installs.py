"""The three ways to install, each in a new environment outside the checkout. Needs an index."""

import csv
import os
import subprocess
import sys
import venv
from pathlib import Path

import nbformat
import pytest

from autograder.course.bundle import build_bundle
from autograder.course.notebooks import learner_notebook
from dp_lessons.lessons import all_lessons
from tests.own_lesson import play_own_lesson

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(what, folder):
    venv.create(folder / "env", with_pip=True)
    programs = folder / "env" / "bin"
    run(programs / "pip", "install", "-c", ROOT / "constraints.txt", what, cwd=folder)
    run(programs / "dp-lessons", "start", "course", "--no-lab", cwd=folder)
    assert len(list((folder / "course").glob("*.ipynb"))) == len(all_lessons()) + 1
    return programs


def solve(lesson, folder):
    folder.mkdir(parents=True, exist_ok=True)
    answers = {item.id: item.reference() for item in lesson.exercises}
    nbformat.write(learner_notebook(lesson, answers), folder / f"{lesson.name}.ipynb")


def test_the_bundle_runs_every_notebook_and_visible_check(tmp_path):
    programs = install(build_bundle(tmp_path / "student-bundle.zip"), tmp_path)
    for lesson in all_lessons():
        solve(lesson, tmp_path / "course")
    report = run(programs / "dp-lessons", "check", "--dir", "course", cwd=tmp_path)
    assert report.count("points from the visible checks") == len(all_lessons())
    assert "  ! " not in report
    assert "finished the course" in run(programs / "dp-lessons", "status", "course", cwd=tmp_path)
    assert not (programs / "dp-grade").exists()


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installed_package_starts_releases_and_grades(tmp_path, kind):
    what = f"git+{ROOT.as_uri()}"
    if kind == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=ROOT)
        (what,) = tmp_path.glob("*.whl")
    programs = install(what, tmp_path)
    run(programs / "dp-grade", "release", cwd=tmp_path)
    assert (tmp_path / "dist" / "student-bundle.zip").is_file()
    lesson = all_lessons()[2]
    solve(lesson, tmp_path / "class" / "solved")
    run(programs / "dp-grade", "grade", "class", "--out", "marks", cwd=tmp_path)
    with (tmp_path / "marks" / "grades.csv").open(encoding="utf-8-sig") as file:
        assert sum(float(row["score"]) for row in csv.DictReader(file)) == lesson.points
    (tmp_path / "own").mkdir()
    play_own_lesson(programs, tmp_path / "own")
