"""What is known about each student, and the output folder in which it is kept between runs."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from autograder.errors import GradingError
from autograder.intake.roster import Person

FORMAT = 1


@dataclass
class Mark:
    """The autograder's finding on one exercise. All but `attention` may be shown to the student."""

    status: str
    feedback: str = ""
    notes: list[str] = field(default_factory=list)
    mistake: str = ""
    attention: str = ""  # why a person should look
    answer: str = ""  # a digest, to notice a new answer under an old manual mark

    @classmethod
    def our_fault(cls, cause: str) -> "Mark":
        apology = "The grader failed on this exercise. That is our fault, and not a mark."
        return cls("grader_error", apology, attention=f"A fault of the grader's own: {cause}")


@dataclass
class Work:
    """One student's marks for one lesson."""

    marks: dict[str, Mark]
    file: str = ""  # empty if no notebook could be read
    batch: str = ""  # the folder or archive that it came in
    moodle_id: str = ""
    notes: list[str] = field(default_factory=list)
    attention: list[str] = field(default_factory=list)


@dataclass
class Student:
    """`key` never changes once given, since manual marks hang on it."""

    key: str
    person: Person = field(default_factory=Person)
    handles: list[str] = field(default_factory=list)  # empty for one known only from a roster
    lessons: dict[str, Work] = field(default_factory=dict)
    attention: list[str] = field(default_factory=list)

    @property
    def safe_id(self) -> str:
        """The key as a file name and gradebook id. Formgrader does not escape the latter."""
        safe = re.sub(r"[^\w .,@+()-]", "_", self.key)[:40].strip(" .-")
        return safe if safe == self.key else f"{safe}-{digest(self.key)[:8]}".lstrip("-")


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


class Folder:
    """The output folder. Each file in it is replaced whole, so a kill leaves none half written."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.state = root / ".grader"

    @property
    def graded(self) -> bool:
        return (self.state / "class.json").exists()

    @contextlib.contextmanager
    def locked(self, say: Callable[[str], None]) -> Iterator[None]:
        """Keep other runs out. The system releases the lock if this process is killed."""
        try:
            self.state.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise GradingError(f"cannot write to {self.root}: {error.strerror}") from error
        lock = FileLock(self.state / "lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            say(f"Another run is using {self.root}; waiting for it to finish.")
            lock.acquire()
        try:
            shutil.rmtree(self.state / "tmp", ignore_errors=True)
            (self.state / "tmp").mkdir(exist_ok=True)
            yield
        finally:
            lock.release()

    def write(self, path: Path, text: str) -> None:
        data = text.encode("utf-8", "replace")
        with contextlib.suppress(OSError):
            if path.read_bytes() == data:
                return
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = self.state / "tmp" / uuid.uuid4().hex
        temporary.write_bytes(data)
        os.replace(temporary, path)

    def settings(self) -> dict[str, Any]:
        """What holds for the whole class, such as its roster."""
        return self._read(self.state / "class.json") if self.graded else {}

    def save_settings(self, settings: dict[str, Any]) -> None:
        self.write(self.state / "class.json", json.dumps({"format": FORMAT} | settings))

    def students(self) -> list[Student]:
        return [_student(self._read(path)) for path in sorted(self.state.glob("students/*.json"))]

    def save(self, student: Student) -> None:
        self.write(self._record(student), json.dumps({"format": FORMAT} | asdict(student)))

    def forget(self, student: Student) -> None:
        self._record(student).unlink(missing_ok=True)
        (self.root / "feedback" / f"{student.safe_id}.html").unlink(missing_ok=True)

    def _record(self, student: Student) -> Path:
        return self.state / "students" / f"{student.safe_id}.json"

    def _read(self, path: Path) -> dict[str, Any]:
        try:
            fields: dict[str, Any] = json.loads(path.read_bytes())
        except ValueError as error:
            raise GradingError(f"{path} is damaged; delete it and grade again") from error
        if fields.pop("format", None) != FORMAT:
            raise GradingError(f"{self.root} was written by a newer version of dp-grade")
        return fields


class Cache:
    """Results that can be worked out again. Those of another version of the checks are dropped."""

    def __init__(self, folder: Folder, fingerprint: str, fresh: bool = False) -> None:
        self._folder = folder
        self._home = folder.state / "cache" / fingerprint[:16]
        for old in folder.state.glob("cache/*"):
            if fresh or old != self._home:
                shutil.rmtree(old)

    def get(self, key: str) -> Any:
        try:
            return json.loads(self._path(key).read_bytes())
        except (OSError, ValueError):
            return None

    def put(self, key: str, value: Any) -> None:
        self._folder.write(self._path(key), json.dumps(value))

    def _path(self, key: str) -> Path:
        return self._home / f"{digest(key)[:32]}.json"


def _student(fields: dict[str, Any]) -> Student:
    for name, work in fields["lessons"].items():
        marks = {exercise: Mark(**mark) for exercise, mark in work.pop("marks").items()}
        fields["lessons"][name] = Work(marks, **work)
    fields["person"] = Person(**fields["person"])
    return Student(**fields)
