"""Finds a class that zipping or unzipping has put one folder or archive further down."""

import contextlib
import re
from collections import Counter

from autograder.errors import GradingError
from autograder.intake.choice import holdings
from autograder.intake.entries import Entries, Names, by_top_level, is_folder, is_work
from autograder.intake.files import CLASS_ARCHIVE, File, Unreadable, in_archive
from autograder.intake.lms_names import canvas_names, moodle_name

_NAMED_AS_A_CLASS = re.compile(r"submissions?|submitted|students|class", re.I)
_CLASS_SIZE = 4  # one student may keep two or three copies of a lesson, but hardly more


def unwrapped(
    entries: Entries, names: Names, layout: str | None, cleanup: contextlib.ExitStack
) -> tuple[Entries, bool]:
    """The entries that are students, and whether they were found in nbgrader's submitted/."""
    is_nbgrader, forced = False, layout == "wrapped"
    while True:
        if "submitted" in entries and is_folder(entries["submitted"]):
            entries, is_nbgrader = _inside(entries["submitted"], cleanup), True
        work = {top: files for top, files in entries.items() if is_work(files)}
        if is_nbgrader or layout in ("folders", "files") or not work:
            return entries, is_nbgrader
        if not forced and (any(map(moodle_name, work)) or canvas_names(work, names.canvas_ids)):
            return entries, False
        found: list[File] = []
        verdicts = []
        for (
            top,
            files,
        ) in work.items():  # it is all of them or none, so a student cannot pass as one
            inside = _inside(files, cleanup)
            verdicts.append(bool(inside) and (forced or _is_a_class(top, files, inside, names)))
            if verdicts[-1] is False and not forced:
                return entries, False
            found += [file for below in inside.values() for file in below] or files
        if not all(verdicts) and not forced and layout is None:
            raise GradingError(
                f"{', '.join(list(work)[:3])} may hold one student's work or a class's. Pass "
                "--layout folders if that is the student, or --layout wrapped if the students "
                "are inside"
            )
        entries, forced = by_top_level(found), False


def _inside(files: list[File], cleanup: contextlib.ExitStack) -> Entries:
    if is_folder(files):
        return by_top_level(file.at(*file.path.parts[1:]) for file in files)
    with contextlib.suppress(Unreadable):  # if it is a student's, they get the cause later
        if files[0].is_archive:
            return by_top_level(in_archive(files[0], CLASS_ARCHIVE, cleanup))
    return {}


def _is_a_class(top: str, files: list[File], inside: Entries, names: Names) -> bool | None:
    """None if it may be. Unless it clearly is one, an archive is the student it is named after."""
    if names.student_in(top) in names:
        return False
    if _NAMED_AS_A_CLASS.fullmatch(names.student_in(top)) or "submitted" in inside:
        return True
    work = [name for name, below in inside.items() if is_work(below)]
    moodle = {found.id for name in inside if (found := moodle_name(name))}
    canvas = [options[0] for options in canvas_names(work, names.canvas_ids).values()]
    if len(moodle) > 1 or len({found.name for found in canvas}) > 1:
        return True
    holders = _holders(inside, names)
    if not is_folder(files):
        return None if holders >= _CLASS_SIZE else False
    known = sum(names.student_in(name) in names for name in work)
    if moodle or known or holders >= _CLASS_SIZE or {o.id for o in canvas} & names.canvas_ids:
        return True
    return None if holders > 1 or (canvas and len(canvas) == len(work)) else False


def _holders(inside: Entries, names: Names) -> int:
    """The most entries, named differently, that hold work on one lesson."""
    holders = {
        (lesson, holder)
        for name, files in inside.items()
        if (holder := names.student_in(name)) not in ("", "old")
        for lesson in holdings([file for file in files if file.open], names.course).attempted
    }
    return max(Counter(lesson for lesson, _ in holders).values(), default=0)
