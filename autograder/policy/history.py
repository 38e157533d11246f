"""Which of a student's hand-ins of one lesson counts, and how a new one joins them."""

from dataclasses import replace
from datetime import UTC
from enum import Enum, auto

from autograder.policy.lateness import read_time
from autograder.store.records import Work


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
    for place, earlier in enumerate(history):
        is_kept_anyway = why_kept(counted_work(history), work) is not None
        if _is_same_handin(earlier, work) and (place == counted_place(history) or is_kept_anyway):
            # This is a regrade, and not another hand-in.
            history[place] = replace(work, forced=earlier.forced or work.forced)
            return
    history.append(work)


def _is_same_handin(earlier: Work, work: Work) -> bool:
    has_same_content = earlier.has_content_of(work) if work.file else earlier.marks == work.marks
    source, same_source = ((each.upload, each.handed_in, each.is_stray) for each in (earlier, work))
    return not earlier.forgotten and has_same_content and source == same_source


def _keep_sure_marks(work: Work, earlier: Work) -> None:
    """A fault of the machine's in a regrade says nothing against what the same code did before."""
    for id, mark in work.marks.items():
        old = earlier.marks.get(id)
        if (mark.unsure or mark.status == "grader_error") and old and old.status == "passed":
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
