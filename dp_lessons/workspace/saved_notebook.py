"""Runs a saved notebook in a fresh kernel, to learn what its visible checks give."""

import re
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellTimeoutError, DeadKernelError

from dp_lessons.errors import WorkspaceError
from dp_lessons.exercises import Exercise, Lesson
from dp_lessons.lessons import all_lessons
from dp_lessons.time_limits import CELL_SECONDS, CELLS_PER_NOTEBOOK


@dataclass(frozen=True)
class VisibleResults:
    """`results` has the status, message and points of each exercise whose check ran."""

    lesson: Lesson
    results: dict[Exercise, tuple[str, str, float]]
    problems: list[str]

    def show(self) -> bool:
        """Print the results, and return whether every check passed."""
        earned = possible = 0.0
        for item in self.lesson.exercises:
            if item.kind == "written":
                print(f"  -/{item.points}  {item.title}: marked by your instructor")
                continue
            status, message, points = self.results.get(
                item, ("missing", "Its check did not run.", 0)
            )
            earned, possible = earned + points, possible + item.points
            blank = ": not attempted" * (status == "not_attempted")
            print(f"  {points:g}/{item.points}  {item.title}{blank}")
            if status in ("failed", "missing"):
                print(textwrap.indent(message, " " * 7))
        for problem in self.problems:
            print(f"  ! {problem}")
        print(f"  {earned:g} of {possible:g} points from the visible checks\n")
        return earned == possible


class _OutOfTime(Exception):
    pass


def run_saved(path: Path, timeout: int = CELL_SECONDS) -> VisibleResults:
    """The file is only read. `timeout` is in seconds, for each cell."""
    notebook = _read(path)
    lesson = _lesson_of(notebook, path)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = []  # a saved verdict says nothing about the code as it is now
    deadline = time.monotonic() + CELLS_PER_NOTEBOOK * timeout

    def seconds_for(cell: Any) -> int:
        if (left := int(deadline - time.monotonic())) < 1:
            raise _OutOfTime
        return min(timeout, left)

    client = NotebookClient(
        notebook,
        kernel_name="python3",
        timeout_func=seconds_for,
        skip_cells_with_tag="",  # JupyterLab and the grader run every cell
        interrupt_on_timeout=True,
        allow_errors=True,
        resources={"metadata": {"path": str(path.parent)}},
        extra_arguments=["--IPKernelApp.log_level=ERROR"],
    )
    problems = []
    try:
        client.execute()
    except (DeadKernelError, CellTimeoutError):
        problems.append("The kernel died or hung, so the cells after that did not run.")
    except _OutOfTime:
        problems.append(f"The notebook was stopped after {CELLS_PER_NOTEBOOK * timeout} s in all.")
    exercises = {item.id: item for item in lesson.exercises}
    results: dict[Exercise, tuple[str, str, float]] = {}
    for number, cell in enumerate(notebook.cells, 1):
        for output in cell.get("outputs", []):
            if output.output_type == "error":
                cause = f"raised {output.ename}: {output.evalue.strip()[:200]}"
                if output.ename == "KeyboardInterrupt":
                    cause = f"was stopped after {timeout} s"
                first_line = cell.source.strip().partition("\n")[0][:50]
                problems.append(f"Cell {number} ({first_line}) {cause}")
            record = output.get("metadata", {}).get("dp_lessons", {})
            item = exercises.get(record.get("exercise"))
            if item and record["points"] >= results.get(item, ("", "", 0))[2]:  # the best stands
                results[item] = record["status"], record["message"], record["points"]
    return VisibleResults(lesson, results, problems)


def _read(path: Path) -> Any:
    try:
        return nbformat.reads(path.read_text(encoding="utf-8-sig"), as_version=4)
    except OSError as error:
        raise WorkspaceError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, AttributeError, nbformat.ValidationError):
        raise WorkspaceError(f"{path} is not a notebook, or is damaged.") from None


def _lesson_of(notebook: Any, path: Path) -> Lesson:
    """By the exercises that it checks, since names and metadata do not survive every editor."""
    code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    slugs = re.findall(r"""exercise\(\s*["']([\w-]+)/""", code)
    lesson = max(all_lessons(), key=lambda each: slugs.count(each.slug))
    if lesson.slug not in slugs:
        raise WorkspaceError(f"{path} has none of the course's checks in it.")
    return lesson
