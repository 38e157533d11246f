"""An output folder, locked and loaded, with everything that a command needs to work on it."""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from autograder.catalogue import Course, digest_of_own, fingerprint, load_course
from autograder.errors import GradingError
from autograder.policy.applying import with_policy
from autograder.policy.file import Policy
from autograder.policy.stored import last_used, remember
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
    policy: Policy

    def publish(self) -> Results:
        is_new = last_used(self.folder)[1] != self.policy.text
        results = publish(
            self.folder, self.course, self.students, self.gradebook, self.term, is_new
        )
        remember(self.folder, self.policy)
        self.folder.save_term(self.term)  # last, since a run ends when its number is stored
        return results


@contextlib.contextmanager
def opened(
    folder: Folder, sandbox: Sandbox, policy: Policy, fresh: bool = False
) -> Iterator[Opened]:
    """The caller holds the folder's lock."""
    term, students = folder.load()
    with guarded_gradebook(folder, students) as gradebook:
        cache = Cache(folder, fingerprint(), fresh)
        course = cached_course(cache, sandbox, policy)
        yield Opened(folder, term, students, course, cache, gradebook, policy)


@contextlib.contextmanager
def sandbox_for(policy: Policy, private: list[Path]) -> Iterator[Sandbox]:
    """One that has the instructor's own lessons, and cannot read their sources."""
    with tempfile.TemporaryDirectory(prefix="dp-lessons-own-") as built:
        folders = policy.own_folders
        if folders:  # in another process, because building imports torch
            command = [sys.executable, "-P", "-m", "autograder.course", "own", built]
            done = subprocess.run([*command, *map(str, folders)], capture_output=True, text=True)
            if done.returncode:
                raise GradingError(done.stderr.strip())
        own = Path(built) if folders else None
        with Sandbox([*private, *folders], warn=say, own_lessons=own) as sandbox:
            yield sandbox


def cached_course(cache: Cache, sandbox: Sandbox, policy: Policy) -> Course:
    key = "course" + digest_of_own("*.*", sandbox.own_lessons)
    if (description := cache.get(key)) is None:
        cache.put(key, description := sandbox.course())
    return with_policy(load_course(description), policy)


def graded_folder(out: Path) -> Folder:
    if not (folder := Folder(out, say)).graded:
        raise GradingError(f"nothing has been graded into {out}")
    return folder
