"""Makes the output folder an nbgrader course, with the notebooks that Formgrader shows."""

import copy
import json
import re
from typing import Any

from autograder.catalogue import Lesson, exercise_of, role
from autograder.gradebook import COURSE_ID
from autograder.marking import Marked
from autograder.records import Folder, Student, Work

_CONFIG = f"""\
c = get_config()
c.CourseDirectory.course_id = "{COURSE_ID}"

# Formgrader counts submissions by these folders. They are empty, so that its Autograde button
# cannot run student code unconfined.
c.CourseDirectory.submitted_directory = ".grader/handed-in"
c.Exchange.root = ".grader"
"""


def write_for_formgrader(
    folder: Folder, student: Student, lesson: Lesson, work: Work, marked: dict[str, Marked]
) -> None:
    """Each exercise's text, the answer with the cells that it uses, and the check's verdict."""
    if not (config := folder.root / "nbgrader_config.py").exists():
        folder.write(config, _CONFIG)
    (folder.root / "source" / lesson.name).mkdir(parents=True, exist_ok=True)  # how it lists them
    path = folder.root / "autograded" / student.safe_id / lesson.name / f"{lesson.name}.ipynb"
    if not work.batch and not path.exists():
        return
    (folder.state / "handed-in" / student.safe_id / lesson.name).mkdir(parents=True, exist_ok=True)

    about = [f"Marked from {work.file}." if work.file else "", *work.notes, *work.attention]
    cells = [_cell("markdown", f"# {lesson.title}", "title")]
    if text := "\n".join(dict.fromkeys(filter(None, about))):
        cells.append(_cell("markdown", re.sub(r"(?m)^", "    ", _inert(text)), "about"))
    released = lesson.notebook["cells"]
    for at, original in enumerate(released):
        if (exercise := exercise_of(original)) is None:
            continue
        cell = copy.deepcopy(original)
        result = marked.get(exercise) or Marked(work.marks[exercise])
        if role(cell) == "check":
            cell["outputs"] = _verdict(result)
        elif cell["cell_type"] == "markdown":
            cell["source"] = _inert(result.answer or f"*{result.mark.feedback}*")
            cells.append(released[at - 1])
        else:
            cell["source"], cell["outputs"] = result.answer, _printed(result.output)
            cells.append(released[at - 1])
            for helper in result.helpers:
                source = f"# From cell {helper.number}, which the answer uses\n{helper.source}"
                cells.append(_cell("code", source, f"helper-{len(cells)}"))
        cells.append(cell)
    folder.write(path, json.dumps(lesson.notebook | {"cells": cells}, indent=1))


def _inert(markdown: str) -> str:
    """Formgrader shows markdown unsanitised in the instructor's session, so break up any tag."""
    return re.sub(r"<(?=[A-Za-z/!?])", "<\N{ZERO WIDTH SPACE}", markdown)


def _cell(kind: str, source: str, cell_id: str) -> dict[str, Any]:
    cell: dict[str, Any] = {"cell_type": kind, "id": cell_id, "metadata": {}, "source": source}
    return cell | ({"outputs": [], "execution_count": None} if kind == "code" else {})


def _printed(text: str) -> list[dict[str, Any]]:
    return [{"output_type": "stream", "name": "stdout", "text": text}] if text else []


def _verdict(result: Marked) -> list[dict[str, Any]]:
    mark = result.mark
    lines = [result.detail or mark.feedback, *mark.notes]
    if mark.status == "passed":
        return _printed("\n".join(lines))
    return [{"output_type": "error", "ename": mark.status, "evalue": "", "traceback": lines}]
