"""The one function that turns facts into results. It reads nothing and changes nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from autograder.catalogue import Course, LessonInfo
from autograder.policy.applying import with_students
from autograder.policy.history import counted_place, counted_work, handin_times
from autograder.policy.lateness import lateness
from autograder.results import todo
from autograder.results.columns import Column, lms_columns
from autograder.results.scores import LessonScore, Score, Sheet
from autograder.results.todo import Todo
from autograder.status import MarkStatus
from autograder.store.facts import Mark, Student, Term, Work
from autograder.store.gradebook import ByHand, ManualMarks
from dp_lessons.render.wording import some_of

_UNGRADED = Mark(
    MarkStatus.GRADER_ERROR,
    "This exercise has not been graded yet.",
    attention="Not graded: the exercise is new. Grade this work again.",
)


@dataclass(frozen=True)
class Facts:
    course: Course  # with the course file's rules on it
    term: Term
    students: list[Student]
    manual: ManualMarks


@dataclass
class Results:
    facts: Facts
    lessons: list[LessonInfo]  # those that count
    sheets: list[Sheet]
    columns: list[Column]  # the grades, as each LMS would hold them
    todo: list[Todo]
    notes: list[str]  # on what the rules could not do

    @property
    def max_points(self) -> float:
        return sum(lesson.worth for lesson in self.lessons)

    def scores(self) -> Iterator[tuple[Sheet, LessonScore, Score]]:
        for sheet in self.sheets:
            for lesson in sheet.lessons.values():
                for score in lesson.scores:
                    yield sheet, lesson, score


def compute_results(facts: Facts) -> Results:
    term, settled = facts.term, set(facts.term.settled)
    students = [student for student in facts.students if not student.forgotten]
    students.sort(key=lambda student: (student.key.casefold(), student.key))
    course, faults = with_students(facts.course, students)
    lessons = [x for x in course.values() if x.name in term.counted and x.rules.is_set]
    sheets = [
        Sheet(student, {x.name: _lesson_score(student, x, facts.manual, settled) for x in lessons})
        for student in students
    ]
    items = dict.fromkeys(item for sheet in sheets for item in todo.of_a_student(sheet))
    notes = [f"{fault}." for fault in faults]
    notes += [*_lessons_that_do_not_count(facts, lessons), *_work_without_a_time(sheets)]
    notes += _work_of_forgotten_students(facts)
    return Results(
        facts,
        lessons,
        sheets,
        lms_columns(term, lessons, sheets),
        [item for item in items if not item.code or item.digest not in settled],
        notes,
    )


def _lesson_score(
    student: Student, lesson: LessonInfo, manual: ManualMarks, settled: set[str]
) -> LessonScore:
    history = student.history.get(lesson.name, [])
    place = counted_place(history)
    work = Work.missing(lesson) if place is None else history[place]
    entered = {} if place is None else manual.cells  # those on forgotten work lie unused

    scores = []
    for exercise in lesson.exercises:
        mark = work.marks.get(exercise.id, _UNGRADED)
        is_unsure = False
        if mark.unsure:
            item = todo.of_a_mark(student, lesson.name, work, exercise.id, mark)
            is_unsure = item.digest not in settled
        by_hand = entered.get((student.safe_id, exercise.grade_id), ByHand())
        comment = entered.get((student.safe_id, exercise.answer_id), ByHand()).comment
        scores.append(Score(exercise, mark, by_hand, comment, work.is_held, is_unsure))

    times = handin_times(history, work)
    return LessonScore(
        lesson,
        work,
        place,
        scores,
        lateness(lesson.rules, student.key, times, student.extensions.get(lesson.name, "")),
        flagged=(student.safe_id, lesson.name) in manual.flagged,
        was_withdrawn=not work.file and (work.forced or any(each.file for each in history)),
    )


def _lessons_that_do_not_count(facts: Facts, lessons: list[LessonInfo]) -> Iterator[str]:
    for name in sorted(set(facts.term.counted) - {lesson.name for lesson in lessons}):
        yield f"{name} has been handed in, but the course file leaves it out: it does not count."
    attempts: Counter[str] = Counter()
    for student in (each for each in facts.students if not each.forgotten):
        for name, history in student.history.items():
            work = counted_work(history)
            if name not in facts.term.counted and work and work.attempted:
                attempts[name] += 1
    for name, students in sorted(attempts.items()):
        yield (
            f"{name} does not count yet; {students} of the class handed it in. It counts once you "
            f"grade a batch of it, as with --lesson {name[:2]}."
        )


def _work_of_forgotten_students(facts: Facts) -> Iterator[str]:
    for student in facts.students:
        if student.forgotten and student.last_run == facts.term.runs:
            yield (
                f"{student.key} has been forgotten, so their work is stored but does not count. "
                "`dp-grade forget --undo` brings them back."
            )


def _work_without_a_time(sheets: list[Sheet]) -> Iterator[str]:
    students = defaultdict(list)
    for sheet in sheets:
        for name, score in sheet.lessons.items():
            if score.late.due and score.work.file and not score.late.handed_in:
                students[name, _why_untimed(score.work)].append(sheet.student.key)
    for (name, why), keys in students.items():
        yield f"No late penalty in {name} for {some_of(keys)}: {why}."


def _why_untimed(work: Work) -> str:
    if work.upload:
        return "Canvas gives no hand-in time, and applies its own late policy"
    if work.handed_in:
        return (
            f"the hand-in time {work.handed_in!r} cannot be read for certain. Give the course file "
            "that time's `timezone`, or write it like 2027-02-01 23:59:00+01:00"
        )
    return (
        "there is no hand-in time. One comes from timestamp.txt in the nbgrader layout, or from "
        "Moodle's worksheet as the roster"
    )
