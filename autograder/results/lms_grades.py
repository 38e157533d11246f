"""Follows what an LMS holds: which grades the upload must carry, and which it must leave alone."""

import re
from dataclasses import dataclass, replace

from autograder.intake.words import as_number
from autograder.results.columns import GradeCell
from autograder.store.facts import number
from autograder.store.published import PublishedGrade


@dataclass(frozen=True)
class GradeChange:
    before: str  # empty for a first grade
    after: float
    replaces_an_edit: bool

    @property
    def is_fall(self) -> bool:
        before = as_number(self.before)
        return before is not None and self.after < before


@dataclass(frozen=True)
class Occasion:
    """What the present command means for one grade."""

    now: str
    is_new_run: bool  # the last upload files have been set aside
    is_file_new: bool  # this command was given the LMS's own file
    was_in_batch: bool  # this command graded the student's work


def next_grade(
    before: PublishedGrade | None, cell: GradeCell, occasion: Occasion
) -> tuple[PublishedGrade, GradeChange | None]:
    """The grade's new record, and the change that importing the upload would make in the LMS.

    There are three cases. With no grade of ours, nothing is uploaded. A grade of ours that has
    changed is always uploaded. One that has not changed gives way to an edit made in the LMS.
    """
    before = before or PublishedGrade(changed_at=occasion.now)
    after = replace(before, in_upload=False, is_withheld=cell.grade is None, is_stranded=False)
    shows_an_edit = is_edit(cell.in_file, before.known)
    if shows_an_edit:
        after.in_lms, after.was_edited = cell.in_file, True
    if cell.grade is None:
        return after, None

    change = None
    if as_number(after.in_lms) != cell.grade:
        change = GradeChange(after.in_lms, cell.grade, after.was_edited)
    if cell.grade != before.given:
        known = sorted({*before.known, cell.grade, *_numbers(cell.in_file)})
        ours = PublishedGrade(occasion.now, cell.grade, number(cell.grade), known, in_upload=True)
        return ours, change

    # Our grade is as it was, so what somebody has entered in the LMS since then stands.
    if shows_an_edit:
        return after, None
    after.in_lms = number(cell.grade)
    shows_our_grade = bool(cell.in_file) and not is_edit(cell.in_file, [cell.grade])
    if shows_our_grade and occasion.is_file_new:
        after.known = [cell.grade]  # it has been imported, so going back would now be an edit
    if after.was_edited and shows_our_grade:
        return after, None  # the file may be older than the edit, which an upload would undo

    is_back = before.is_withheld or before.is_stranded
    is_still_waiting = before.in_upload and not occasion.is_new_run
    after.in_upload = occasion.was_in_batch or is_back or is_still_waiting or after.was_edited
    if after.was_edited:  # the edit has since been removed, so our grade goes in anew
        after.changed_at, after.was_edited = occasion.now, False
    return after, change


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
