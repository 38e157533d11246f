"""Marks one exercise: runs each reading of it in the sandbox and words the result."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from autograder.catalogue import Exercise
from autograder.intake.recognise import squeezed
from autograder.planning.cells import CodeCell, Statement
from autograder.planning.readings import Plan, Reading
from autograder.records import Mark, digest
from autograder.sandbox.jobs import Job, Limits, Outcome, Role, Step

Run = Callable[[Job], Outcome]

_STOPPED = ("timeout", "over_limit", "crashed")
# Of an exercise's readings, the lowest rank counts. Any other status ranks 2.
_RANKS = {"passed": 0, "grader_error": 1, "error": 3, "not_attempted": 4}
_MAX_LEFT_OUT = 3  # cells that hang or crash, for each exercise
_DDP_TIME = 3  # times the usual limit: several ranks compute at once


@dataclass
class Marked:
    """A mark, and what an instructor needs to see beside it."""

    mark: Mark
    answer: str = ""
    helpers: list[CodeCell] = field(default_factory=list)
    output: str = ""
    detail: str = ""


def mark_exercise(exercise: Exercise, plan: Plan, limits: Limits, run: Run) -> Marked:
    """Points need an explicit pass. The first reading that passes counts, or else the first."""
    if exercise.written:
        return _written(plan.written[exercise.id])
    if exercise.distributed:
        limits = replace(limits, seconds=limits.seconds * _DDP_TIME)
    tried = []
    for reading in plan.readings[exercise.id]:
        named = replace(exercise, answer=reading.name)
        tried.append((reading, _mark_reading(named, reading, limits, run)))
        if tried[-1][1].mark.status == "passed":
            break
    reading, marked = min(tried, key=lambda entry: _RANKS.get(entry[1].mark.status, 2))
    if reading.name != exercise.answer:
        marked.mark.notes.append(f"{reading.name} was marked, since the notebook checks it.")
    elif (rivals := plan.rivals[exercise.id]) and reading.cell:
        marked.mark.notes.append(
            f"Cells {', '.join(map(str, rivals))} define {exercise.answer} differently; "
            f"cell {reading.cell.number} was marked."
        )
    sources = [marked.answer, *(cell.source for cell in marked.helpers)]
    marked.mark.answer = digest(squeezed("".join(sources)))
    return marked


def _written(text: str | None) -> Marked:
    if text is None:
        lost = "The cell for the written answer was not found."
        return Marked(Mark("not_attempted", lost, attention=f"{lost} Look in the submitted file."))
    if not text:
        return Marked(
            Mark("not_attempted", "Not attempted: the answer cell holds no text of yours.")
        )
    mark = Mark("needs_marking", "Waiting to be marked by hand.", answer=digest(squeezed(text)))
    return Marked(mark, text)


def _mark_reading(exercise: Exercise, reading: Reading, limits: Limits, run: Run) -> Marked:
    cell = reading.cell
    if cell is None:
        return Marked(Mark("not_attempted", f"Not attempted: no cell defines {exercise.answer}."))
    if cell.syntax_error:
        problem = f"Cell {cell.number} is not valid Python. {cell.syntax_error}"
        return Marked(Mark("error", problem), cell.source)
    if not reading.attempted:
        state = "is unchanged" if cell.untouched else "holds no code"
        return Marked(
            Mark("not_attempted", f"Not attempted: the answer cell {state}."), cell.source
        )

    # Another cell that hangs or crashes may not be needed after all, so try again without it.
    statements = list(reading.statements)
    left_out: list[tuple[Statement, Outcome]] = []
    while True:
        outcome = run(_job(exercise, cell, statements, limits))
        culprit = None if outcome.step is None else statements[outcome.step]
        if culprit is None or culprit.cell is cell or len(left_out) == _MAX_LEFT_OUT:
            break
        left_out.append((culprit, outcome))
        statements.remove(culprit)

    mark = _worded(exercise, cell, outcome, statements)
    for statement, stop in left_out:
        mark.notes.append(f"{_place(statement)} {stop.feedback}, and was left out.")
        if mark.status in ("failed", "error") and statement.names.binds:
            mark.status = stop.status
    if mark.status in _STOPPED:
        mark.attention = " ".join([mark.feedback, *mark.notes])
    if outcome.replaced:
        mark.attention = f"The code replaced {', '.join(outcome.replaced)}, on which checks rely."
    helpers = {s.cell for s in reading.statements if s.origin == "student" and s.cell is not cell}
    ordered = sorted(helpers, key=lambda helper: helper.number)
    return Marked(mark, cell.source, ordered, outcome.output, outcome.detail)


def _job(exercise: Exercise, answer: CodeCell, statements: list[Statement], limits: Limits) -> Job:
    cells = list(dict.fromkeys(statement.cell.python for statement in statements))

    def role(statement: Statement) -> Role:
        if statement.cell is answer:
            return "answer"
        return "setup" if statement.origin == "setup" and not statement.cell.number else "support"

    steps = [Step(cells.index(s.cell.python), s.index, role(s)) for s in statements]
    return Job(exercise.id, exercise.answer, cells, steps, limits, exercise.distributed)


def _worded(exercise: Exercise, cell: CodeCell, outcome: Outcome, ran: list[Statement]) -> Mark:
    if outcome.status == "grader_error":
        return Mark.our_fault(outcome.detail.strip().rpartition("\n")[2])
    if outcome.status in _STOPPED:
        who = "While being checked, the answer"
        who = who if outcome.step is None else _place(ran[outcome.step])
        return Mark(outcome.status, f"{who} {outcome.feedback}.")

    errors = [f"{_place(ran[step])} raised {error}" for step, error in outcome.errors]
    own = [
        text
        for text, (step, _) in zip(errors, outcome.errors, strict=True)
        if ran[step].cell is cell
    ]
    if outcome.status == "undefined" or (own and outcome.status == "not_attempted"):
        problem = own[-1] if own else f"Cell {cell.number} does not define {exercise.answer}."
        return Mark("error", problem, [text for text in errors if text != problem][:3])
    notes = own if outcome.status == "passed" else errors
    return Mark(outcome.status, outcome.feedback, notes[:3], outcome.mistake)


def _place(statement: Statement) -> str:
    cell = f"cell {statement.cell.number}" if statement.cell.number else "a demonstration"
    return f"Line {statement.line} of {cell}"
