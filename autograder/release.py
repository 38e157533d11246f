"""Builds a standard nbgrader course folder, by way of nbgrader's own release step."""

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
from autograder.course import master_notebook
from autograder.errors import GradingError
from autograder.store.gradebook import COURSE_ID, Gradebook
from dp_lessons.exercises import Lesson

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


class UseStarters(NbGraderPreprocessor):
    """Takes the place of nbgrader's ClearSolutions."""

    def preprocess_cell(
        self, cell: NotebookNode, resources: Any, index: int
    ) -> tuple[NotebookNode, Any]:
        if cell.metadata.get("nbgrader", {}).get("solution"):
            cell.source = dp_lessons.exercise(cell.metadata.dp_lessons.exercise).starter
        return cell, resources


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
