"""A made-up class, for trying the grader out."""

import json
from collections.abc import Callable
from pathlib import Path

from autograder.answers import known_answers
from autograder.course import learner_notebook
from dp_lessons.exercises import Exercise
from dp_lessons.lessons import all_lessons


def _first_known(exercise: Exercise, right: bool) -> str | None:
    return next((a.source for a in known_answers(exercise.id) if a.right == right), None)


# Each student's answer to the nth exercise of a lesson; None leaves the starter.
STUDENTS: dict[str, Callable[[Exercise, int], str | None]] = {
    "solved": lambda exercise, _: exercise.reference(),
    "blank": lambda exercise, _: None,
    "tempting": lambda exercise, _: _first_known(exercise, right=False),
    "alternative": lambda exercise, _: _first_known(exercise, right=True) or exercise.reference(),
    "halfway": lambda exercise, number: exercise.reference() if number < 2 else None,
}


def write_sample_class(folder: Path) -> None:
    for student, answer in STUDENTS.items():
        (folder / student).mkdir(parents=True, exist_ok=True)
        for lesson in all_lessons():
            given = {ex.id: answer(ex, number) for number, ex in enumerate(lesson.exercises)}
            notebook = learner_notebook(lesson, {k: v for k, v in given.items() if v is not None})
            path = folder / student / f"{lesson.name}.ipynb"
            path.write_text(json.dumps(notebook, indent=1) + "\n", encoding="utf-8")
