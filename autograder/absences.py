"""What a student gets for a lesson of which this run found no readable notebook of theirs."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from autograder.catalogue import Lesson
from autograder.intake.recognise import Problem
from autograder.records import Mark, Student, Work


def regraded_lessons(
    earlier: Mapping[str, Collection[str]], now: Mapping[str, Collection[str]]
) -> set[str]:
    """The lessons that this batch held before and still holds, for half their students or more.

    Each argument gives the lessons found, by student. The test tells a folder that has been
    corrected from one that now holds next week's work and a stray copy of last week's.
    """
    before = Counter(lesson for lessons in earlier.values() for lesson in lessons)
    again = Counter(name for key in earlier for name in earlier[key] if name in now.get(key, ()))
    return {lesson for lesson, count in before.items() if 2 * again[lesson] >= count}


def absent_work(
    student: Student,
    lesson: Lesson,
    problems: Sequence[Problem],
    batch: str,
    regraded: bool,
) -> Work | None:
    """The lesson as unreadable or missing, or None where earlier marks stand."""
    earlier = student.lessons.get(lesson.name)
    causes = [problem for problem in problems if problem.lesson == lesson.name]
    if not causes:
        if earlier and earlier.batch and not (regraded and earlier.batch == batch):
            return None
        causes = [problem for problem in problems if problem.lesson is None]
    if causes:
        cause = "; ".join(map(str, causes[:5])) + "."
        return _all(lesson, Mark("unreadable", cause), batch, [f"Unreadable: {cause}"])
    return _all(lesson, Mark("missing", "No notebook for this lesson was handed in."), "", [])


def _all(lesson: Lesson, mark: Mark, batch: str, attention: list[str]) -> Work:
    marks = dict.fromkeys((exercise.id for exercise in lesson.exercises), mark)
    return Work(marks, batch=batch, attention=attention)
