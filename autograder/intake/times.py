"""Finds when work was handed in, in the words of a source that the student cannot write."""

import contextlib
import re

from autograder.intake.files import File, Unreadable
from autograder.intake.layout import Batch, Handin
from autograder.intake.roster import Roster
from autograder.intake.text import decode


def note_times(batch: Batch, roster: Roster | None) -> None:
    for handin in batch.handins:
        if batch.layout == "nbgrader":
            stamps = (file for file in handin.files if file.path.parts[1:] == ("timestamp.txt",))
            handin.times = {file.path.parts[0]: _nbgrader(file) for file in stamps}
        elif batch.layout == "moodle" and roster and roster.worksheet:
            handin.times = {"": roster.worksheet.handed_in(handin.moodle_id)}
            handin.due = roster.worksheet.due(handin.moodle_id)


def time_of(handin: Handin, file: File) -> str:
    """nbgrader has one time for each assignment's folder, and Moodle one for everything."""
    return handin.times.get(file.path.parts[0], handin.times.get("", ""))


def _nbgrader(stamp: File) -> str:
    with contextlib.suppress(Unreadable):
        text = " ".join(decode(stamp.head(100)).split())
        return f"{text} UTC" if re.fullmatch(r"[\d-]+[ T][\d:.]+", text) else text  # its default
    return "an unreadable timestamp.txt"
