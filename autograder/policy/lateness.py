"""How late a hand-in is, from the time as its source wrote it."""

import contextlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache

from autograder.catalogue import LessonRules


@dataclass(frozen=True)
class Lateness:
    """The times are in UTC, and None where there is none."""

    handed_in: datetime | None = None
    due: datetime | None = None  # with the student's extension
    days: int = 0  # periods of 24 hours that were begun after that
    share_lost: float = 0.0


def lateness(rules: LessonRules, student: str, times: Iterable[str], lms_due: str) -> Lateness:
    """`times` are those at which this same work was handed in, and the earliest counts.

    `lms_due` is the student's own due time in the LMS, which counts if it is the later one.
    """
    due = rules.extensions.get(student, rules.due)
    if due is None:
        return Lateness()
    if lms_due and (extended := read_time(lms_due, rules.zone)):
        due = max(due, extended)
    readable = filter(None, (read_time(written, rules.zone) for written in times if written))
    if (handed_in := min(readable, default=None)) is None:
        return Lateness(due=due)
    days = max(math.ceil((handed_in - due) / timedelta(days=1)), 0)
    return Lateness(handed_in, due, days, min(days * rules.penalty_per_day, 1.0))


@cache
def read_time(written: str, zone: tzinfo) -> datetime | None:
    """None unless there is only one way to read it. Without a zone of its own, it is in `zone`."""
    text, _, name = written.rpartition(" ")
    with contextlib.suppress(ValueError):
        if name.isalpha():  # as nbgrader writes it
            return _in_named_zone(datetime.fromisoformat(text), name, zone)
    try:
        moment: datetime | None = datetime.fromisoformat(written)
    except ValueError:
        moment = _in_words(written)
    if moment is None or ":" not in written:
        return None
    return moment.replace(tzinfo=moment.tzinfo or zone).astimezone(UTC)


def _in_named_zone(clock: datetime, name: str, zone: tzinfo) -> datetime | None:
    """Zones share abbreviations, so only UTC's and the course's own are known."""
    if name in ("UTC", "GMT"):
        return clock.replace(tzinfo=UTC)
    readings = (clock.replace(tzinfo=zone, fold=fold) for fold in (0, 1))
    return next((each.astimezone(UTC) for each in readings if each.tzname() == name), None)


def _in_words(written: str) -> datetime | None:
    """As Moodle writes it, in any language. A spreadsheet's 01/02/27 has two readings."""
    import dateparser  # slow to load

    readings = {
        dateparser.parse(written, settings={"STRICT_PARSING": True, "DATE_ORDER": order})
        for order in ("DMY", "MDY")
    } - {None}
    return readings.pop() if len(readings) == 1 else None
