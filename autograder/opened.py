"""An output folder, locked and loaded, with everything that a command needs to work on it."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from autograder.catalogue import Course, fingerprint, load_course
from autograder.errors import GradingError
from autograder.results import Results, publish
from autograder.sandbox.host import Sandbox
from autograder.store.backup import guarded_gradebook
from autograder.store.cache import Cache
from autograder.store.folder import Folder
from autograder.store.gradebook import Gradebook
from autograder.store.records import Student, Term


def say(text: str) -> None:
    tqdm.write(text, file=sys.stderr)


@dataclass
class Opened:
    folder: Folder
    term: Term
    students: list[Student]
    course: Course
    cache: Cache
    gradebook: Gradebook

    def publish(self) -> Results:
        results = publish(self.folder, self.course, self.students, self.gradebook, self.term)
        self.folder.save_term(self.term)  # last, since a run ends when its number is stored
        return results


@contextlib.contextmanager
def opened(folder: Folder, sandbox: Sandbox, fresh: bool = False) -> Iterator[Opened]:
    """The caller holds the folder's lock."""
    term, students = folder.load()
    with guarded_gradebook(folder, students) as gradebook:
        cache = Cache(folder, fingerprint(), fresh)
        yield Opened(folder, term, students, cached_course(cache, sandbox), cache, gradebook)


def cached_course(cache: Cache, sandbox: Sandbox) -> Course:
    if (description := cache.get("course")) is None:
        cache.put("course", description := sandbox.course())
    return load_course(description)


def graded_folder(out: Path) -> Folder:
    if not (folder := Folder(out, say)).graded:
        raise GradingError(f"nothing has been graded into {out}")
    return folder
