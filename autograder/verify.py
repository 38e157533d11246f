"""`dp-grade verify`: starters and wrong answers fail, and right ones pass, every time."""

import contextlib
import io
import linecache
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import nbformat

from autograder.answers import known_answers
from autograder.course import master_notebook
from autograder.course.source import OWN_SOURCES, own_answers, read_lesson, references
from autograder.hidden import hidden_cases
from dp_lessons.exercises import Exercise, Lesson, judging
from dp_lessons.workspace.saved_notebook import run_saved


def verify(lessons: Sequence[Lesson], times: int, show: Callable[[str], None]) -> bool:
    """Each answer meets the hidden cases once, and the visible ones `times` times."""
    faults = 0
    for lesson in lessons:
        earlier = faults
        for item in (item for item in lesson.exercises if item.kind != "written"):
            answers = list(_answers(lesson, item))
            found = [
                f"{name} {fault}"
                for name, source, is_right in answers
                if (fault := _fault(lesson, item, source, is_right, times))
            ]
            fine = "ok: the starter fails and the reference passes"
            fine += f", with {len(answers) - 2} more judged rightly" * (len(answers) > 2)
            show(f"{item.id}: " + ("\n  ".join(["FAULT", *found]) if found else fine))
            faults += len(found)
        if lesson.name in OWN_SOURCES and faults == earlier and (found := _cell_faults(lesson)):
            show("\n  ".join([f"{lesson.name}: FAULT when solved, in an empty folder", *found]))
            faults += len(found)
    return not faults


def _cell_faults(lesson: Lesson) -> list[str]:
    """Students and the grader have none of the author's other files."""
    with tempfile.TemporaryDirectory() as folder:
        nbformat.write(master_notebook(lesson), path := Path(folder, f"{lesson.name}.ipynb"))
        return run_saved(path).problems


def _answers(lesson: Lesson, item: Exercise) -> Iterator[tuple[str, str, bool]]:
    yield "the starter", item.starter, False
    yield "the reference", references(lesson)[item.id], True
    if lesson.name in OWN_SOURCES:
        wrong = (source for id, source in own_answers(lesson, "wrong") if id == item.id)
        yield from ((f"wrong answer {at}", source, False) for at, source in enumerate(wrong, 1))
    else:
        yield from ((repr(each.name), each.source, each.right) for each in known_answers(item.id))


def _fault(lesson: Lesson, item: Exercise, source: str, is_right: bool, times: int) -> str:
    setup = [cell.source for cell in read_lesson(lesson) if cell.role == "setup"]
    namespace: dict[str, Any] = {"__name__": "__main__"}
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            for text in (*setup, source):
                name = f"<cell {len(linecache.cache)}>"
                linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
                exec(compile(text, name, "exec"), namespace)
            if item.answer not in namespace:
                return f"does not define {item.answer}"
            answer = namespace[item.answer]
            whole = judging.judge(item, answer, item.cases + hidden_cases(item))
            again = [judging.judge(item, answer, item.cases) for _ in range(times * (times > 1))]
    except Exception as error:
        return f"or its check raised {type(error).__name__}: {error}"
    if whole.passed != is_right:
        return f"fails. {whole.message}" if is_right else "passes"
    if source == item.starter and whole.share:
        return "earns a part of the points"
    seen = {(each.status, each.mistake, each.share) for each in again}
    return f"gets different verdicts: {sorted(map(str, seen))}" if len(seen) > 1 else ""
