"""Runs an answer cell's text as a notebook would, after the lesson's set-up cells."""

import functools
import re

from autograder.course.lesson_cells import learners_cells
from dp_lessons.exercises.running import run_cells
from dp_lessons.lessons import all_lessons

EXERCISES = [item for lesson in all_lessons() for item in lesson.exercises]
CHECKED = [item for item in EXERCISES if item.kind != "written"]


@functools.cache
def _set_up(slug):
    (lesson,) = (lesson for lesson in all_lessons() if lesson.slug == slug)
    cells = [cell.source for cell in learners_cells(lesson) if cell.role == "setup"]
    # The checks bring their own GPUs, and use_gpus would last for the whole test run.
    return run_cells(re.sub(r".*use_gpus\(.*", "", source) for source in cells)


def answer_from(item, source):
    return run_cells([source], _set_up(item.id.partition("/")[0]))[item.answer]
