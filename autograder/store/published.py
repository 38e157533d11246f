"""The results as they were last written out, which the next command compares its own with."""

from dataclasses import dataclass, field


@dataclass
class PublishedScore:
    """One student's result in one lesson."""

    points: float  # what it adds to their total
    worth: float
    exercises: dict[str, float | None]  # None while a score is pending
    was_graded: bool
    work: int | None  # the place of the counted work in the student's history
    # A digest of each thing that the result depends on, so that a change can name its cause.
    inputs: dict[str, str]
    in_gradebook: str  # a digest of what nbgrader's gradebook was given


@dataclass
class PublishedGrade:
    """One student's grade in one assignment of an LMS."""

    changed_at: str  # when our grade last changed
    given: float | None = None  # the last grade that we put into an upload
    in_lms: str = ""  # what the LMS holds once every upload has been imported
    # What the LMS may hold without anybody having edited it: our grades and what they replace.
    known: list[float] = field(default_factory=list)
    was_edited: bool = False  # in the LMS, since our grade last changed
    in_upload: bool = False
    is_withheld: bool = False  # we have no grade to give at present
    is_stranded: bool = False  # the student or the lesson is no longer in the results


@dataclass
class PublishedColumn:
    title: str
    lessons: list[str]
    maximum: float
    is_in_use: bool  # the class is known to use this LMS
    grades: dict[str, PublishedGrade] = field(default_factory=dict)  # by student


@dataclass
class MarkChange:
    """`text` starts with the lesson or the assignment. A class-wide change has no student."""

    student: str
    lessons: list[str]
    text: str
    is_fall: bool
    serial: int = 0
    points_before: float | None = None  # of its one lesson, to tell when a fall has been undone
    stranded_in: str = ""  # the key of the column whose stranded grades this is about


@dataclass
class Published:
    run: int = 0
    scores: dict[str, dict[str, PublishedScore]] = field(default_factory=dict)  # student, lesson
    columns: dict[str, PublishedColumn] = field(default_factory=dict)
    # Falls stay until they are settled, and other changes until the next run of `grade`.
    changes: list[MarkChange] = field(default_factory=list)
    changes_ever: int = 0
