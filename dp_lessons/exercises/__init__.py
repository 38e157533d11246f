"""The mechanism behind `ex.check`, `ex.hint` and `ex.solution`. It knows no lesson."""

from dp_lessons.exercises.declaration import Part
from dp_lessons.exercises.definition import Exercise, Lesson
from dp_lessons.exercises.predictions import Question, predictions, raises
from dp_lessons.exercises.texts import notebook_folder
from dp_lessons.exercises.tracebacks import expect_error
from dp_lessons.exercises.verdict import Case, Mistake, Verdict

__all__ = [
    "Case",
    "Exercise",
    "Lesson",
    "Mistake",
    "Part",
    "Question",
    "Verdict",
    "expect_error",
    "notebook_folder",
    "predictions",
    "raises",
]
