"""Turns what a notebook did into a mark for each exercise, in words for its student."""

from dataclasses import dataclass

from autograder.catalogue import ExerciseInfo
from autograder.intake.cells import CodeCell
from autograder.marking.running import Observed
from autograder.sandbox.jobs import CellResult, Stopped
from autograder.store.records import Mark, answer_digest

_MAX_NOTES = 3


@dataclass
class Marked:
    """A mark, and what an instructor needs to see beside it."""

    mark: Mark
    answer: str = ""
    output: str = ""
    detail: str = ""


def mark_written(text: str | None) -> Marked:
    if text is None:
        lost = "The cell for the written answer was not found."
        return Marked(Mark("not_attempted", lost, attention=f"{lost} Look in the submitted file."))
    if not text:
        blank = "Not attempted: the answer cell holds no text of yours."
        return Marked(Mark("not_attempted", blank))
    waiting = Mark("needs_marking", "Waiting to be marked by hand.", answer=answer_digest([text]))
    return Marked(waiting, text)


def mark_code(
    exercise: ExerciseInfo, cells: list[CodeCell], seen: Observed, seconds: float
) -> Marked:
    """Points need an explicit pass."""
    results = {cell: seen.cells.get(cell.number, CellResult()) for cell in cells}
    theirs = [c for c in cells if c.is_about(exercise) or exercise.answer in results[c].bound]
    theirs = [cell for cell in theirs if cell.role in ("answer", "text", "own")]
    troubles = {
        cell: trouble
        for cell in cells
        if cell.role in ("answer", "own", "setup")
        and (trouble := _trouble(cell, results[cell], seen.stops.get((cell.number, "")), seconds))
    }
    mark = _mark(exercise, seen, theirs, [troubles[cell] for cell in theirs if cell in troubles])

    others = [cell for cell in troubles if cell.exercise in (None, exercise.id)]
    shown = [c for c in others if mark.status != "passed" or troubles[c].status != "error"]
    if theirs:
        notes = (troubles[cell].feedback for cell in sorted(shown, key=lambda c: c not in theirs))
        mark.notes = [note for note in notes if note != mark.feedback][:_MAX_NOTES]
    binders = [cell for cell in theirs if exercise.answer in results[cell].bound]
    if len({cell.source for cell in binders}) > 1 and exercise.id in seen.checked_in:
        numbers, at = ", ".join(str(c.number) for c in binders), seen.checked_in[exercise.id]
        place = f"the check in cell {at}" if at else "the end of the notebook"
        mark.notes.append(f"Cells {numbers} define {exercise.answer}; it was marked at {place}.")
    if theirs and mark.status != "passed" and not mark.attention:
        lacking = next((results[c].lacking for c in others if results[c].lacking), "")
        if mark.status in ("timeout", "over_limit", "crashed"):
            mark.attention = mark.feedback
        elif lacking and (mark.status == "error" or "raised" in mark.feedback):
            mark.attention = f"The answer may need something that the grader lacks: {lacking}"

    at = seen.checked_in.get(exercise.id, 0)
    labelled = [cell for cell in cells if cell.exercise == exercise.id and cell.role != "check"]
    answers = [cell for cell in binders if cell.number <= at] or binders or labelled or theirs
    own = [cell.source for cell in cells if cell.role == "own" or cell in theirs]
    mark.answer = answer_digest(own)
    detail = seen.verdicts[exercise.id].detail if exercise.id in seen.verdicts else ""
    if not answers:
        return Marked(mark)
    return Marked(mark, answers[-1].source, results[answers[-1]].output, detail)


def _mark(
    exercise: ExerciseInfo, seen: Observed, theirs: list[CodeCell], troubles: list[Mark]
) -> Mark:
    verdict, ended = seen.verdicts.get(exercise.id), seen.ended
    if ended and ended.status == "tampered":
        return _tampered(ended.reason)
    if verdict and verdict.status == "tampered":
        return _tampered(verdict.feedback)
    if verdict and verdict.status == "passed":
        return Mark("passed", verdict.feedback)
    if ended and ended.status == "grader_error":
        return Mark.our_fault(ended.reason.strip().rpartition("\n")[2])
    if verdict and verdict.status == "grader_error":
        return Mark.our_fault(verdict.detail.strip().rpartition("\n")[2])
    if verdict and verdict.status == "failed" and verdict.share:
        return Mark("failed", verdict.feedback, mistake=verdict.mistake, share=verdict.share)
    for (_, checked), stop in reversed(seen.stops.items()):
        if checked == exercise.id and theirs:
            return Mark(stop.status, f"While being checked, the answer {stop.reason}.")
    if verdict and verdict.status == "failed":
        return Mark("failed", verdict.feedback, mistake=verdict.mistake)
    if troubles:
        return Mark(troubles[-1].status, troubles[-1].feedback)
    if verdict:
        return Mark("not_attempted", verdict.feedback)
    if ended and theirs:
        return Mark(ended.status, f"This was never reached: an earlier cell {ended.reason}.")
    if any(cell.role == "answer" for cell in theirs):
        return Mark("error", f"Cell {theirs[-1].number} does not define {exercise.answer}.")
    return Mark("not_attempted", f"Not attempted: no code of yours defines {exercise.answer}.")


def _tampered(how: str) -> Mark:
    text = f"The notebook's code {how}."
    return Mark("failed", f"{text} That earns nothing.", attention=f"Tampering: {text}")


def _trouble(
    cell: CodeCell, result: CellResult, stop: Stopped | None, seconds: float
) -> Mark | None:
    if stop:
        return Mark(stop.status, f"Cell {cell.number} {stop.reason}, and was left out.")
    if result.interrupted:
        return Mark("timeout", f"Cell {cell.number} was interrupted after {seconds:g} s.")
    place = f"Line {result.line} of cell" if result.line else "Cell"
    return Mark("error", f"{place} {cell.number} raised {result.error}") if result.error else None
