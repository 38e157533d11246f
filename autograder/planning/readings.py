"""The ways to read a notebook as an answer to one exercise.

What a student's own check saw depends on the order in which they ran their cells, which the file
only hints at. So there are up to three readings: top to bottom as far as the check, the recorded
order of running as far as the check, and top to bottom to the end. Usually they are all the same.
A student who checked their answer under another name gets those readings for that name too.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

from autograder.catalogue import Exercise, Lesson, exercise_of
from autograder.intake.notebook import Notebook
from autograder.intake.recognise import squeezed
from autograder.planning.cells import CodeCell, Statement, code_cells, released_cells
from autograder.planning.slices import Program

MAX_WRITTEN = 50_000  # characters

_CHOICE_OR_CHECK = re.compile(r"""exercise\(\s*['"]([\w/-]+)|\.check\(\s*(\w+)\s*\)""")


@dataclass(frozen=True)
class Reading:
    """`cell` defines `name` and runs whole. Of other cells, only what it needs is run."""

    name: str
    cell: CodeCell | None
    statements: tuple[Statement, ...] = ()

    @property
    def attempted(self) -> bool:
        if self.cell is not None and self.cell.syntax_error:
            return True
        return any(
            statement.origin == "student" and not statement.cell.untouched
            for statement in self.statements
            if statement.cell is self.cell or not statement.names.imports
        )


@dataclass
class Plan:
    """Everything that grading takes from one notebook, by exercise id."""

    readings: dict[str, list[Reading]] = field(default_factory=dict)
    written: dict[str, str | None] = field(default_factory=dict)  # "" blank, None not found
    rivals: dict[str, list[int]] = field(default_factory=dict)  # cells with differing answers

    @property
    def attempts(self) -> int:
        coded = sum(any(r.attempted for r in readings) for readings in self.readings.values())
        return coded + sum(map(bool, self.written.values()))


def plan(notebook: Notebook, lesson: Lesson) -> Plan:
    cells = code_cells(notebook, lesson)
    result = Plan()
    for exercise in lesson.exercises:
        if exercise.written:
            result.written[exercise.id] = _written_answer(notebook, lesson, exercise)
            continue
        own = _without_stale_starters(cells, exercise)
        readings = [
            _read(order, end, lesson, named)
            for named in _as_checked(own, exercise)
            for order, end in _orders(own, named)
        ]
        distinct = list({_identity(reading): reading for reading in readings}.values())
        result.readings[exercise.id] = [r for r in distinct if r.attempted] or distinct[:1]
        rivals = {
            squeezed(cell.source): cell.number
            for cell in own
            if _defines(cell, exercise) and not cell.untouched
        }
        result.rivals[exercise.id] = sorted(rivals.values()) if len(rivals) > 1 else []
    return result


def _identity(reading: Reading) -> tuple[object, ...]:
    """The course's own statements come in two copies, the student's and ours."""
    steps = [(statement.cell.python, statement.index) for statement in reading.statements]
    return reading.name, reading.cell, *dict.fromkeys(steps)


def _defines(cell: CodeCell, exercise: Exercise) -> bool:
    return any(s.origin == "student" and exercise.answer in s.names.binds for s in cell.statements)


def _as_checked(cells: list[CodeCell], exercise: Exercise) -> list[Exercise]:
    """The exercise, and again with the last other name of theirs that the student checked."""
    current, renamed = None, []
    for cell in cells:
        for chosen, name in _CHOICE_OR_CHECK.findall(cell.python):
            current = chosen or current
            if current == exercise.id and name not in ("", exercise.answer):
                renamed.append(replace(exercise, answer=name))
    defined = (named for named in reversed(renamed) if any(_defines(c, named) for c in cells))
    return [exercise, *islice(defined, 1)]


def _without_stale_starters(cells: list[CodeCell], exercise: Exercise) -> list[CodeCell]:
    """An untouched starter does not undo an answer written above it."""
    kept, answered = [], False
    for cell in cells:
        if not (answered and cell.untouched and cell.answer_to == exercise.id):
            kept.append(cell)
        answered |= _defines(cell, exercise) and not cell.untouched
    return kept


def _orders(cells: list[CodeCell], exercise: Exercise) -> Iterator[tuple[list[CodeCell], int]]:
    """Each order of the cells, with how many of them run before the check."""
    orders = [cells]
    if any(cell.run_number for cell in cells if exercise.answer in cell.checks):
        orders.append(sorted(cells, key=lambda cell: cell.run_number or 0))
    for order in orders:
        checks = [at for at, cell in enumerate(order, 1) if exercise.answer in cell.checks]
        answers = [at for at, cell in enumerate(order, 1) if _defines(cell, exercise)]
        if checks and answers and answers[0] <= checks[-1]:
            yield order, checks[-1]
    # Our demonstrations after the student's last line would only rebind names.
    theirs = [
        at
        for at, cell in enumerate(cells, 1)
        if cell.answer_to or any(statement.origin == "student" for statement in cell.statements)
    ]
    yield cells, max(theirs, default=0)


def _read(cells: list[CodeCell], count: int, lesson: Lesson, exercise: Exercise) -> Reading:
    main = _answer_cell(cells[:count], exercise)
    if main is None or main.syntax_error:
        return Reading(exercise.answer, main)

    def usable(group: list[CodeCell]) -> list[Statement]:
        """A demonstration that reuses the answer's name must not replace it."""
        later = set(cells[cells.index(main) + 1 :])
        return [
            statement
            for cell in group
            for statement in cell.statements
            if statement.origin == "student"
            or not (cell in later and exercise.answer in statement.names.binds)
        ]

    # Our set-up comes first and our demonstrations last, in case theirs were deleted.
    setup = usable(released_cells(lesson, "setup"))
    ran = setup + usable(cells[:count])
    program = Program(ran + usable(cells[count:] + released_cells(lesson, "demo")))
    roots = [at for at, statement in enumerate(setup) if _is_for_effect(statement)]
    roots += [at for at, s in enumerate(ran) if s.cell is main or _is_future_import(s)]
    start = next((at for at, statement in enumerate(ran) if statement.cell is main), len(ran))
    roots += [
        at
        for at in program.writers(exercise.answer, len(ran))
        if at < len(ran) and (at >= start or ran[at].origin == "student")
    ]
    return Reading(exercise.answer, main, tuple(program.needed_for(roots, len(ran))))


def _answer_cell(cells: list[CodeCell], exercise: Exercise) -> CodeCell | None:
    labelled = [cell for cell in cells if cell.answer_to == exercise.id]
    defining = [cell for cell in cells if _defines(cell, exercise)]
    # Another exercise's answer may use the same name for a variable of its own.
    defining = [cell for cell in defining if cell.answer_to in (None, exercise.id)] or defining
    written = [cell for cell in defining if not cell.untouched]
    broken = [
        cell
        for cell in cells
        if cell.syntax_error and (cell in labelled or f" {exercise.answer}" in f" {cell.source}")
    ]
    candidates = written or [cell for cell in broken if cell in labelled] or defining
    return next(reversed(candidates or labelled or broken), None)


def _is_for_effect(statement: Statement) -> bool:
    """Such as `use_gpus(2)`. Settings for plots are left out: pyplot is slow to import."""
    return not statement.names.binds and "plt" not in statement.names.uses


def _is_future_import(statement: Statement) -> bool:
    return "annotations" in statement.names.imports


def _written_answer(notebook: Notebook, lesson: Lesson, exercise: Exercise) -> str | None:
    """The answer cell, and any text of the student's between it and our cells around it."""
    released = lesson.notebook["cells"]
    ours = {squeezed(cell["source"]) for cell in released}
    labels = {cell["id"] for cell in released} - {exercise.answer_id}
    place = next(at for at, cell in enumerate(released) if exercise_of(cell) == exercise.id)
    task, starter = released[place - 1], squeezed(exercise.starter)
    ours.discard(starter)

    parts: list[str] = []
    inside = found = False
    for cell in notebook.cells:
        text = squeezed(cell.source)
        labelled = exercise.answer_id in cell.labels
        is_ours = not labelled and (text in ours or bool(cell.labels & labels))
        if labelled or (inside and not is_ours):
            found = True
            if text not in ("", starter) and cell.source not in parts:
                parts.append(cell.source)
        is_task = task["id"] in cell.labels or text == squeezed(task["source"])
        inside = labelled or is_task or (inside and not is_ours)
    return "\n\n".join(parts)[:MAX_WRITTEN] if found else None
