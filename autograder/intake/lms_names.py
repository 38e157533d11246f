"""Reads the names that Canvas and Moodle give to the files in a download."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass

_MOODLE = re.compile(r"(?P<name>.+?)(?:_(?P<id>\d+))?_assignsubmission_(?:[a-z]+_?)")
# A look-ahead, so that every pair of numbers in a name is found.
_CANVAS_FILE = re.compile(r"(?=(_(LATE_|late_)?([1-9]\d*)_([1-9]\d*)_).+\.\w+$)")
_CANVAS_TEXT = re.compile(r"(.*?)_(LATE_)?(\d+)_(?:text|link)\.html")
_CANVAS_ANONYMOUS = re.compile(r"(LATE_)?anon_([^_]+)_(\d+)?_?")


@dataclass(frozen=True)
class LmsName:
    name: str
    id: str
    prefix: str  # what the LMS put before the student's own file name
    upload: int = 0
    late: bool = False
    anonymous: bool = False


def moodle_name(entry: str) -> LmsName | None:
    """The folder of the default group has no number."""
    found = _MOODLE.match(entry)
    return LmsName(found["name"], found["id"] or "", found[0]) if found else None


def canvas_names(entries: Collection[str], known_ids: Collection[str]) -> dict[str, list[LmsName]]:
    """How each entry may be read as `name_userid_uploadid_file`, the shortest name first.

    Names and file names hold numbers too, so the batch and the roster rule readings out: no two
    uploads share a number, no two names share a user id, and uploads have numbers of one length.
    """
    readings = {entry: _readings(entry) for entry in entries}
    for entry, options in readings.items():
        sure = [o for o in options if o.id in known_ids] or [o for o in options if o.late]
        readings[entry] = sure or options
    uploads = Counter(number for found in readings.values() for number in {o.upload for o in found})
    names = defaultdict(set)
    for option in (option for options in readings.values() for option in options):
        names[option.id].add(option.name)
    for options in readings.values():
        if not any(o.id in known_ids or o.late or o.anonymous for o in options):
            possible = [o for o in options if not o.upload or uploads[o.upload] == 1]
            options[:] = [o for o in possible if len(names[o.id]) == 1]
    lengths = {len(str(found[0].upload)) for found in readings.values() if len(found) == 1}
    return {
        entry: [o for o in options if len(str(o.upload)) in lengths] or options
        for entry, options in readings.items()
        if options
    }


def _readings(entry: str) -> list[LmsName]:
    if found := _CANVAS_ANONYMOUS.match(entry):
        return [LmsName("anon", found[2], found[0], int(found[3] or 0), bool(found[1]), True)]
    if found := _CANVAS_TEXT.fullmatch(entry):
        return [LmsName(found[1], found[3], "", late=bool(found[2]))]
    return [
        LmsName(name, found[3], name + found[1], int(found[4]), bool(found[2]))
        for found in _CANVAS_FILE.finditer(entry)
        if not (name := entry[: found.start()]).upper().endswith("_LATE")
    ]
