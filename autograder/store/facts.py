"""The facts about a class: what was handed in, and what the instructor has decided.

Results are never stored here. They are computed from these facts, the gradebook's manual marks
and the course file. Every field is stored, so a change to one is a change of `formats.FORMAT`.
"""

import hashlib
import re
from dataclasses import dataclass, field
from enum import StrEnum

from autograder.catalogue import LessonInfo
from autograder.status import MarkStatus

Table = list[list[str]]


class Lms(StrEnum):
    CANVAS = "Canvas"
    MOODLE = "Moodle"


@dataclass(frozen=True)
class Person:
    name: str = ""
    id: str = ""
    login: str = ""
    email: str = ""
    section: str = ""
    canvas_id: str = ""
    moodle_id: str = ""

    @property
    def handle(self) -> str:
        """What to call them until they hand something in."""
        return self.login or self.id or self.name or self.email or self.canvas_id or self.moodle_id


@dataclass
class Mark:
    """The autograder's finding on one exercise. All but `attention` may be shown to the student."""

    status: MarkStatus
    feedback: str = ""
    notes: list[str] = field(default_factory=list)
    mistake: str = ""
    attention: str = ""  # why a person should look
    answer: str = ""  # a digest, to notice a new answer under an old manual mark
    share: float = 0.0  # of the points, that a failed answer's parts or pieces earn
    unsure: bool = False  # the machine may be why it did not pass, so this is no mark yet

    @classmethod
    def our_fault(cls, cause: str) -> "Mark":
        apology = "The grader failed on this exercise. That is our fault, and not a mark."
        return cls(
            MarkStatus.GRADER_ERROR, apology, attention=f"A fault of the grader's own: {cause}"
        )


@dataclass(frozen=True)
class Suspicion:
    """Code that could forge a mark. `reason` reads on from `place`."""

    place: str
    line: str
    reason: str

    def __str__(self) -> str:
        return f"{self.place} {self.reason}: {self.line}".removesuffix(": ")


@dataclass
class Work:
    """One hand-in of one lesson, with its verdicts."""

    marks: dict[str, Mark]
    file: str = ""  # empty if no notebook could be read
    digest: str = ""  # of the student's code, text and helper files; formats 1 and 2 have none
    notebook: str = ""  # the name of its stored notebook for Formgrader
    notes: list[str] = field(default_factory=list)
    attention: list[str] = field(default_factory=list)
    suspicions: list[Suspicion] = field(default_factory=list)
    batch: str = ""  # the folder or archive that it came in
    upload: int = 0  # Canvas numbers uploads as they arrive
    handed_in: str = ""  # the time, as its source wrote it
    is_stray: bool = False  # it came in the LMS's assignment for another lesson
    first_run: int = 0
    last_run: int = 0
    # The instructor's decisions about it.
    forced: bool = False  # by --replace
    forgotten: bool = False
    released: bool = False  # its marks count in spite of the suspicions

    @classmethod
    def missing(cls, lesson: LessonInfo) -> "Work":
        mark = Mark(MarkStatus.MISSING, "No notebook for this lesson was handed in.")
        return cls({exercise.id: mark for exercise in lesson.exercises})

    @property
    def attempted(self) -> bool:
        empty = (MarkStatus.NOT_ATTEMPTED, MarkStatus.MISSING, MarkStatus.UNREADABLE)
        return any(mark.status not in empty for mark in self.marks.values())

    @property
    def is_held(self) -> bool:
        return bool(self.suspicions) and not self.released

    def has_content_of(self, other: "Work") -> bool:
        if self.digest and other.digest:
            return self.digest == other.digest
        mine, theirs = ({id: m.answer for id, m in each.marks.items()} for each in (self, other))
        return bool(self.file and other.file) and mine == theirs


@dataclass(frozen=True)
class Notice:
    """Something about a student's files as a whole that a person should know."""

    text: str
    delivery: str = ""  # a digest of those files' names and sizes
    version: str = ""  # a settled notice comes back if this differs
    tell_student: bool = False


@dataclass
class Student:
    """`key` never changes once given, since manual marks hang on it."""

    key: str
    person: Person = field(default_factory=Person)
    handles: list[str] = field(default_factory=list)  # empty for one known only from a roster
    history: dict[str, list[Work]] = field(default_factory=dict)  # by lesson, oldest first
    extensions: dict[str, str] = field(default_factory=dict)  # the LMS's due time, by lesson
    notices: list[Notice] = field(default_factory=list)
    last_delivery: str = ""
    last_run: int = 0  # that read files of theirs
    forgotten: bool = False

    @property
    def safe_id(self) -> str:
        """The key as a file name and gradebook id. Formgrader does not escape the latter."""
        safe = re.sub(r"[^\w .,@+()-]", "_", self.key)[:40].strip(" .-")
        return safe if safe == self.key else f"{safe}-{digest(self.key)[:8]}".lstrip("-")

    @property
    def feedback_notes(self) -> list[str]:
        """What their feedback says about the files that they handed in last."""
        latest = [notice for notice in self.notices if notice.delivery == self.last_delivery]
        return [notice.text for notice in latest if notice.tell_student]


@dataclass
class Assignment:
    """One assignment of an LMS. Each download holds exactly one."""

    id: int
    lms: Lms
    lessons: list[str]
    is_named: bool = False  # the instructor said which lessons it is for
    guessed: list[str] = field(default_factory=list)  # lessons that count only by our guess
    uploads: list[str] = field(default_factory=list)  # of Canvas: each as "number lesson"
    participants: dict[str, str] = field(default_factory=dict)  # Moodle's numbers, by student
    worksheet: Table = field(default_factory=list)
    worksheet_run: int = 0  # the run that was given it


@dataclass
class Term:
    """What holds for the whole class."""

    runs: int = 0  # of `dp-grade grade`
    counted: list[str] = field(default_factory=list)  # the lessons that count for everybody
    forgotten: list[str] = field(default_factory=list)  # lessons
    latest: list[str] = field(default_factory=list)  # the lessons that the last batch was for
    settled: list[str] = field(default_factory=list)  # digests of what no longer needs a person
    notes: list[str] = field(default_factory=list)  # about the last batch
    gpus: str = "simulated"
    gaps: list[str] = field(default_factory=list)  # in the confinement
    assignments: list[Assignment] = field(default_factory=list)
    canvas_export: Table = field(default_factory=list)
    canvas_export_run: int = 0  # the run that was given it
    canvas_columns: dict[str, str] = field(default_factory=dict)  # each lesson's heading
    canvas_maxima: dict[str, float] = field(default_factory=dict)  # by the assignment's id


def number(value: float | None) -> str:
    return "" if value is None else f"{round(value, 4):g}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def answer_digest(sources: list[str]) -> str:
    """Changes with an answer's indentation, and not with its blank lines or line endings."""
    lines = (line.rstrip() for source in sources for line in source.splitlines())
    return "lines:" + digest("\n".join(filter(None, lines)))
