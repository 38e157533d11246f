"""Final scores, which are the automatic ones overlaid with the instructor's, and who needs help."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from autograder.catalogue import Course, ExerciseInfo, LessonInfo
from autograder.policy.lateness import Lateness, lateness
from autograder.store.gradebook import ByHand, Gradebook, automatic_score, final_score
from autograder.store.records import Mark, Student, Term, Work, digest, number
from dp_lessons.render.wording import count

OPTIONAL = "This exercise is optional, and does not count."
_UNGRADED = Mark(
    "grader_error",
    "This exercise has not been graded yet.",
    attention="Not graded: the exercise is new, or a run was cut short. Grade again.",
)


@dataclass
class Score:
    """One student's result on one exercise."""

    exercise: ExerciseInfo
    mark: Mark
    by_hand: ByHand
    comment: str

    @property
    def pending(self) -> bool:
        return final_score(self.exercise, self.mark, self.by_hand) is None

    @property
    def status(self) -> str:
        return self.mark.status if self.by_hand.score is None else "marked"

    @property
    def points(self) -> float:
        return final_score(self.exercise, self.mark, self.by_hand) or 0.0

    @property
    def remarks(self) -> list[str]:
        """What the student is told, but for the instructor's comment."""
        remarks = [self.mark.feedback, *self.mark.notes]
        if self.exercise.optional:
            remarks.append(OPTIONAL)
        elif self.by_hand.score is not None:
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
        if self.exercise.optional:
            return ""
        if self.by_hand.stale:
            return "The answer has changed since it was marked by hand. That mark still counts."
        if self.by_hand.score is not None:
            return ""
        if self.status == "needs_marking":
            return "A written answer is waiting to be marked in Formgrader."
        return self.mark.attention


@dataclass
class LessonScore:
    lesson: LessonInfo
    work: Work
    scores: list[Score]
    flagged: bool
    late: Lateness = field(default_factory=Lateness)

    @property
    def earned(self) -> float:
        return sum(score.points for score in self.scores)

    @property
    def penalty(self) -> float:
        return round(max(self.earned, 0) * self.late.share_lost, 4)

    @property
    def points(self) -> float:
        return self.earned - self.penalty

    @property
    def weighted(self) -> float:
        """What it adds to the total."""
        return self.points * self.lesson.rules.weight

    @property
    def timing(self) -> str:
        """What the student is told about the due date, if there is one."""
        late, shown = self.late, self.lesson.rules.shown
        if not (late.due and late.handed_in):
            return ""
        extended = " with your extension" * (late.due != self.lesson.rules.due)
        text = f"Due {shown(late.due)}{extended}, and handed in {shown(late.handed_in)}"
        if not late.days:
            return f"{text}: on time."
        return (
            f"{text}: {count(late.days, 'day')} late. Earned {number(self.earned)}, less a penalty "
            f"of {number(self.penalty)} ({number(100 * late.share_lost)}%), gives "
            f"{number(self.points)}."
        )

    @property
    def pending(self) -> int:
        """The points that are neither won nor lost yet."""
        return sum(score.exercise.points for score in self.scores if score.pending)

    @property
    def final(self) -> float | None:
        return None if self.pending else self.points

    @property
    def was_graded(self) -> bool:
        """False where there is nothing to judge by, so that an LMS's own entry should stand."""
        by_hand = any(score.status == "marked" for score in self.scores)
        return bool(self.work.file or self.work.lowered or by_hand)


@dataclass
class Sheet:
    """One student's results."""

    student: Student
    lessons: dict[str, LessonScore]

    @property
    def points(self) -> float:
        return sum(lesson.weighted for lesson in self.lessons.values())

    @property
    def pending(self) -> float:
        return sum(each.pending * each.lesson.rules.weight for each in self.lessons.values())

    @property
    def extra_credit(self) -> float:
        scores = (score for lesson in self.lessons.values() for score in lesson.scores)
        return sum(score.by_hand.extra_credit for score in scores if not score.pending)


@dataclass
class Todo:
    """Something that needs a person."""

    sheet: Sheet
    where: str
    reason: str
    lesson: str = ""
    pending: bool = False  # points hang on it, so only a mark settles it
    version: str = ""  # new work raises a settled item again

    @property
    def code(self) -> str:
        """How `dp-grade settle` names it. Students with the same item share the code."""
        return digest(f"{self.where} {self.reason}")[:5]

    @property
    def digest(self) -> str:
        return digest(f"{self.sheet.student.key} {self.where} {self.reason} {self.version}")[:16]


