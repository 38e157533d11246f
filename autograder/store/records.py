"""What is known about a class, as the grader works with it. `formats` says how it is stored."""

import hashlib
import re
from dataclasses import dataclass, field

from autograder.catalogue import LessonInfo

Table = list[list[str]]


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

    status: str
    feedback: str = ""
    notes: list[str] = field(default_factory=list)
    mistake: str = ""
    attention: str = ""  # why a person should look
    answer: str = ""  # a digest, to notice a new answer under an old manual mark
    share: float = 0.0  # of the points, that a failed answer's parts or pieces earn

    @classmethod
    def our_fault(cls, cause: str) -> "Mark":
        apology = "The grader failed on this exercise. That is our fault, and not a mark."
        return cls("grader_error", apology, attention=f"A fault of the grader's own: {cause}")


@dataclass
class Work:
    """One student's marks for one lesson. Two are equal if the same work got the same marks."""

    marks: dict[str, Mark]
    file: str = ""  # empty if no notebook could be read
    notes: list[str] = field(default_factory=list)
    attention: list[str] = field(default_factory=list)
    batch: str = field(default="", compare=False)  # the folder or archive that it came in
    moodle_id: str = field(default="", compare=False)
    upload: int = field(default=0, compare=False)  # Canvas numbers uploads as they arrive
    handed_in: str = field(default="", compare=False)  # the time, as its source wrote it
    changed_in: int = field(default=0, compare=False)  # the number of a run
    lowered: str = field(default="", compare=False)  # which marks that run lowered
    upload_run: int = field(default=0, compare=False)  # the run whose upload files hold it
    uploaded: str | None = field(default=None, compare=False)  # the score last put into one

    @classmethod
    def missing(cls, lesson: LessonInfo) -> "Work":
        mark = Mark("missing", "No notebook for this lesson was handed in.")
        return cls({exercise.id: mark for exercise in lesson.exercises})

    @property
    def attempted(self) -> bool:
        empty = ("not_attempted", "missing", "unreadable")
        return any(mark.status not in empty for mark in self.marks.values())


@dataclass
class Student:
    """`key` never changes once given, since manual marks hang on it."""

    key: str
    person: Person = field(default_factory=Person)
    handles: list[str] = field(default_factory=list)  # empty for one known only from a roster
    lessons: dict[str, Work] = field(default_factory=dict)
    attention: list[str] = field(default_factory=list)  # about their latest hand-in
    told: list[str] = field(default_factory=list)  # what their feedback says about it
    seen_in: int = 0  # the run that read it
    forgotten: bool = False
    forgotten_lessons: dict[str, Work] = field(default_factory=dict)

    @property
    def safe_id(self) -> str:
        """The key as a file name and gradebook id. Formgrader does not escape the latter."""
        safe = re.sub(r"[^\w .,@+()-]", "_", self.key)[:40].strip(" .-")
        return safe if safe == self.key else f"{safe}-{digest(self.key)[:8]}".lstrip("-")


@dataclass
class Term:
    """What holds for the whole class."""

    runs: int = 0  # finished ones, so that a run which was cut short keeps its number
    due: list[str] = field(default_factory=list)  # the lessons that count for everybody
    settled: list[str] = field(default_factory=list)  # digests of what no longer needs a person
    notes: list[str] = field(default_factory=list)  # about the latest batch
    gpus: str = "simulated"
    gaps: list[str] = field(default_factory=list)  # in the confinement
    canvas_export: Table = field(default_factory=list)
    canvas_columns: dict[str, str] = field(default_factory=dict)  # named by the instructor
    worksheets: dict[str, Table] = field(default_factory=dict)  # Moodle's, by lesson
    fresh: list[str] = field(default_factory=list)  # "canvas" and lessons: the latest run's files


def number(value: float | None) -> str:
    return "" if value is None else f"{round(value, 4):g}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def answer_digest(sources: list[str]) -> str:
    """Changes with an answer's indentation, and not with its blank lines or line endings."""
    lines = (line.rstrip() for source in sources for line in source.splitlines())
    return "lines:" + digest("\n".join(filter(None, lines)))
