"""Follows what an LMS holds: which grades the upload must carry, and which it must leave alone."""

import re
from dataclasses import dataclass

from autograder.intake.words import as_number
from autograder.results.columns import GradeCell
from autograder.store.published import PublishedGrade
from autograder.store.records import number


@dataclass(frozen=True)
class GradeChange:
    before: str  # empty for a first grade
    after: float

    @property
    def is_fall(self) -> bool:
        before = as_number(self.before)
        return before is not None and self.after < before


def next_grade(
    before: PublishedGrade | None, cell: GradeCell, was_in_batch: bool, is_new_run: bool, now: str
) -> tuple[PublishedGrade, GradeChange | None]:
    """`is_new_run` says that the last upload files have been set aside."""
    before = before or PublishedGrade(None, "", [], in_upload=False, changed_at=now)
    was_edited = is_edit(cell.in_file, before.known)
    in_lms = cell.in_file if was_edited else before.in_lms

    if cell.grade is None:
        return PublishedGrade(None, in_lms, before.known, False, before.changed_at), None
    if cell.grade != before.grade:
        known = {*before.known, cell.grade, *_numbers(cell.in_file)}
        after = PublishedGrade(cell.grade, number(cell.grade), sorted(known), True, now)
        has_moved = as_number(in_lms) != cell.grade
        return after, GradeChange(in_lms, cell.grade) if has_moved else None
    # Our grade is as it was, so what somebody has entered in the LMS since then stands.
    is_wanted = was_in_batch or (before.in_upload and not is_new_run)
    in_lms = cell.in_file if was_edited else number(cell.grade)
    in_upload = is_wanted and not was_edited
    return PublishedGrade(cell.grade, in_lms, before.known, in_upload, before.changed_at), None


def is_edit(in_file: str, known: list[float]) -> bool:
    """Whether the LMS's file shows something that did not come from us."""
    if (value := as_number(in_file)) is None:
        return bool(in_file)
    # The LMS may show fewer decimals than it was given.
    decimals = len(found[1]) if (found := re.search(r"[.,](\d+)$", in_file)) else 0
    return all(abs(value - each) > 0.5001 * 10**-decimals for each in known)


def _numbers(text: str) -> list[float]:
    value = as_number(text)
    return [] if value is None else [value]
