"""The output folder. Each file in it is replaced whole, so a kill leaves none half written."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from autograder.errors import GradingError
from autograder.store import formats
from autograder.store.records import Student, Term

_Record = TypeVar("_Record")


class Folder:
    def __init__(self, root: Path, say: Callable[[str], None] = print) -> None:
        self.root, self.state, self._say = root, root / ".grader", say

    @property
    def graded(self) -> bool:
        return (self.state / "class.json").exists()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out. The system releases the lock if this process is killed."""
        try:
            self.state.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise GradingError(f"cannot write to {self.root}: {error.strerror}") from error
        lock = FileLock(self.state / "lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            self._say(f"Another run is using {self.root}; waiting for it to finish.")
            lock.acquire()
        try:
            remove(self.state / "tmp")
            (self.state / "tmp").mkdir()
            yield
        finally:
            lock.release()

    def write(self, path: Path, content: str | bytes) -> None:
        data = content.encode("utf-8", "replace") if isinstance(content, str) else content
        with contextlib.suppress(OSError):
            if path.read_bytes() == data:
                return
        temporary = self.state / "tmp" / uuid.uuid4().hex
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary.write_bytes(data)
            os.replace(temporary, path)
        except OSError as error:
            raise GradingError(
                f"cannot write {path}: {error.strerror}. No mark is lost; put that right and run "
                "the same command again"
            ) from error

    def load(self) -> tuple[Term, list[Student]]:
        students = []
        for path in sorted(self.state.glob("students/[!.]*.json")):
            student = self._read(path, formats.read_student)
            if student and path.stem.casefold() == student.safe_id.casefold():
                students.append(student)
            else:
                self._say(f"{path} is not one of the grader's records, and is left out.")
        path = self.state / "class.json"
        if not students and not self.graded:
            return Term(), []
        if (term := self._read(path, lambda found: formats.read_term(found, students))) is None:
            raise GradingError(f"{path} is not one of the grader's records. {_PUT_BACK}")
        return term, students

    def save_term(self, term: Term) -> None:
        self.write(self.state / "class.json", json.dumps(formats.term_document(term)))

    def save(self, student: Student) -> None:
        self.write(self._record(student), json.dumps(formats.student_document(student)))

    def delete(self, student: Student) -> None:
        self._record(student).unlink(missing_ok=True)
        self.feedback(student).unlink(missing_ok=True)

    def feedback(self, student: Student) -> Path:
        return self.root / "feedback" / f"{student.safe_id}.html"

    def _record(self, student: Student) -> Path:
        return self.state / "students" / f"{student.safe_id}.json"

    def _read(self, path: Path, reader: Callable[[formats.Document], _Record]) -> _Record | None:
        """None for a file that is sound, but is somebody else's."""
        try:
            document = json.loads(path.read_bytes())
            if not isinstance(document, dict) or "format" not in document:
                return None
            if document["format"] > formats.FORMAT:
                raise GradingError(f"{self.root} was written by a newer version of dp-grade")
            return reader(document)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            advice = _PUT_BACK if path.name == "class.json" else _MOVE_AWAY
            raise GradingError(f"{path} is missing or damaged. {advice}") from error


_PUT_BACK = 'Put it back from a backup, or write {"format": 1} into it to rebuild it'
_MOVE_AWAY = (
    "Move it away. If it was a student's record, grade their work again: their manual marks are "
    "in the gradebook, and come back"
)


def remove(path: Path) -> None:
    """Remove a file or folder of our own, whichever it is."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
