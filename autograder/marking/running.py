"""Runs a notebook's cells in the sandbox, and records what they and their checks do."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from autograder.catalogue import LessonInfo
from autograder.intake.cells import CodeCell
from autograder.marking.readings import Reading, readings
from autograder.sandbox.host import Sandbox
from autograder.sandbox.jobs import CellResult, CheckResult, Job, Stopped
from autograder.sandbox.kernel import Kernel

Compare = Callable[[str, Any], CheckResult]  # judges a prediction away from the student's code

_MAX_STOPS = 6  # cells and checks that are left out because they end the process
_ROUNDS = 3  # of running again the cells that used a name from further down
_FINAL = ("passed", "tampered")
_RANKS = {"not_attempted": 0, "grader_error": 2, "tampered": 3, "passed": 3}  # others rank about 1
_UNCHECKED = CheckResult("failed", "This was not checked again.")


def _merit(verdict: CheckResult) -> float:
    return _RANKS.get(verdict.status, 1 + verdict.share / 2)


@dataclass
class Observed:
    """Cells go by their number, and 0 stands for the end of the notebook."""

    verdicts: dict[str, CheckResult] = field(default_factory=dict)
    checked_in: dict[str, int] = field(default_factory=dict)
    cells: dict[int, CellResult] = field(default_factory=dict)  # as run from top to bottom
    stops: dict[tuple[int, str], Stopped] = field(default_factory=dict)  # by cell and exercise
    ended: Stopped | None = None  # why the notebook could not be run to its end


class NotebookRun:
    def __init__(
        self,
        lesson: LessonInfo,
        cells: list[CodeCell],
        job: Job,
        sandbox: Sandbox,
        compare: Compare,
    ) -> None:
        self._lesson, self._cells, self._job = lesson, cells, job
        self._sandbox, self._compare = sandbox, compare
        self._exercises = {item.id: item for item in lesson.exercises if not item.written}
        self._seen = Observed()
        self._place = 0, ""  # the cell that is running, and the exercise being checked in it
        self._crashes: set[tuple[int, str]] = set()
        self._checked: set[str] = set()  # exercises whose answer cannot have changed since

    def observe(self) -> Observed:
        for reading in readings(self._cells, self._lesson, self._seen.cells):
            while self._open() and not self._seen.ended and not self._complete(reading):
                pass
        return self._seen

    def _open(self) -> list[str]:
        verdicts = self._seen.verdicts
        return [id for id in self._exercises if verdicts.get(id, _UNCHECKED).status not in _FINAL]

    def _complete(self, reading: Reading) -> bool:
        """False if the process ended early. The next try leaves out what ended it."""
        try:
            with self._sandbox.kernel(self._job) as kernel:
                self._run(kernel, reading)
            return True
        except Stopped as stop:
            if stop.status == "crashed" and self._place not in self._crashes:
                self._crashes.add(self._place)  # it may have been killed from outside
            else:
                self._seen.stops[self._place] = stop
            if stop.final or len(self._seen.stops) > _MAX_STOPS:
                self._seen.ended = stop
            elif len(self._crashes) > 2 * _MAX_STOPS:
                self._seen.ended = Stopped("grader_error", "The worker was killed again and again.")
            return False

    def _run(self, kernel: Kernel, reading: Reading) -> None:
        binders: dict[str, str] = {}  # the role of the cell that last set each answer
        self._checked, pending, go_on = set(), reading.cells, False
        for _ in range(_ROUNDS):
            early = []
            for cell in pending:
                starter = (
                    self._exercises.get(cell.exercise or "") if cell.role == "starter" else None
                )
                if (
                    reading.lenient
                    and starter
                    and binders.get(starter.answer, "starter") != "starter"
                ):
                    continue
                earlier = self._seen.cells.get(cell.number, CellResult())
                go_on |= reading.lenient and bool(earlier.lacking)
                result = self._run_cell(kernel, cell, reading, go_on, earlier.interrupted)
                go_on |= reading.lenient and bool(result.lacking)
                if not reading.lenient:
                    self._seen.cells[cell.number] = result
                if cell.role != "demo":
                    binders |= dict.fromkeys(result.bound, cell.role)
                    early += [cell] * result.error.startswith("NameError")
                if not self._open():
                    return
            for item in map(self._exercises.__getitem__, self._open()):
                if item.answer in binders and item.id not in self._checked:
                    source = f"__import__('dp_lessons').exercise({item.id!r}).check({item.answer})"
                    self._run_cell(kernel, CodeCell(0, source, "check"), reading)
            if len(early) in (0, len(pending)):
                return
            pending = early

    def _run_cell(
        self,
        kernel: Kernel,
        cell: CodeCell,
        reading: Reading,
        go_on: bool = False,
        slow: bool = False,
    ) -> CellResult:
        """A `slow` cell has used up its time once already, and now gets a tenth of it."""
        if (cell.number, "") in self._seen.stops:
            return CellResult()

        def on_check(exercise: str, guesses: Any) -> CheckResult:
            visible = self._check(kernel, cell, exercise, guesses, reading.lenient)
            self._place = cell.number, ""
            return visible

        self._place = cell.number, ""
        result = kernel.run(cell.source, cell.number, on_check, go_on, 0.1 if slow else 1)
        for id, item in self._exercises.items():
            stuck = any(exercise == id for _, exercise in self._seen.stops)
            if item.answer in result.bound or (cell.role == "own" and not stuck):
                self._checked.discard(id)
        return result

    def _check(
        self, kernel: Kernel, cell: CodeCell, exercise: str, guesses: Any, lenient: bool
    ) -> CheckResult:
        """Judge, keep the verdict if it is the best so far, and return the visible one."""
        seen, self._place = self._seen, (cell.number, exercise)
        is_open = exercise in self._open()
        self._checked.add(exercise)
        unused = cell.role == "check" and not is_open
        if unused or exercise not in self._exercises or self._place in seen.stops:
            return _UNCHECKED
        if self._exercises[exercise].kind == "predict":
            visible = verdict = self._compare(exercise, guesses)
        else:
            visible, verdict = kernel.check()
        with contextlib.suppress(KeyError):
            gain = _merit(verdict) - _merit(seen.verdicts[exercise])
            if not is_open or gain < 0 or (gain == 0 and lenient):
                return visible
        seen.verdicts[exercise], seen.checked_in[exercise] = verdict, cell.number
        return visible
