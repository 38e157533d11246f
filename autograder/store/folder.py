"""The output folder. Each file in it is replaced whole, so a kill leaves none half written."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from autograder.errors import GradingError
from autograder.store import formats, upgrade
from autograder.store.facts import Student, Term, digest
from autograder.store.published import Published

_PUT_BACK = 'Put it back from a backup, or write {"format": 1} into it to rebuild it'
_MOVE_AWAY = (
    "Move it away. If it was a student's record, grade their work again: their manual marks are "
    "in the gradebook, and come back"
)
_START_AFRESH = "Move it away. No mark is lost, but the next command will take every mark for new"


class Folder:
    def __init__(self, root: Path, say: Callable[[str], None] = print) -> None:
        self.root, self.state, self._say = root, root / ".grader", say

    @property
    def graded(self) -> bool:
        return self._term_file.exists()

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
        """The facts, whichever release wrote them."""
        documents, students = self._student_documents(), []
        for path, document in list(documents.items()):
            with _reading(path, _MOVE_AWAY):
                student = formats.from_document(Student, upgrade.upgraded_student(document))
            if path.stem.casefold() == student.safe_id.casefold():
                students.append(student)
            else:
                self._say(f"{path} is not one of the grader's records, and is left out.")
                del documents[path]
        if not students and not self.graded:
            return Term(), []
        with _reading(self._term_file, _PUT_BACK):
            term = upgrade.upgraded_term(self._term_document(), list(documents.values()))
            return formats.from_document(Term, term), students

    def load_published(self) -> Published | upgrade.OldPublication:
        path = self.state / "published.json"
        if path.exists():
            with _reading(path, _START_AFRESH):
                return formats.from_document(Published, self._document(path) or {})
        if self.graded and (term := self._term_document())["format"] < formats.FORMAT:
            documents = self._student_documents(quietly=True)
            return upgrade.old_publication(term, list(documents.values()))
        return Published()

    def save_facts(self, term: Term, students: list[Student]) -> None:
        """The term goes first, since upgrading an old one needs the students' old records."""
        self.write(self._term_file, formats.as_json(term))
        for student in students:
            self.write(self._record(student), formats.as_json(student))

    def save_published(self, published: Published) -> None:
        self.write(self.state / "published.json", formats.as_json(published))

    def delete(self, student: Student) -> None:
        self._record(student).unlink(missing_ok=True)
        self.feedback(student).unlink(missing_ok=True)

    def feedback(self, student: Student) -> Path:
        return self.root / "feedback" / f"{student.safe_id}.html"

    def store_notebook(self, text: str) -> str:
        """Keep a hand-in as Formgrader will show it, and return its name."""
        name = digest(text)[:32]
        self.write(self.stored_notebook(name), text)
        return name

    def stored_notebook(self, name: str) -> Path:
        return self.state / "notebooks" / f"{name}.ipynb"

    def formgrader_notebook(self, student: Student, lesson: str) -> Path:
        return self.root / "autograded" / student.safe_id / lesson / f"{lesson}.ipynb"

    @property
    def _term_file(self) -> Path:
        return self.state / "class.json"

    def _record(self, student: Student) -> Path:
        return self.state / "students" / f"{student.safe_id}.json"

    def _term_document(self) -> formats.Document:
        if (document := self._document(self._term_file)) is None:
            raise GradingError(f"{self._term_file} is not one of the grader's records. {_PUT_BACK}")
        return document

    def _student_documents(self, quietly: bool = False) -> dict[Path, formats.Document]:
        documents = {}
        for path in sorted(self.state.glob("students/[!.]*.json")):
            with _reading(path, _MOVE_AWAY):
                document = self._document(path)
            if document is not None:
                documents[path] = document
            elif not quietly:
                self._say(f"{path} is not one of the grader's records, and is left out.")
        return documents

    def _document(self, path: Path) -> formats.Document | None:
        """None for a file that is sound, but is somebody else's."""
        document = json.loads(path.read_bytes())
        if not isinstance(document, dict) or "format" not in document:
            return None
        if document["format"] > formats.FORMAT:
            raise GradingError(f"{self.root} was written by a newer version of dp-grade")
        return document


@contextlib.contextmanager
def _reading(path: Path, advice: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise GradingError(f"{path} is missing or damaged. {advice}") from error


def remove(path: Path) -> None:
    """Remove a file or folder of our own, whichever it is."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