@dataclass
class Results:
    lessons: list[LessonInfo]  # those that are due
    sheets: list[Sheet]
    term: Term
    ran: int = 0  # how many notebooks this run sent to the sandbox
    upload_notes: list[str] = field(default_factory=list)
    policy_notes: list[str] = field(default_factory=list)

    @cached_property
    def last_change(self) -> int:
        """The latest run that changed anybody's work."""
        works = (work for sheet in self.sheets for work in sheet.student.lessons.values())
        return max((work.changed_in for work in works), default=0)

    @cached_property
    def latest(self) -> list[LessonInfo]:
        """The lessons that that run was mainly about, and not those of a little late work."""
        changed = Counter(name for _, name, _ in self._changed_in(self.last_change))
        most = max((changed[lesson.name] for lesson in self.lessons), default=0)
        return [lesson for lesson in self.lessons if 2 * changed[lesson.name] > most]

    @property
    def uses_canvas(self) -> bool:
        return any(sheet.student.person.canvas_id for sheet in self.sheets)

    @property
    def uncounted(self) -> Counter[str]:
        """How many students have worked on each lesson that is not due."""
        works = (item for sheet in self.sheets for item in sheet.student.lessons.items())
        return Counter(name for name, work in works if work.attempted and name not in self.term.due)

    def lowered(self, run: int | None = None) -> list[tuple[Sheet, str]]:
        """The marks that a run lowered: by default, the latest that changed any."""
        changes = self._changed_in(self.last_change if run is None else run)
        return [(sheet, work.lowered) for sheet, _, work in changes if work.lowered]

    def _changed_in(self, run: int) -> Iterator[tuple[Sheet, str, Work]]:
        for sheet in self.sheets:
            for name, work in sheet.student.lessons.items():
                if work.changed_in == run:
                    yield sheet, name, work

    @property
    def max_points(self) -> float:
        return sum(lesson.worth for lesson in self.lessons)

    def scores(self) -> Iterator[tuple[Sheet, LessonScore, Score]]:
        for sheet in self.sheets:
            for lesson in sheet.lessons.values():
                for score in lesson.scores:
                    yield sheet, lesson, score

    def todo(self, earlier: bool = False) -> list[Todo]:
        """What needs a person now, or with `earlier`, what was left unsettled in other weeks."""
        settled, latest = set(self.term.settled), {lesson.name for lesson in self.latest}
        found = []
        for sheet in self.sheets:
            for todo, standing in _todos(sheet):
                recent = standing or todo.lesson in latest or todo.version == str(self.last_change)
                if not todo.lesson:
                    recent = sheet.student.seen_in >= self.last_change
                if recent != earlier and (todo.pending or todo.digest not in settled):
                    found.append(todo)
        return found


def _todos(sheet: Sheet) -> Iterator[tuple[Todo, bool]]:
    """Each item, and whether it stays on the list from week to week."""
    for text in dict.fromkeys(sheet.student.attention):
        yield Todo(sheet, "", text), False
    for name, lesson in sheet.lessons.items():
        version = str(lesson.work.changed_in)
        for reason in lesson.work.attention:
            yield Todo(sheet, name, reason, name, version=version), False
        if lesson.flagged:
            yield Todo(sheet, name, "Flagged in Formgrader.", name), True
        for score in (score for score in lesson.scores if score.attention):
            todo = Todo(sheet, score.exercise.id, score.attention, name, score.pending, version)
            yield todo, score.pending or score.by_hand.stale


def collect(course: Course, students: list[Student], gradebook: Gradebook, term: Term) -> Results:
    lessons = [lesson for name, lesson in course.items() if name in term.due]
    lessons = [lesson for lesson in lessons if lesson.rules.is_set]
    students = [student for student in students if not student.forgotten]
    by_hand, flagged = gradebook.by_hand(), gradebook.flagged()
    sheets = []
    for student in sorted(students, key=lambda student: (student.key.casefold(), student.key)):
        sheet = Sheet(student, {})
        for lesson in lessons:
            work = student.lessons.get(lesson.name) or Work.missing(lesson)
            entered = by_hand if lesson.name in student.lessons else {}  # not if it is forgotten
            scores = [
                Score(
                    exercise,
                    work.marks.get(exercise.id, _UNGRADED),
                    entered.get((student.safe_id, exercise.grade_id), ByHand()),
                    entered.get((student.safe_id, exercise.answer_id), ByHand()).comment,
                )
                for exercise in lesson.exercises
            ]
            is_flagged = (student.safe_id, lesson.name) in flagged
            late = lateness(lesson.rules, student.key, work.handed_in)
            sheet.lessons[lesson.name] = LessonScore(lesson, work, scores, is_flagged, late)
        sheets.append(sheet)
    return Results(lessons, sheets, term)
