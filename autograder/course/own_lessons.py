"""An instructor's own lessons: each a folder with `checks.py` and `notebook.py`.

They are built into a folder of checks and learners' notebooks, in which `dp_lessons` finds them.
The answers are cells of `notebook.py`, which never gets there.
"""

import contextlib
import importlib
import os
import re
import shutil
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

import nbformat

from autograder.course.notebooks import learner_notebook
from autograder.errors import GradingError
from dp_lessons import layout
from dp_lessons.exercises import Lesson, texts
from dp_lessons.lessons import all_lessons
from dp_lessons.sources import OWN_SOURCES, SourceError

_NAME = re.compile(r"\d\d_[a-z][a-z0-9_]*")
_FILES = ("checks.py", "notebook.py")
_FIRST_NUMBER = 50  # leaves room for the course to grow


def find(folders: Sequence[Path]) -> list[Path]:
    """Each lesson's folder. Its number and its name must both be new."""
    found = []
    for folder in folders:
        if not folder.is_dir():
            raise GradingError(f"there is no folder of lessons {folder}")
        inside = [folder, *sorted(folder.iterdir())]
        lessons = [path for path in inside if any((path / name).exists() for name in _FILES)]
        if not lessons:
            raise GradingError(f"{folder} holds no lesson. Make one with `dp-grade new-lesson`")
        found += lessons
    for at, path in enumerate(found):
        _require_new(path.name, found[:at])
        for name in (name for name in _FILES if not (path / name).is_file()):
            raise GradingError(f"{path} has no {name}")
    return found


def _require_new(name: str, others: list[Path]) -> None:
    if not _NAME.fullmatch(name):
        raise GradingError(f"{name!r} is no name for a lesson; write it like 50_my_lesson")
    for taken in (*(lesson.name for lesson in all_lessons()), *(path.name for path in others)):
        if taken[:2] == name[:2] or taken[3:] == name[3:]:
            raise GradingError(f"{name} has the number or the name of {taken}")


@contextlib.contextmanager
def installed(folders: Sequence[Path], built: Path | None = None) -> Iterator[list[Lesson]]:
    """Inside the block, these lessons are part of the course. A given `built` folder is kept."""
    found = find(folders)
    with tempfile.TemporaryDirectory() as scratch:
        built = (built or Path(scratch)).resolve()
        built.mkdir(parents=True, exist_ok=True)
        os.environ[layout.OWN_LESSONS] = str(built)
        try:
            yield [_build(path, built) for path in found]
        finally:
            os.environ.pop(layout.OWN_LESSONS, None)
            for path in found:
                sys.modules.pop(f"dp_lessons.lessons.{path.name[3:]}", None)
            OWN_SOURCES.clear()
            texts.starter.cache_clear()


def _build(folder: Path, built: Path) -> Lesson:
    checks, source = (folder / name for name in _FILES)
    module = Path(shutil.copyfile(checks, built / f"{folder.name[3:]}.py"))
    importlib.invalidate_caches()
    OWN_SOURCES[folder.name[3:]] = source
    try:
        lessons = [lesson for lesson in all_lessons() if lesson.name == folder.name]
        notebooks = list(map(learner_notebook, lessons))
    except SourceError as error:
        raise GradingError(f"{folder}: {error}") from error
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {f.lineno} of checks.py" for f in frames if f.filename == str(module)]
        cause = f"{type(error).__name__}: {error}".replace(f"({module.name},", "(checks.py,")
        raise GradingError(f"{folder}{''.join(lines[-1:])}: {cause}") from error
    if not lessons:
        raise GradingError(f'{checks}: LESSON must be named "{folder.name}", as its folder is')
    nbformat.write(notebooks[0], built / f"{folder.name}.ipynb")
    return lessons[0]


def scaffold(name: str, home: Path) -> Path:
    """Write a working lesson into `home`. A name without a number gets the next free one."""
    others = [path for path in home.glob("*") if _NAME.fullmatch(path.name)]
    name = re.sub(r"[- ]", "_", name.lower())
    if not name[:1].isdigit():
        name = f"{max([_FIRST_NUMBER - 1, *(int(path.name[:2]) for path in others)]) + 1}_{name}"
    _require_new(name, others)
    words = {"50_my_lesson": name, "my-lesson": name[3:].replace("_", "-")}
    words |= {"My lesson": name[3:].replace("_", " ").capitalize(), "50 ·": f"{name[:2]} ·"}
    (home / name).mkdir(parents=True)
    for file in _FILES:
        text = (Path(__file__).with_name("scaffold") / file).read_text(encoding="utf-8")
        text = re.sub("|".join(words), lambda found: words[found[0]], text)
        (home / name / file).write_text(text, encoding="utf-8")
    return home / name
