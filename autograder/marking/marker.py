"""Marks notebooks, from any number of threads, and runs none twice."""

import base64
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from typing import Any

from pydantic import TypeAdapter

from autograder.catalogue import LessonInfo
from autograder.forgery.inspection import Inspection
from autograder.intake.cells import CodeCell, code_cells, written_answer
from autograder.intake.notebook import Notebook
from autograder.marking.marks import Marked, mark_code, mark_written
from autograder.marking.outside import missing_package
from autograder.marking.running import NotebookRun, Observed, was_disturbed
from autograder.sandbox.host import Sandbox, gpu_mode
from autograder.sandbox.jobs import CheckResult, Job, Limits, Stopped
from autograder.status import MarkStatus
from autograder.store.cache import Cache
from autograder.store.facts import Suspicion


@dataclass
class MarkedNotebook:
    exercises: dict[str, Marked]
    suspicions: list[Suspicion] = field(default_factory=list)


_STORED = TypeAdapter(MarkedNotebook)


class Marker:
    """`ran` counts the notebooks that had to be run."""

    def __init__(self, sandbox: Sandbox, stored: Cache, limits: Limits) -> None:
        self._sandbox, self._stored, self._limits = sandbox, stored, limits
        self._compared = cache(self._compare_afresh)
        self.ran = 0

    def mark(
        self, notebook: Notebook, lesson: LessonInfo, files: Mapping[str, bytes]
    ) -> MarkedNotebook:
        """`files` were handed in beside the notebook."""
        coded = self._mark_code(code_cells(notebook, lesson), lesson, files)
        exercises = {}
        for item in lesson.exercises:
            if item.written:
                exercises[item.id] = mark_written(written_answer(notebook, lesson, item))
            else:
                exercises[item.id] = coded.exercises[item.id]
        return MarkedNotebook(exercises, coded.suspicions)

    def _mark_code(
        self, cells: list[CodeCell], lesson: LessonInfo, files: Mapping[str, bytes]
    ) -> MarkedNotebook:
        exercises = [item for item in lesson.exercises if not item.written]
        job = Job(
            setup=lesson.sources("setup"),
            answers=[item.answer for item in exercises],
            limits=self._limits,
            distributed=exercises[0].distributed,
            files={path: base64.b64encode(data).decode() for path, data in files.items()},
        )
        about = gpu_mode(), lesson.name, lesson.checks_digest, asdict(job)
        key = json.dumps([*about, [vars(cell) for cell in cells]])
        if (stored := self._stored.get(key)) is not None:
            return _STORED.validate_python(stored)

        seen, suspicions = Observed(), []
        if any(cell.is_theirs for cell in cells):
            self.ran += 1
            compare, inspection = partial(self._compare, lesson), Inspection(lesson, cells, files)
            seen = NotebookRun(lesson, cells, job, self._sandbox, compare, inspection).observe()
            suspicions = inspection.suspicions
        marks = {item.id: mark_code(item, cells, seen, self._limits.seconds) for item in exercises}
        marked = MarkedNotebook(marks, suspicions)
        has_passed = all(each.mark.status == MarkStatus.PASSED for each in marks.values())
        if has_passed or not _may_differ_next_time(seen, marked):
            self._stored.put(key, asdict(marked))
        return marked

    def _compare(self, lesson: LessonInfo, exercise: str, guesses: Any) -> CheckResult:
        return self._compared(lesson, exercise, json.dumps(guesses))

    def _compare_afresh(self, lesson: LessonInfo, exercise: str, guesses: str) -> CheckResult:
        """Raises for a disturbed experiment, which must not be remembered as the truth."""
        job = Job([], [], Limits(), lesson.exercises[0].distributed)
        try:
            with self._sandbox.kernel(job) as kernel:
                verdict = kernel.compare(exercise, json.loads(guesses))
        except Stopped as stop:
            if stop.from_outside:
                raise
            raise Stopped(
                MarkStatus.GRADER_ERROR, f"Comparing a prediction {stop.reason}", True
            ) from stop
        if was_disturbed(verdict):
            raise Stopped(MarkStatus.CRASHED, "lost a rank of its experiment", from_outside=True)
        return verdict


def _may_differ_next_time(seen: Observed, marked: MarkedNotebook) -> bool:
    """Whether anything happened that the machine may have caused, even in another cell."""
    marks = [each.mark for each in marked.exercises.values()]
    return (
        seen.ended is not None
        or any(mark.unsure or mark.status == MarkStatus.GRADER_ERROR for mark in marks)
        or any(
            stop.from_outside or stop.status == MarkStatus.CRASHED for stop in seen.stops.values()
        )
        or any(was_disturbed(cell) or missing_package(cell.lacking) for cell in seen.cells.values())
    )
