"""An instructor's own lesson, from `new-lesson` to its marks, through the installed commands."""

import csv
import json
import os
import subprocess
import textwrap
import zipfile


def play_own_lesson(programs, home):
    def run(program, *words, status=0, cwd=home, **environment):
        done = subprocess.run(
            [programs / program, *words],
            cwd=cwd,
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    run("dp-grade", "new-lesson", "counting")
    assert "counting/count: ok" in run("dp-grade", "verify")
    with (home / "course.toml").open("a") as file:
        file.write("[lessons.02]\n[lessons.50]\n")
    run("dp-grade", "release")
    with zipfile.ZipFile(home / "dist" / "student-bundle.zip") as bundle:
        assert not [name for name in bundle.namelist() if b"calls.add_(1)" in bundle.read(name)]
        bundle.extractall(home)

    source = home / "my_lessons" / "50_counting" / "notebook.py"
    reference = source.read_text().split('reference="counting/count"\n')[1].partition("# %%")[0]
    notebook = json.loads((home / "dp-lessons/notebooks/50_counting.ipynb").read_text())
    (cell,) = (cell for cell in notebook["cells"] if cell["id"] == "counting-count-answer")
    answers = {
        "blank": cell["source"],
        "solved": reference,
        "snoops": f"if open({str(source)!r}).read():\n{textwrap.indent(reference, '    ')}",
    }
    (home / "submissions").mkdir()
    for student, cell["source"] in answers.items():
        (home / "submissions" / f"{student}.ipynb").write_text(json.dumps(notebook))
    said = run("dp-lessons", "check", "submissions/solved.ipynb", PYTHONPATH=home / "dp-lessons")
    assert "2 of 2 points" in said

    run("dp-grade", "grade")
    with (home / "grades" / "grades.csv").open(encoding="utf-8") as file:
        rows = {row["student"]: row for row in csv.DictReader(file)}
    assert [rows[name]["score"] for name in ("blank", "solved")] == ["0", "2"]
    return rows, run
