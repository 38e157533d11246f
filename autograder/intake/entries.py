"""A batch's top-level files and folders, and what their names say about whose they are."""

import contextlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from autograder.catalogue import Course
from autograder.errors import GradingError
from autograder.intake.files import CLASS_ARCHIVE, File, Unreadable, in_archive, in_folder, on_disk
from autograder.intake.recognise import may_be_a_lesson
from autograder.intake.words import plain
from autograder.store.facts import Person

Entries = dict[str, list[File]]  # by top-level name

_ENDING = re.compile(r"(\.(ipynb|py|zip|tar|t?gz|bz2|xz|txt|json|pdf|html|docx?))+$", re.I)
_COPY_NUMBER = re.compile(r"( ?\(\d+\)|-Copy\d+)$")


def listed(path: Path, out: Path, cleanup: contextlib.ExitStack) -> list[File]:
    """Every file of the batch. Of an nbgrader course, only those under submitted/."""
    if (path / "submitted").is_dir():
        path = path / "submitted"
    elif (path / "nbgrader_config.py").exists():
        raise GradingError(f"{path} is an nbgrader course without a submitted/ folder")
    try:
        if path.is_dir():
            return list(in_folder(path, skip=out.resolve()))
        file = on_disk(path, path.name)
        if file.is_archive or file.head(2) == b"PK":
            return list(in_archive(file, CLASS_ARCHIVE, cleanup))
    except Unreadable as reason:
        raise GradingError(f"{path} {reason}") from reason
    return [file]


def by_top_level(files: Iterable[File]) -> Entries:
    entries: Entries = {}
    for file in files:
        if file.path.parts:
            entries.setdefault(file.path.parts[0], []).append(file)
    return entries


def is_folder(files: list[File]) -> bool:
    return len(files[0].path.parts) > 1 or files[0].open is None


def is_work(files: list[File]) -> bool:
    """Whether a top-level entry is a folder, an archive or a notebook."""
    return is_folder(files) or files[0].is_archive or may_be_a_lesson(files[0])


class Names:
    """Knows the lessons' names, and those of the students on the roster or from earlier runs."""

    def __init__(self, course: Course, people: Sequence[Person]) -> None:
        self.course = course
        self.canvas_ids = {person.canvas_id or person.id for person in people} - {""}
        words = (word for p in people for word in (p.name, p.id, p.login, p.email.split("@")[0]))
        self._known = set(map(plain, words)) - {""}
        self._full_names = {plain(person.name) for person in people}
        lessons = "|".join(name[3:].replace("_", "[-_ ]") for name in course)
        self._lesson = re.compile(rf"[-_ ]*(?<!\d)\d\d[-_ ](?:{lessons})(?:\.\d+)?[-_ ]*", re.I)

    def __contains__(self, name: str) -> bool:
        return plain(name) in self._known

    def is_anonymous(self, name: str, participant: str) -> bool:
        """Whether a Moodle folder's name is only the word before a participant's number."""
        is_on_the_worksheet = participant and plain(name + participant) in self._full_names
        return name == "Participant" or bool(is_on_the_worksheet)

    def stem(self, name: str) -> str:
        return _ENDING.sub("", name) or name

    def is_numbered(self, name: str) -> bool:
        return bool(_COPY_NUMBER.search(self.stem(name)))

    def student_in(self, name: str) -> str:
        """A file's name without its ending, a copy's number and a lesson's name. May be empty."""
        parts = self._lesson.split(_COPY_NUMBER.sub("", self.stem(name)))
        return "_".join(filter(None, parts))

    def are_one_students(self, entries: Entries) -> bool:
        """Whether these are a learner's own notebooks, as `dp-lessons start` names them."""
        work = [top for top, files in entries.items() if is_work(files)]
        lessons = [top for top in work if top not in ("start_here.ipynb", "old")]
        plain_names = not any(self.student_in(top) or self.is_numbered(top) for top in lessons)
        return bool(lessons) and plain_names and not any(is_folder(entries[t]) for t in lessons)
