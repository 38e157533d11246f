"""Final scores, which are the automatic ones overlaid with the instructor's, and who needs help."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from autograder.catalogue import Course, Exercise, Lesson
from autograder.gradebook import ByHand, Gradebook, automatic_score
from autograder.records import Mark, Student, Work

_UNGRADED = Mark(
    "grader_error",
    "This exercise has not been graded yet.",
    attention="Not graded: the exercise is new, or a run was cut short. Grade again.",
)


def number(value: float | None) -> str:
    return "" if value is None else f"{round(value, 4):g}"


@dataclass
class Score:
    """One student's result on one exercise."""

    exercise: Exercise
    mark: Mark
    by_hand: ByHand
    comment: str

    @property
    def pending(self) -> bool:
        return self.by_hand.score is None and automatic_score(self.exercise, self.mark) is None

    @property
    def status(self) -> str:
        return self.mark.status if self.by_hand.score is None else "marked"

    @property
    def points(self) -> float:
        if self.pending:
            return 0.0
        manual, automatic = self.by_hand.score, automatic_score(self.exercise, self.mark) or 0.0
        return (automatic if manual is None else manual) + self.by_hand.extra_credit

    @property
    def remarks(self) -> list[str]:
        """What the student is told, but for the instructor's comment."""
        remarks = [self.mark.feedback, *self.mark.notes]
        if self.by_hand.score is not None:
            automatic = automatic_score(self.exercise, self.mark)
            if automatic is None:
                remarks = ["Marked by hand."]
            else:
                remarks.insert(0, f"Marked by hand; the checks gave {number(automatic)}.")
        if self.by_hand.extra_credit and not self.pending:
            remarks.append(f"Includes extra credit of {number(self.by_hand.extra_credit)}.")
        return list(filter(None, remarks))

    @property
    def attention(self) -> str:
        if self.by_hand.stale:
            return "The answer has changed since it was marked by hand. That mark still counts."
        if self.by_hand.score is not None:
            return ""
        if self.status == "needs_marking":
            return "A written answer is waiting to be marked in Formgrader."
        return self.mark.attention


@dataclass
class LessonScore:
    lesson: Lesson
    work: Work
    scores: list[Score]
    flagged: bool

    @property
    def points(self) -> float:
        return sum(score.points for score in self.scores)

    @property
    def pending(self) -> int:
        """The points that are neither won nor lost yet."""
        return sum(score.exercise.points for score in self.scores if score.pending)


@dataclass
class Sheet:
    """One student's results."""

    student: Student
    lessons: dict[str, LessonScore]

    @property
    def points(self) -> float:
        return sum(lesson.points for lesson in self.lessons.values())

    @property
    def pending(self) -> int:
        return sum(lesson.pending for lesson in self.lessons.values())


@dataclass
class Todo:
    """Something that needs a person."""

    sheet: Sheet
    where: str
    reason: str


@dataclass
class Results:
    lessons: list[Lesson]
    sheets: list[Sheet]
    settings: dict[str, Any]
    ran: int = 0  # how many jobs this run sent to the sandbox

    @property
    def max_points(self) -> int:
        return sum(lesson.points for lesson in self.lessons)

    def scores(self) -> Iterator[tuple[Sheet, LessonScore, Score]]:
        for sheet in self.sheets:
            for lesson in sheet.lessons.values():
                for score in lesson.scores:
                    yield sheet, lesson, score

    def todo(self) -> list[Todo]:
        found = []
        for sheet in self.sheets:
            found += [Todo(sheet, "", text) for text in dict.fromkeys(sheet.student.attention)]
            for name, lesson in sheet.lessons.items():
                reasons = lesson.work.attention + ["Flagged in Formgrader."] * lesson.flagged
                found += [Todo(sheet, name, reason) for reason in reasons]
                found += [
                    Todo(sheet, s.exercise.id, s.attention) for s in lesson.scores if s.attention
                ]
        return found


def collect(
    course: Course, students: list[Student], gradebook: Gradebook, settings: dict[str, Any]
) -> Results:
    lessons = [
        lesson
        for name, lesson in course.items()
        if any(name in student.lessons for student in students)
    ]
    by_hand, flagged = gradebook.by_hand(), gradebook.flagged()
    sheets = []
    for student in sorted(students, key=lambda student: (student.key.casefold(), student.key)):
        sheet = Sheet(student, {})
        for lesson in lessons:
            work = student.lessons.get(lesson.name, Work({}))
            scores = [
                Score(
                    exercise,
                    work.marks.get(exercise.id, _UNGRADED),
                    by_hand.get((student.safe_id, exercise.grade_id), ByHand()),
                    by_hand.get((student.safe_id, exercise.answer_id), ByHand()).comment,
                )
                for exercise in lesson.exercises
            ]
            is_flagged = (student.safe_id, lesson.name) in flagged
            sheet.lessons[lesson.name] = LessonScore(lesson, work, scores, is_flagged)
        sheets.append(sheet)
    return Results(lessons, sheets, settings)
