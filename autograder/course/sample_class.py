"""A made-up class, for trying the grader out."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

from autograder.course.notebooks import learner_notebook
from dp_lessons.exercises import Exercise
from dp_lessons.lessons import all_lessons
from dp_lessons.sources import known_answers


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
    for name, text in _notebooks():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def is_sample_class(folder: Path) -> bool:
    """Whether every file in the folder is one of ours, unchanged. Then it is safe to run."""
    ours = {text for _, text in _notebooks()}
    files = [path for path in folder.rglob("*") if not path.is_dir() or path.is_symlink()]
    longest = 2 * max(map(len, ours))
    return folder.is_dir() and all(
        path.is_file()
        and path.stat().st_size <= longest
        and path.read_text(encoding="utf-8", errors="replace") in ours
        for path in files
        if path.name != ".DS_Store"
    )


def _notebooks() -> Iterator[tuple[str, str]]:
    """Each file's path and text."""
    for student, answer in STUDENTS.items():
        for lesson in all_lessons():
            given = {ex.id: answer(ex, number) for number, ex in enumerate(lesson.exercises)}
            notebook = learner_notebook(lesson, {k: v for k, v in given.items() if v is not None})
            yield f"{student}/{lesson.name}.ipynb", json.dumps(notebook, indent=1) + "\n"
