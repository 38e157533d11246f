"""Tells from a notebook's content which lesson it is, and finds a student's notebooks."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import PurePosixPath

from autograder.catalogue import Course, LessonInfo
from autograder.intake.files import MEGABYTE, STUDENT_ARCHIVE, File, Unreadable, in_archive
from autograder.intake.notebook import (
    Notebook,
    looks_like_notebook,
    read_notebook,
    read_script,
    squeezed,
)
from autograder.intake.text import decode

_MAX_NESTING = 2  # archives within a student's archive
_SNIFFED = 4096
_MAX_BESIDE, _OVERHEAD = MEGABYTE, 1024  # for a student's .py files, and again for the others
_EXERCISE_ID = re.compile(r"""^(?:# ?Answer: ?|\w+ ?= ?(?:\w+\.)?exercise\(['"])([\w/-]+)""", re.M)
_DEFINITION = re.compile(r"^(?:class |def )?(\w+) ?[(:=]", re.M)


@dataclass(frozen=True)
class Copy:
    """One notebook for one lesson."""

    file: File
    notebook: Notebook


@dataclass(frozen=True)
class Problem:
    """A file that may have been meant as work. `lesson` is a guess from what could be read."""

    path: str
    reason: str
    lesson: str | None = None

    def __str__(self) -> str:
        return f"{self.path} {self.reason}"


@dataclass
class Contents:
    copies: dict[str, list[Copy]] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    beside: dict[PurePosixPath, bytes] = field(default_factory=dict)  # what is not a lesson

    def keep(self, file: File) -> None:
        """Keep a small file for the student's code to use. Data cannot crowd Python files out."""
        if "dp_lessons" in file.path.parts[:-1]:  # the bundle's package, which the grader has
            return
        is_python = file.path.suffix == ".py"
        alike = (data for path, data in self.beside.items() if (path.suffix == ".py") == is_python)
        if file.size + sum(len(data) + _OVERHEAD for data in alike) <= _MAX_BESIDE:
            self.beside[_as_uploaded(file)] = file.read()

    def files_beside(self, copy: Copy) -> dict[str, bytes]:
        """The files in and below the notebook's folder, by their path from there."""
        folder = _as_uploaded(copy.file).parent
        return {
            str(path.relative_to(folder)): data
            for path, data in self.beside.items()
            if folder in path.parents
        }


def examine(files: list[File], course: Course) -> Contents:
    """Read one student's files. A script counts only for a lesson without a notebook."""
    contents = Contents()
    scripts: dict[str, list[Copy]] = {}
    others = []
    with contextlib.ExitStack() as cleanup:
        for file in _unpacked(files, contents.problems, cleanup):
            data = b""
            try:
                if _is_notebook(file):
                    notebook = read_notebook(data := file.read())
                    lessons, found = lessons_in(notebook, course), contents.copies
                    if not lessons and "start_here" not in file.path.name:
                        contents.keep(file)
                        raise Unreadable("is a notebook, but not one of this course's lessons")
                elif file.path.suffix == ".py" and _EXERCISE_ID.search(decode(file.read())):
                    contents.keep(file)  # it may be a module with an answer cell pasted into it
                    notebook = read_script(file.read())
                    lessons, found = lessons_in(notebook, course), scripts
                else:
                    others.append(str(file.path))
                    contents.keep(file)
                    continue
            except Exception as error:  # whatever one file does, the class goes on
                reason = (
                    error if isinstance(error, Unreadable) else f"could not be read ({error!r})"
                )
                lesson = _guess(str(file.path), course) or _guess(decode(data[:MEGABYTE]), course)
                contents.problems.append(Problem(str(file.path), str(reason), lesson))
                continue
            for lesson in lessons:
                found.setdefault(lesson, []).append(Copy(file, notebook))

    contents.copies = scripts | contents.copies
    for path in [path for path in others if not path.endswith(("timestamp.txt", ".py"))][:5]:
        # Such a file is tied to no lesson: an export of last week's must not undo its marks.
        lesson = _guess(path, course)
        if not contents.copies or (lesson and lesson not in contents.copies):
            contents.problems.append(Problem(path, "is not a notebook"))
    return contents


def may_be_a_lesson(file: File) -> bool:
    """Whether a loose file is a notebook, or one exported as Python."""
    try:
        is_export = file.path.suffix == ".py" and _EXERCISE_ID.search(decode(file.read()))
        return ".ipynb" in file.path.name.lower() or bool(is_export) or _is_notebook(file)
    except Unreadable:
        return True  # so that its student hears why


def lessons_in(notebook: Notebook, course: Course) -> list[str]:
    """The lesson that the notebook has most of, and any other that it holds half of."""
    code = "\n".join(cell.source for cell in notebook.cells if cell.kind == "code")
    named = set(_EXERCISE_ID.findall(code))
    labels = {label for cell in notebook.cells for label in cell.labels}
    sources = {squeezed(cell.source) for cell in notebook.cells}
    defined = set(_DEFINITION.findall(code))

    def marked(lesson: LessonInfo) -> float:
        found = [ex.id in named or {ex.answer_id, ex.grade_id} & labels for ex in lesson.exercises]
        return sum(map(bool, found)) / len(found)

    def resembling(lesson: LessonInfo) -> float:
        """For a notebook without one id or label left."""
        prose = _prose(lesson)
        answers = [ex.answer in defined for ex in lesson.exercises if not ex.written]
        share = max(len(prose & sources) / len(prose), sum(answers) / len(answers))
        if notebook.lesson == lesson.name:
            share += 1
        return share if share >= 0.5 else 0.0

    for measure in (marked, resembling):
        shares = {name: measure(lesson) for name, lesson in course.items()}
        if best := max(shares.values()):
            enough = min(best, 0.5) if measure is marked else best
            return [name for name, share in shares.items() if share >= enough]
    return []


@cache
def _prose(lesson: LessonInfo) -> set[str]:
    cells = lesson.notebook["cells"]
    return {squeezed(cell["source"]) for cell in cells if cell["cell_type"] == "markdown"}


def _unpacked(
    files: list[File], problems: list[Problem], cleanup: contextlib.ExitStack
) -> Iterator[File]:
    allowance = STUDENT_ARCHIVE.size  # for all archives together, so that nesting gains nothing
    queue = [(file, 0) for file in files]
    for file, depth in queue:
        if not file.is_archive:
            yield file
            continue
        try:
            if depth > _MAX_NESTING:
                raise Unreadable(f"is more than {_MAX_NESTING} archives deep")
            entries = [e for e in in_archive(file, STUDENT_ARCHIVE, cleanup) if e.open]
            allowance -= sum(entry.size for entry in entries)
            if allowance < 0:
                raise Unreadable("unpacks, with the other archives, to more than the limit")
        except Unreadable as reason:
            problems.append(Problem(str(file.path), str(reason)))
            continue
        queue += [(entry.at(*file.path.parts, *entry.path.parts), depth + 1) for entry in entries]


def _as_uploaded(file: File) -> PurePosixPath:
    parts = PurePosixPath(str(file.path).removeprefix(file.prefix)).parts
    return PurePosixPath(*(part for part in parts if part not in ("/", "..")))


def _is_notebook(file: File) -> bool:
    return file.path.suffix.lower() == ".ipynb" or looks_like_notebook(file.head(_SNIFFED))


def _guess(text: str, course: Course) -> str | None:
    """The lesson most often named in a path or in the remains of a file."""
    words = text.lower().replace("-", "_").replace(" ", "_")
    counts = {
        name: words.count(name) + sum(text.count(ex.id) for ex in lesson.exercises)
        for name, lesson in course.items()
    }
    best = max(counts, key=counts.__getitem__)
    return best if counts[best] else None
