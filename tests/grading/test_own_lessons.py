"""An instructor's own lessons."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from autograder import cli
from autograder.sandbox.linux import landlock
from dp_lessons.lessons import all_lessons
from tests.own_lesson import play_own_lesson

DEMO = '# %%\nopen("course.toml")\n\n'


def test_one_is_released_checked_graded_and_confined_like_ours(tmp_path):
    rows, run = play_own_lesson(Path(sys.executable).parent, tmp_path)
    if sys.platform == "linux" and landlock.version():
        assert "PermissionError" in rows["snoops"]["note"]

    run("dp-grade", "gradescope", "--lesson", "50")
    with zipfile.ZipFile(tmp_path / "dist" / "gradescope.zip") as archive:
        assert not [name for name in archive.namelist() if b"calls.add_(1)" in archive.read(name)]
        archive.extractall(tmp_path / "source")
    (tmp_path / "submission").mkdir()
    (tmp_path / "submissions/solved.ipynb").rename(tmp_path / "submission/solved.ipynb")
    where = {"AUTOGRADER_ROOT": str(tmp_path), "AUTOGRADER_PYTHON": sys.executable}
    subprocess.run(["bash", tmp_path / "source/run_autograder"], env=os.environ | where, check=True)
    assert json.loads((tmp_path / "results/results.json").read_text())["tests"][0]["score"] == 2

    course = tmp_path / "build" / "nbgrader"
    (folder := course / "submitted" / "solved" / "50_counting").mkdir(parents=True)
    (tmp_path / "submission/solved.ipynb").rename(folder / "50_counting.ipynb")
    run("python", "-m", "nbgrader", "autograde", "50_counting", cwd=course)
    assert "Passed" in (course / "autograded/solved/50_counting/50_counting.ipynb").read_text()


@pytest.mark.parametrize(
    ("file", "old", "new", "status", "cause"),
    [
        ("notebook.py", "calls.add_(1)", "calls.add_(2)", 1, "the reference fails"),
        ("checks.py", "int(counter.calls), t.width", "1, 1", 1, "the starter passes"),
        ("notebook.py", "reference=", "refrence=", 2, "cannot read the cell header"),
        ("notebook.py", 'reference="counting/count"', 'wrong="counting/count"', 2, "no cell with"),
        ("notebook.py", "# %% reference", "#%%reference", 2, "cannot read a cell header"),
        ("notebook.py", "# %% wrong", "# % wrong", 2, "cannot read a cell header"),
        ("checks.py", "points=2", "points=2 2", 2, "(checks.py, line"),
        ("checks.py", 'place?", "A', "place? A", 2, "needs a comma"),
        ("checks.py", "counter = make()", "counter = mkae()", 1, "its check raised NameError"),
        ("notebook.py", "# %% [markdown] task", DEMO + "# %% [markdown] task", 1, "FileNotFound"),
        ("checks.py", "points=2", "points=two", 2, "of checks.py: NameError"),
        ("checks.py", '    "50_counting"', '    "51_counting"', 2, 'must be named "50_counting"'),
    ],
)
def test_verify_names_a_fault(tmp_path, monkeypatch, capsys, file, old, new, status, cause):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["new-lesson", "counting"]) == 0
    for name, edit in (("notebook.py", ("dp_lessons.use_gpus(2)", "")), (file, (old, new))):
        path = tmp_path / "my_lessons" / "50_counting" / name
        path.write_text(path.read_text().replace(*edit))
    assert cli.main(["verify"]) == status
    assert cause in "".join(capsys.readouterr())
    if "raised" in cause:
        assert cli.main(["release"]) == 2 and not Path("dist").exists()
    assert all_lessons()[-1].name == "18_final"


@pytest.mark.parametrize("name", ["02_mine", "gather", "counting", "50_other", "5_x", "a.b"])
def test_a_name_that_is_taken_or_malformed_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert [cli.main(["new-lesson", each]) for each in ("counting", name)] == [0, 2]
    assert os.listdir("my_lessons") == ["50_counting"]
