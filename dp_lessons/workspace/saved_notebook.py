"""Runs a saved notebook in a fresh kernel, to learn what its visible checks give."""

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
from dp_lessons.time_limits import CELL_SECONDS, CELLS_PER_NOTEBOOK
from dp_lessons.workspace.files import lesson_of

# The last one would let a cell wipe its own verdict from the screen, and so from our sight.
_OUTPUTS = ("stream", "display_data", "update_display_data", "execute_result", "clear_output")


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
            if status in ("failed", "missing", "timeout"):
                print(textwrap.indent(message, " " * 7))
        for problem in self.problems:
            print(f"  ! {problem}")
        print(f"  {earned:g} of {possible:g} points from the visible checks\n")
        return earned == possible


class _OutOfTime(Exception):
    pass


class _VerdictsOnly(NotebookClient):
    """Keeps errors and verdicts. A cell may print or draw more than fits into memory."""

    def process_message(self, msg: dict[str, Any], cell: Any, cell_index: int) -> Any:
        is_output = msg["msg_type"] in _OUTPUTS
        if is_output and "dp_lessons" not in msg["content"].get("metadata", {}):
            return None
        return super().process_message(msg, cell, cell_index)


def run_saved(path: Path, timeout: int = CELL_SECONDS) -> VisibleResults:
    """The file is only read. `timeout` is in seconds, for each cell."""
    notebook = _read(path)
    lesson = lesson_of("\n".join(c.source for c in notebook.cells if c.cell_type == "code"))
    if lesson is None:
        raise WorkspaceError(f"{path} has none of the course's checks in it.")
    deadline = time.monotonic() + CELLS_PER_NOTEBOOK * timeout

    def seconds_for(cell: Any) -> int:
        if (left := int(deadline - time.monotonic())) < 1:
            raise _OutOfTime
        return min(timeout, left)

    client = _VerdictsOnly(
        notebook,
        kernel_name="python3",
        timeout_func=seconds_for,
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
                    slow = f"Its check ran out of time: it {cause}.", 0.0
                    for id in (id for id in exercises if f'"{id}"' in cell.source):
                        results.setdefault(exercises[id], ("timeout", *slow))
                first_line = cell.source.strip().partition("\n")[0][:50]
                problems.append(f"Cell {number} ({first_line}) {cause}")
            record = output.get("metadata", {}).get("dp_lessons", {})
            item = exercises.get(record.get("exercise"))
            if item and record["points"] >= results.get(item, ("", "", 0))[2]:  # the best stands
                results[item] = record["status"], record["message"], record["points"]
    return VisibleResults(lesson, results, problems)


def _read(path: Path) -> Any:
    try:
        notebook = nbformat.reads(path.read_text(encoding="utf-8-sig"), as_version=4)
        for cell in notebook.cells:
            cell.source = cell.source.rstrip()
            cell.metadata = nbformat.NotebookNode()  # no tag may keep a cell from running
            if cell.cell_type == "code":
                cell.outputs = []  # a saved verdict says nothing about the code as it is now
    except OSError as error:
        raise WorkspaceError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, AttributeError, TypeError, KeyError, nbformat.ValidationError):
        raise WorkspaceError(
            f"{path} is not a notebook, or is damaged. "
            "JupyterLab may have an earlier copy in .ipynb_checkpoints beside it."
        ) from None
    return notebook
