"""Builds a standard nbgrader course folder, by way of nbgrader's own release step."""

import contextlib
import logging
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode
from nbgrader.converters import GenerateAssignment, NbGraderException
from nbgrader.coursedir import CourseDirectory
from nbgrader.preprocessors import NbGraderPreprocessor
from traitlets.config import PyFileConfigLoader

import dp_lessons
from autograder.catalogue import LessonInfo, describe_course, load_course
from autograder.course import master_notebook
from autograder.course.bundle import build_bundle
from autograder.course.own_lessons import installed
from autograder.errors import GradingError
from autograder.policy.applying import lessons_set, with_policy
from autograder.policy.file import Policy
from autograder.store.folder import remove
from autograder.store.gradebook import COURSE_ID, Gradebook
from dp_lessons import layout
from dp_lessons.exercises import Lesson
from dp_lessons.lessons import all_lessons

_CONFIG_FILE = "nbgrader_config.py"
_CONFIG = f"""\
c = get_config()
c.CourseDirectory.course_id = "{COURSE_ID}"

# "Repair this" exercises are released with the broken code, not with a stub.
c.GenerateAssignment.preprocessors = [
    "nbgrader.preprocessors.LockCells",
    "autograder.release.UseStarters",
    "nbgrader.preprocessors.ClearOutput",
    "nbgrader.preprocessors.CheckCellMetadata",
    "nbgrader.preprocessors.ComputeChecksums",
    "nbgrader.preprocessors.SaveCells",
    "nbgrader.preprocessors.ClearHiddenTests",
    "nbgrader.preprocessors.ComputeChecksums",
    "nbgrader.preprocessors.CheckCellMetadata",
]

# A check fails by raising, so a warning must not cost the marks.
c.IgnorePattern.enabled = True
c.IgnorePattern.pattern = "(?s)."
c.Execute.timeout = 180
"""
_OWN_FOLDER = "built-lessons"
_OWN_CONFIG = f"""
# Where the checks of your own lessons are, for nbgrader's kernels.
import os
os.environ["{layout.OWN_LESSONS}"] = os.path.join(os.path.dirname(__file__), "{_OWN_FOLDER}")
"""


class UseStarters(NbGraderPreprocessor):
    """Takes the place of nbgrader's ClearSolutions."""

    def preprocess_cell(
        self, cell: NotebookNode, resources: Any, index: int
    ) -> tuple[NotebookNode, Any]:
        if cell.metadata.get("nbgrader", {}).get("solution"):
            cell.source = dp_lessons.exercise(cell.metadata.dp_lessons.exercise).starter
        return cell, resources


def release(root: Path, bundle: Path, policy: Policy) -> None:
    """The nbgrader course and the student bundle, with the policy's lessons and due dates."""
    remove(built := root / _OWN_FOLDER)
    with installed(policy.own_folders, built if policy.own_folders else None):
        course = with_policy(load_course(describe_course()), policy)
        names = lessons_set(course)
        lessons = [lesson for lesson in all_lessons() if lesson.name in names]
        build_release(root, lessons)
        build_bundle(bundle, lessons, {name: _rules_in_words(course[name]) for name in names})
    config = (root / _CONFIG_FILE).read_text(encoding="utf-8")
    if policy.own_folders and layout.OWN_LESSONS not in config:
        (root / _CONFIG_FILE).write_text(config + _OWN_CONFIG, encoding="utf-8")
    with contextlib.closing(Gradebook(root / "gradebook.db")) as gradebook:
        for name in (name for name in names if course[name].rules.due):
            gradebook.set_due_date(course[name])


def _rules_in_words(lesson: LessonInfo) -> str:
    rules, optional = lesson.rules, [item.title for item in lesson.exercises if item.optional]
    parts = [f"**Due {rules.shown(rules.due)}**"] if rules.due else []
    if optional:
        parts.append(f"Optional: {'; '.join(optional)}")
    return ". ".join(parts)


def build_release(root: Path, lessons: Sequence[Lesson]) -> None:
    """Write source/ and release/. Submissions, marks and an existing configuration are kept."""
    root.mkdir(parents=True, exist_ok=True)
    if not (root / _CONFIG_FILE).exists():
        (root / _CONFIG_FILE).write_text(_CONFIG, encoding="utf-8")
    config = PyFileConfigLoader(_CONFIG_FILE, str(root)).load_config()
    if "autograder.release.UseStarters" not in str(config.GenerateAssignment):
        raise GradingError(f"{root / _CONFIG_FILE} is another course's; name another folder")
    try:
        Gradebook(root / "gradebook.db").close()  # nbgrader needs `alembic` on PATH to make it
    except sqlite3.DatabaseError as error:
        raise GradingError(f"cannot use the gradebook in {root}: {error}") from error

    log = logging.getLogger(__name__)
    log.setLevel(logging.ERROR)
    for lesson in lessons:
        (root / "source" / lesson.name).mkdir(parents=True, exist_ok=True)
        source = root / "source" / lesson.name / f"{lesson.name}.ipynb"
        nbformat.write(master_notebook(lesson), source)
        course = CourseDirectory(config=config, root=str(root.resolve()), assignment_id=lesson.name)
        try:
            GenerateAssignment(coursedir=course, config=config, force=True, log=log).start()
        except NbGraderException as error:
            raise GradingError(f"nbgrader could not release {lesson.name}: {error}") from error
