"""Runs an answer cell's text as a notebook would, after the lesson's set-up cells."""

import functools
import linecache

from autograder.course import learner_notebook
from dp_lessons.lessons import all_lessons

EXERCISES = [item for lesson in all_lessons() for item in lesson.exercises]
CHECKED = [item for item in EXERCISES if item.kind != "written"]


def run_cell(source, namespace):
    name = f"<cell {len(linecache.cache)}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    exec(compile(source, name, "exec"), namespace)


@functools.cache
def _set_up(slug):
    (lesson,) = (lesson for lesson in all_lessons() if lesson.slug == slug)
    namespace = {"__name__": "__main__"}
    for cell in learner_notebook(lesson).cells:
        if cell.metadata.dp_lessons.role == "setup":
            # The checks bring their own GPUs, and use_gpus would last for the whole test run.
            lines = [line for line in cell.source.splitlines() if "use_gpus(" not in line]
            run_cell("\n".join(lines), namespace)
    return namespace


def answer_from(item, source):
    namespace = dict(_set_up(item.id.partition("/")[0]))
    run_cell(source, namespace)
    return namespace[item.answer]
