"""Which of a student's hand-ins of one lesson counts, and how a new one joins them."""

from dataclasses import replace
from datetime import UTC
from enum import Enum, auto

from autograder.policy.lateness import read_time
from autograder.status import MarkStatus
from autograder.store.facts import Work


class Kept(Enum):
    """Why earlier work stands although another hand-in came after it."""

    STRAY = auto()
    EMPTY = auto()
    OLDER = auto()


def why_kept(earlier: Work | None, later: Work) -> Kept | None:
    if earlier is None or later.forced:
        return None
    if later.is_stray:
        return Kept.STRAY
    if earlier.attempted and not later.attempted:
        return Kept.EMPTY
    if earlier.attempted and not earlier.is_stray and _is_older(later, earlier):
        return Kept.OLDER
    return None


def why_not_counted(history: list[Work], work: Work) -> Kept | None:
    """Why the work that counts now would still count once `work` has been added."""
    counted = counted_work(history)
    if kept := why_kept(counted, work):
        return kept
    if work.forced or not (counted and counted.attempted) or work.has_content_of(counted):
        return None
    was_replaced = any(_is_read_again(earlier, work, counted) for earlier in history)
    return Kept.OLDER if was_replaced else None


def counted_place(history: list[Work]) -> int | None:
    """The place in `history` of the work that counts."""
    counted = None
    for place, work in enumerate(history):
        earlier = None if counted is None else history[counted]
        if not work.forgotten and why_kept(earlier, work) is None:
            counted = place
    return counted


def counted_work(history: list[Work]) -> Work | None:
    place = counted_place(history)
    return None if place is None else history[place]


def add(history: list[Work], work: Work) -> None:
    """Work that is handed in again unchanged keeps the decisions that were made about it."""
    same = [each for each in history if not each.forgotten and each.has_content_of(work)]
    if same:
        work.first_run = same[-1].first_run
        work.released = same[-1].released
        _keep_sure_marks(work, same[-1])
    place = _place_of_regraded(history, work)
    if place is None:
        history.append(work)
        return
    earlier = history[place]
    history[place] = replace(
        work,
        handed_in=earlier.handed_in,
        upload=earlier.upload,
        forced=earlier.forced or work.forced,
    )


def _place_of_regraded(history: list[Work], work: Work) -> int | None:
    """The place of the hand-in that `work` only grades again. None if it is a new hand-in."""
    counted = counted_work(history)
    kept = why_not_counted(history, work)
    for place, earlier in enumerate(history):
        if _is_same_handin(earlier, work) and (earlier is counted or kept):
            return place
        if kept is Kept.OLDER and counted and _is_read_again(earlier, work, counted):
            return place
    return None


def handin_times(history: list[Work], work: Work) -> list[str]:
    """The times at which this same work came. A borrowed time counts only if it has no other."""
    copies = _timed_copies(history, work)
    own = [each for each in copies if not _has_borrowed_time(history, each)]
    return [each.handed_in for each in own or copies]


def is_time_in_doubt(history: list[Work], work: Work) -> bool:
    copies = _timed_copies(history, work)
    return bool(copies) and all(_has_borrowed_time(history, each) for each in copies)


def _timed_copies(history: list[Work], work: Work) -> list[Work]:
    return [each for each in history if each.has_content_of(work) and each.handed_in]


def _has_borrowed_time(history: list[Work], work: Work) -> bool:
    """Whether other work had this time first, as when the worksheet is older than the download."""
    return any(
        other.handed_in == work.handed_in
        and other.first_run < work.first_run
        and not other.has_content_of(work)
        for other in history
    )


def _is_read_again(earlier: Work, work: Work, counted: Work) -> bool:
    """Whether `work` is only `earlier` once more, which `counted` has since replaced."""
    if earlier.forgotten or earlier.is_stray or not earlier.has_content_of(work):
        return False
    if work.upload:
        return work.upload == earlier.upload
    if work.handed_in:
        # An old download gets the newer work's time if it is graded with a newer worksheet.
        return work.handed_in in (earlier.handed_in, counted.handed_in)
    return work.batch == earlier.batch != counted.batch


def _is_same_handin(earlier: Work, work: Work) -> bool:
    has_same_content = earlier.has_content_of(work) if work.file else earlier.marks == work.marks
    has_same_source = (
        earlier.upload == work.upload
        and earlier.handed_in == work.handed_in
        and earlier.is_stray == work.is_stray
    )
    return not earlier.forgotten and has_same_content and has_same_source


def _keep_sure_marks(work: Work, earlier: Work) -> None:
    """A fault of the machine's in a regrade says nothing against what the same code did before."""
    for id, mark in work.marks.items():
        old = earlier.marks.get(id)
        if (
            (mark.unsure or mark.status == MarkStatus.GRADER_ERROR)
            and old
            and old.status == MarkStatus.PASSED
        ):
            work.marks[id] = old


def _is_older(work: Work, other: Work) -> bool:
    if work.has_content_of(other):
        return False
    if work.upload and other.upload:
        return work.upload < other.upload
    if not (work.handed_in and other.handed_in):
        return False
    # Both are on the same clock, so which clock that is does not matter.
    mine, theirs = (read_time(each.handed_in, UTC) for each in (work, other))
    return bool(mine and theirs and mine < theirs)
