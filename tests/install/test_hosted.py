"""The bundle beside Colab's versions of Python, torch, IPython and ipykernel. Needs an index.

HOSTED_PYTHON names the interpreter. HOSTED_ENVIRONMENT names a virtual environment that has been
made like this one already.
"""

import os
from pathlib import Path

from autograder.course.bundle import build_bundle
from dp_lessons.lessons import all_lessons
from tests.install.test_installs import run, solve

PREINSTALLED = (
    "torch==2.11.0 ipython==7.34.0 ipykernel==6.17.1 "
    "numpy matplotlib nbformat nbclient cloudpickle psutil"
)


def test_every_solved_notebook_runs_and_nothing_else_is_changed(tmp_path):
    programs = Path(os.environ.get("HOSTED_ENVIRONMENT", tmp_path / "env")) / "bin"
    if not programs.exists():
        run(os.environ.get("HOSTED_PYTHON", "python3.13"), "-m", "venv", "env", cwd=tmp_path)
        run(programs / "pip", "install", *PREINSTALLED.split(), cwd=tmp_path)

    def others():
        return run(programs / "pip", "list", "--exclude", "dp-lessons", cwd=tmp_path)

    before, bundle = others(), build_bundle(tmp_path / "student-bundle.zip")
    run(programs / "pip", "install", "--no-deps", "--force-reinstall", bundle, cwd=tmp_path)
    assert others() == before
    for lesson in all_lessons():
        solve(lesson, tmp_path / "course")
    report = run(programs / "dp-lessons", "check", "--dir", "course", cwd=tmp_path)
    assert report.count("points from the visible checks") == len(all_lessons())
    assert "  ! " not in report
