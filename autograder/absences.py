"""What a student gets for a lesson of which this run found no readable notebook of theirs."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from autograder.catalogue import Course, Lesson
from autograder.intake.recognise import Problem
from autograder.records import Mark, Student, Work

_MAX_CAUSES = 5


class Survey:
    """What one batch (a folder or an archive) holds now, and what it held in earlier runs."""

    def __init__(self, batch: str, students: Sequence[Student]) -> None:
        self._batch, self._students = batch, students
        self._earlier = {
            student.key: {name for name, work in student.lessons.items() if work.batch == batch}
            for student in students
        }
        self._found: dict[str, set[str]] = {}
        self._problems: dict[str, list[Problem]] = {}
        self._moodle_ids: dict[str, str] = {}

    def add(
        self, key: str, lessons: Collection[str], problems: list[Problem], moodle_id: str
    ) -> None:
        self._found[key] = set(lessons)
        self._problems[key] = problems
        self._moodle_ids[key] = moodle_id

    def absences(
        self, course: Course, named: Collection[str]
    ) -> Iterator[tuple[Student, dict[str, Work]]]:
        """Each student, with the lessons that are unreadable or missing for them."""
        due = set(named) or self._due(course)
        shown = due.union(*(student.lessons for student in self._students))
        corrected = self._corrected() if any(self._found.values()) else due
        for student in self._students:
            absent = {}
            for name, lesson in course.items():
                if name in self._found.get(student.key, ()):
                    continue
                if name in due and (work := self._absent(student, lesson, name in corrected)):
                    work.moodle_id = self._moodle_ids.get(student.key, "")
                    absent[name] = work
                elif name in shown and name not in student.lessons:
                    absent[name] = _missing(lesson)
            yield student, absent

    def unexplained(self, student: Student) -> list[str]:
        """The student's unusable files that no lesson's status accounts for."""
        told = " ".join(text for work in student.lessons.values() for text in work.attention)
        problems = self._problems.get(student.key, [])[:_MAX_CAUSES]
        return [f"{problem}." for problem in problems if str(problem) not in told]

    def _due(self, course: Course) -> set[str]:
        """Instructors grade a lesson at a time, so one that nobody handed in is not missing."""
        handed_in = {name for lessons in self._found.values() for name in lessons}
        handed_in |= {p.lesson for own in self._problems.values() for p in own if p.lesson}
        before = {name for key in self._found for name in self._earlier[key]}
        return handed_in or before or set(course)

    def _corrected(self) -> set[str]:
        """The lessons that the batch still holds for at least half of those who had them in it.

        This tells a folder that has been corrected from one that now holds next week's work and
        a stray copy of last week's.
        """
        before: Counter[str] = Counter()
        again: Counter[str] = Counter()
        for key, lessons in self._earlier.items():
            before.update(lessons)
            again.update(lessons & self._found.get(key, set()))
        return {name for name, count in before.items() if 2 * again[name] >= count}

    def _absent(self, student: Student, lesson: Lesson, corrected: bool) -> Work | None:
        """The lesson as unreadable or missing, or None where earlier marks stand."""
        problems = self._problems.get(student.key, [])
        causes = [problem for problem in problems if problem.lesson == lesson.name]
        if not causes:
            earlier = student.lessons.get(lesson.name)
            if earlier and earlier.batch and not (corrected and earlier.batch == self._batch):
                return None
            causes = [problem for problem in problems if problem.lesson is None]
        if not causes:
            return _missing(lesson)
        cause = "; ".join(map(str, causes[:_MAX_CAUSES])) + "."
        marks = {exercise.id: Mark("unreadable", cause) for exercise in lesson.exercises}
        return Work(marks, batch=self._batch, attention=[f"Unreadable: {cause}"])


def _missing(lesson: Lesson) -> Work:
    mark = Mark("missing", "No notebook for this lesson was handed in.")
    return Work({exercise.id: mark for exercise in lesson.exercises})
