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
from autograder.policy.stored import last_used, policy_for, remember
from autograder.results.compute import Facts
from autograder.results.publishing import Publication, publish, published_by_an_old_release
from autograder.sandbox.host import Sandbox
from autograder.store import backup
from autograder.store.cache import Cache
from autograder.store.facts import Student, Term
from autograder.store.folder import Folder
from autograder.store.gradebook import Gradebook
from autograder.store.published import Published
from autograder.store.upgrade import OldPublication


def say(text: str) -> None:
    tqdm.write(text, file=sys.stderr)


@dataclass
class GradingSession:
    """A command changes `term` and `students`. Nothing is stored until it calls `publish`."""

    folder: Folder
    term: Term
    students: list[Student]
    course: Course
    policy: Policy
    published: Published
    gradebook: Gradebook
    cache: Cache
    sandbox: Sandbox

    @property
    def facts(self) -> Facts:
        return Facts(self.course, self.term, self.students, self.gradebook.manual_marks())

    def publish(self) -> Publication:
        remember(self.folder, self.policy)
        self.folder.save_facts(self.term, self.students)
        return publish(self.folder, self.facts, self.published, self.gradebook)


@contextlib.contextmanager
def opened(
    folder: Folder,
    named_policy: Policy | None,
    private: list[Path],
    fresh: bool = False,
    is_restored: bool = False,
) -> Iterator[GradingSession]:
    """The caller holds the folder's lock. Student code cannot read the `private` paths.

    `fresh` empties the cache. A gradebook that `is_restored` may have no grades in it yet.
    """
    policy = policy_for(folder, named_policy, say)
    term, students = folder.load()
    with _sandbox_for(policy, [folder.root, *private]) as sandbox:
        cache = Cache(folder, fingerprint(), fresh)
        lessons = _lessons(cache, sandbox)
        course = with_policy(lessons, policy)
        published = folder.load_published()
        if isinstance(published, OldPublication):
            published = _upgrade(folder, term, students, lessons, published)
        has_grades = _has_grades(students, published) and not is_restored
        with backup.guarded_gradebook(folder, has_grades) as gradebook:
            yield GradingSession(
                folder, term, students, course, policy, published, gradebook, cache, sandbox
            )


@contextlib.contextmanager
def reopened(out: Path, named_policy: Policy | None = None) -> Iterator[GradingSession]:
    """For a command that runs no student code."""
    folder = graded_folder(out)
    with folder.locked(), opened(folder, named_policy, []) as session:
        yield session


def graded_folder(out: Path) -> Folder:
    if not (folder := Folder(out, say)).graded:
        raise GradingError(f"nothing has been graded into {out}")
    return folder


@contextlib.contextmanager
def _sandbox_for(policy: Policy, private: list[Path]) -> Iterator[Sandbox]:
    """One that has the instructor's own lessons, and cannot read their sources."""
    with tempfile.TemporaryDirectory(prefix="dp-lessons-own-") as built:
        folders = policy.own_folders
        if folders:  # in another process, because building imports torch
            command = [sys.executable, "-P", "-m", "autograder.course", "own", built]
            done = subprocess.run([*command, *map(str, folders)], capture_output=True, text=True)
            if done.returncode:
                raise GradingError(done.stderr.strip())
        with Sandbox([*private, *folders], Path(built) if folders else None) as sandbox:
            yield sandbox


def _lessons(cache: Cache, sandbox: Sandbox) -> Course:
    key = "course" + digest_of_own("*.*", sandbox.own_lessons)
    if (description := cache.get(key)) is None:
        cache.put(key, description := sandbox.course())
    return load_course(description)


def _has_grades(students: list[Student], published: Published) -> bool:
    """Whether any have been written into the gradebook."""
    for student in students:
        for name, score in published.scores.get(student.key, {}).items():
            works = student.history.get(name, [])
            if score.work is not None and any(work.file for work in works):
                return True
    return False


def _upgrade(
    folder: Folder, term: Term, students: list[Student], lessons: Course, old: OldPublication
) -> Published:
    """Store a folder of an earlier format in the present one. Its results stay as they are."""
    for student in students:
        for name, works in student.history.items():
            in_use = folder.formgrader_notebook(student, name)
            set_aside = folder.state / "forgotten" / student.safe_id / name / in_use.name
            for work in works:
                path = set_aside if work.forgotten or student.forgotten else in_use
                if path.exists():
                    work.notebook = folder.store_notebook(path.read_text(encoding="utf-8"))
    try:
        course = with_policy(lessons, last_used(folder))
    except GradingError:  # those rules name a lesson that is gone
        course = lessons
    facts = Facts(course, term, students, backup.marks_at_last_command(folder))
    published = published_by_an_old_release(facts, old)
    folder.save_published(published)
    folder.save_facts(term, students)
    return published
