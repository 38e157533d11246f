"""Marks notebooks, from any number of threads, and runs none twice."""

import json
from dataclasses import asdict
from functools import cache, partial
from typing import Any

from autograder.catalogue import LessonInfo
from autograder.intake.cells import CodeCell, code_cells, written_answer
from autograder.intake.notebook import Notebook
from autograder.marking.marks import Marked, mark_code, mark_written
from autograder.marking.running import NotebookRun, Observed
from autograder.sandbox.host import Sandbox, gpu_mode
from autograder.sandbox.jobs import CheckResult, Job, Limits, Stopped
from autograder.store.cache import Cache
from autograder.store.records import Mark


class Marker:
    """`ran` counts the notebooks that had to be run."""

    def __init__(self, sandbox: Sandbox, stored: Cache, limits: Limits) -> None:
        self._sandbox, self._stored, self._limits = sandbox, stored, limits
        self._compared = cache(self._compare_afresh)
        self.ran = 0

    def mark(
        self, notebook: Notebook, lesson: LessonInfo, files: dict[str, str]
    ) -> dict[str, Marked]:
        coded = self._mark_code(code_cells(notebook, lesson), lesson, files)
        return {
            item.id: coded.get(item.id) or mark_written(written_answer(notebook, lesson, item))
            for item in lesson.exercises
        }

    def _mark_code(
        self, cells: list[CodeCell], lesson: LessonInfo, files: dict[str, str]
    ) -> dict[str, Marked]:
        exercises = [item for item in lesson.exercises if not item.written]
        names = [item.answer for item in exercises]
        job = Job(lesson.sources("setup"), names, self._limits, exercises[0].distributed, files)
        about = gpu_mode(), lesson.name, lesson.checks_digest, asdict(job)
        key = json.dumps([*about, [vars(cell) for cell in cells]])
        if (stored := self._stored.get(key)) is not None:
            return {id: Marked(**m | {"mark": Mark(**m["mark"])}) for id, m in stored.items()}

        seen = Observed()
        if any(cell.role in ("answer", "text", "own") for cell in cells):
            self.ran += 1
            compare = partial(self._compare, lesson)
            seen = NotebookRun(lesson, cells, job, self._sandbox, compare).observe()
        marked = {item.id: mark_code(item, cells, seen, self._limits.seconds) for item in exercises}
        # A crash, an interrupt or a full disk may have come from outside: the next run tries again.
        statuses = {stop.status for stop in seen.stops.values()}
        statuses |= {verdict.status for verdict in seen.verdicts.values()}
        errors = " ".join(result.error for result in seen.cells.values() if not result.interrupted)
        outside = "KeyboardInterrupt" in errors or "No space left" in errors
        if not (seen.ended or outside or statuses & {"crashed", "grader_error"}):
            self._stored.put(key, {id: asdict(each) for id, each in marked.items()})
        return marked

    def _compare(self, lesson: LessonInfo, exercise: str, guesses: Any) -> CheckResult:
        return self._compared(lesson, exercise, json.dumps(guesses))

    def _compare_afresh(self, lesson: LessonInfo, exercise: str, guesses: str) -> CheckResult:
        job = Job([], [], Limits(), lesson.exercises[0].distributed)
        try:
            with self._sandbox.kernel(job) as kernel:
                return kernel.compare(exercise, json.loads(guesses))
        except Stopped as stop:
            raise Stopped("grader_error", f"Comparing a prediction {stop.reason}", True) from stop
