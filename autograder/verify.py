"""`dp-grade verify`: starters and wrong answers fail, and right ones pass, every time."""

import contextlib
import io
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import nbformat

from autograder.course import master_notebook
from autograder.course.lesson_cells import learners_cells
from autograder.hidden import hidden_cases
from dp_lessons.exercises import Exercise, Lesson, judging
from dp_lessons.exercises.running import run_cells
from dp_lessons.sources import KnownAnswer, Role, known_answers
from dp_lessons.workspace.saved_notebook import run_saved


def verify(lessons: Sequence[Lesson], times: int, show: Callable[[str], None]) -> bool:
    """Each answer meets the hidden cases once, and the visible ones `times` times."""
    results = [_verify_lesson(lesson, times, show) for lesson in lessons]
    return all(results)


def _verify_lesson(lesson: Lesson, times: int, show: Callable[[str], None]) -> bool:
    setup = [cell.source for cell in learners_cells(lesson) if cell.role == Role.SETUP]
    is_sound = True
    for item in (item for item in lesson.exercises if item.kind != "written"):
        known = known_answers(item.id)
        starter = KnownAnswer("the starter", item.starter, right=False, mistake=None)
        reference = KnownAnswer("the reference", item.reference(), right=True, mistake=None)
        faults = []
        for answer in (starter, reference, *known):
            if fault := _fault(item, setup, answer, times):
                faults.append(f"{answer.name} {fault}")
        if faults:
            show("\n  ".join([f"{item.id}: FAULT", *faults]))
            is_sound = False
        else:
            more = f", with {len(known)} more judged rightly" if known else ""
            show(f"{item.id}: ok: the starter fails and the reference passes{more}")
    if is_sound and (faults := _cell_faults(lesson)):
        show("\n  ".join([f"{lesson.name}: FAULT when solved, in an empty folder", *faults]))
        is_sound = False
    return is_sound


def _cell_faults(lesson: Lesson) -> list[str]:
    """Students and the grader have none of the author's other files."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{lesson.name}.ipynb")
        nbformat.write(master_notebook(lesson), path)
        return run_saved(path).problems


def _fault(item: Exercise, setup: list[str], known: KnownAnswer, times: int) -> str | None:
    """What is wrong with how the check judges this answer. It reads on from the answer's name."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            namespace = run_cells([*setup, known.source])
            if item.answer not in namespace:
                return f"does not define {item.answer}"
            answer = namespace[item.answer]
            verdict = judging.judge(item, answer, item.cases + hidden_cases(item))
            repeats = range(times) if times > 1 else ()
            again = [judging.judge(item, answer, item.cases) for _ in repeats]
    except Exception as error:
        return f"or its check raised {type(error).__name__}: {error}"

    if verdict.passed != known.right:
        return f"fails. {verdict.message}" if known.right else "passes"
    if known.mistake and verdict.mistake != known.mistake:
        return f"is told the mistake {verdict.mistake!r}, and not {known.mistake!r}"
    if known.source == item.starter and verdict.share:
        return "earns a part of the points"
    outcomes = {f"{each.status} ({each.mistake}, {each.share})" for each in again}
    return f"gets different verdicts: {', '.join(sorted(outcomes))}" if len(outcomes) > 1 else None
