"""What needs a person. An item stays until it is settled, or until its cause is gone."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from autograder.policy.history import is_time_in_doubt
from autograder.results.scores import LessonScore, Score, Sheet
from autograder.status import MarkStatus
from autograder.store.facts import Mark, Student, Work, digest
from autograder.store.published import MarkChange


class Remedy(Enum):
    """What takes an item off the list."""

    SETTLE = auto()
    SETTLE_BY_CODE = auto()  # settling it accepts a score, so `settle --all` must not
    MARK = auto()  # by hand, or by another run
    RELEASE = auto()


@dataclass(frozen=True)
class Todo:
    student: str  # their key; empty for an item about the whole class
    where: str
    reason: str
    lessons: tuple[str, ...] = ()
    version: str = ""  # new work raises a settled item again
    remedy: Remedy = Remedy.SETTLE
    evidence: tuple[str, ...] = ()

    @property
    def code(self) -> str:
        """How `dp-grade settle` names it. Students with the same item share the code."""
        can_be_settled = self.remedy in (Remedy.SETTLE, Remedy.SETTLE_BY_CODE)
        return digest(f"{self.where} {self.reason}")[:5] if can_be_settled else ""

    @property
    def digest(self) -> str:
        return digest(f"{self.student} {self.where} {self.reason} {self.version}")[:16]


def item_for_lowered_mark(change: MarkChange) -> Todo:
    return Todo(change.student, "", change.text, tuple(change.lessons), str(change.serial))


def of_a_mark(student: Student, lesson: str, work: Work, exercise: str, mark: Mark) -> Todo:
    remedy = Remedy.SETTLE
    if mark.status == MarkStatus.GRADER_ERROR:
        remedy = Remedy.MARK
    elif mark.unsure:
        remedy = Remedy.SETTLE_BY_CODE
    return Todo(student.key, exercise, mark.attention, (lesson,), str(work.first_run), remedy)


def of_a_student(sheet: Sheet) -> Iterator[Todo]:
    """Settled ones too."""
    student = sheet.student
    for notice in student.notices:
        yield Todo(student.key, "", notice.text, version=notice.version)
    for result in sheet.lessons.values():
        yield from of_a_lesson(student, result)


def of_a_lesson(student: Student, result: LessonScore) -> Iterator[Todo]:
    name, work = result.lesson.name, result.work
    reasons = list(work.attention)
    if work.file and not work.attempted:
        reasons.append("The notebook is blank: no exercise was attempted. It earns 0.")
    if result.late.due and is_time_in_doubt(student.history.get(name, []), work):
        reasons.append(
            "This work has the hand-in time of earlier, other work, so it may be later than it "
            "seems. If the worksheet is older than the download, grade again with a new one."
        )
    for reason in reasons:
        yield Todo(student.key, name, reason, (name,), str(work.first_run))
    if result.flagged:
        yield Todo(student.key, name, "Flagged in Formgrader.", (name,))
    if any(score.status == MarkStatus.HELD and score.pending for score in result.scores):
        reason = "Held: the code could forge a mark, so the notebook is out of totals and uploads."
        evidence = tuple(map(str, work.suspicions))
        yield Todo(student.key, name, reason, (name,), remedy=Remedy.RELEASE, evidence=evidence)
    for score in result.scores:
        if not score.exercise.optional and (item := _of_a_score(student, result, score)):
            yield item


def _of_a_score(student: Student, result: LessonScore, score: Score) -> Todo | None:
    name, work, exercise = result.lesson.name, result.work, score.exercise.id
    if score.by_hand.stale:
        reason = "The answer has changed since it was marked by hand. That mark still counts."
        return Todo(student.key, exercise, reason, (name,), str(work.first_run))
    if score.status == MarkStatus.NEEDS_MARKING:
        reason = "A written answer is waiting to be marked in Formgrader."
        return Todo(student.key, exercise, reason, (name,), remedy=Remedy.MARK)
    if score.status not in (MarkStatus.MARKED, MarkStatus.HELD) and score.mark.attention:
        return of_a_mark(student, name, work, exercise, score.mark)
    return None
