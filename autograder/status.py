"""What became of one exercise. The values are those of the column `status` in grades.csv."""

from enum import StrEnum, auto


class MarkStatus(StrEnum):
    # The checks' verdicts.
    PASSED = auto()
    FAILED = auto()
    NOT_ATTEMPTED = auto()
    # The answer could not be checked.
    ERROR = auto()
    TIMEOUT = auto()
    OVER_LIMIT = auto()
    CRASHED = auto()
    MISSING = auto()
    UNREADABLE = auto()
    GRADER_ERROR = auto()
    # A control has failed. This is never stored: the mark is then FAILED.
    TAMPERED = auto()
    # A person decides.
    NEEDS_MARKING = auto()
    MARKED = auto()
    HELD = auto()
