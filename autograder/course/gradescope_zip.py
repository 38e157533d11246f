"""Builds the zip file that Gradescope runs as an autograder."""

import shlex
import sys
import zipfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from dp_lessons import layout
from dp_lessons.exercises.texts import notebook_path
from dp_lessons.lessons import all_lessons, checks_path

_REQUIRED = (
    *("torch", "numpy", "matplotlib", "ipython", "cloudpickle"),
    *("psutil", "jinja2", "tqdm", "filelock", "beautifulsoup4", "markdown-it-py"),
    *("pydantic", "pyjson5", "tzdata"),
)

_SETUP = """\
#!/usr/bin/env bash
# Gradescope runs this once, to build its image, whose own Python may be too old.
set -euo pipefail
apt-get update
apt-get install -y python3-venv
python3 -m venv /autograder/uv
/autograder/uv/bin/pip install uv
/autograder/uv/bin/uv venv --python {python} /autograder/venv
/autograder/uv/bin/uv pip install --python /autograder/venv --torch-backend cpu \\
    --compile-bytecode -r /autograder/source/requirements.txt
"""
_RUN = """\
#!/usr/bin/env bash
# To try this elsewhere, set AUTOGRADER_ROOT and AUTOGRADER_PYTHON.
set -euo pipefail
root=${{AUTOGRADER_ROOT:-/autograder}}
python=${{AUTOGRADER_PYTHON:-$root/venv/bin/python}}
PYTHONPATH="$root/source" exec "$python" -P -m autograder.gradescope \\
    --minutes {minutes} "$root" {lessons}
"""


def build_autograder(zip_path: Path, lessons: Sequence[str], policy: str, minutes: int) -> None:
    """With no `lessons`, the autograder marks whichever the student hands in.

    `policy` is the text of a course file, and `minutes` is the time limit set in Gradescope.
    """
    pins = "".join(f"{name}=={version(name).partition('+')[0]}\n" for name in _REQUIRED)
    scripts = {
        "setup.sh": _SETUP.format(python=f"{sys.version_info.major}.{sys.version_info.minor}"),
        "run_autograder": _RUN.format(lessons=shlex.join(lessons), minutes=minutes),
    }
    zip_path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(zip_path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in scripts.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100755 << 16
            archive.writestr(entry, text)
        archive.writestr("requirements.txt", pins)
        archive.writestr("course.toml", policy)
        for name, path in _sources().items():
            archive.writestr(name, path.read_bytes())


def _sources() -> dict[str, Path]:
    """Both packages and the released notebooks. No check needs an answer, so none goes in."""
    files = {}
    for package in layout.ALLOWED:
        for path in layout.shipped_files(package):
            files[path.relative_to(layout.HOME).as_posix()] = path
    for lesson in all_lessons():
        files[f"dp_lessons/lessons/{lesson.stem}.py"] = checks_path(lesson)
        files[f"dp_lessons/_notebooks/{lesson.name}.ipynb"] = notebook_path(lesson.stem)
    return files
