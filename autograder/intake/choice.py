"""Which lessons a student has worked on, and which of their copies of each is marked."""

import re
from dataclasses import dataclass, field

from autograder.catalogue import Course, LessonInfo
from autograder.intake.cells import attempts, code_cells, written_answer
from autograder.intake.files import File
from autograder.intake.helpers import named_files
from autograder.intake.recognise import Contents, Copy, Problem, examine
from autograder.store.facts import answer_digest, digest


@dataclass(frozen=True)
class Choice:
    copy: Copy
    attempts: int
    note: str = ""  # empty unless another copy differs
    contested: bool = False  # another copy holds work too


@dataclass
class Holdings:
    """What a hand-in holds, without the notebooks themselves."""

    attempted: set[str] = field(default_factory=set)
    blank: set[str] = field(default_factory=set)
    problems: list[Problem] = field(default_factory=list)
    digests: dict[str, str] = field(default_factory=dict)  # of the work on each lesson
    uploads: set[str] = field(default_factory=set)  # of Canvas: each as "number lesson"


def holdings(files: list[File], course: Course) -> Holdings:
    contents = examine(files, course)
    found = Holdings(problems=contents.problems[:5])
    for name, copies in contents.copies.items():
        choice = choose(copies, course[name])
        (found.attempted if choice.attempts else found.blank).add(name)
        found.digests[name] = work_digest(choice.copy, course[name], contents)
        found.uploads |= {f"{copy.file.upload} {name}" for copy in copies if copy.file.upload}
    return found


def work_digest(copy: Copy, lesson: LessonInfo, contents: Contents) -> str:
    """Identifies work by what the student wrote. File names and saved outputs play no part."""
    cells = code_cells(copy.notebook, lesson)
    parts = [answer_digest([cell.source]) for cell in cells if cell.is_theirs]
    for item in lesson.exercises:
        if item.written:
            parts.append(answer_digest([written_answer(copy.notebook, lesson, item) or ""]))
    for data in named_files(cells, contents.files_beside(copy)).values():
        parts.append(answer_digest([data.decode("latin-1")]))
    return digest(" ".join(parts))


def choose(copies: list[Copy], lesson: LessonInfo) -> Choice:
    """Prefer a copy in use, then most exercises attempted, then newest, then last by name."""
    options = [Choice(copy, attempts(copy.notebook, lesson)) for copy in copies]
    options.sort(key=lambda option: (_in_use(option), option.attempts, *_age(option.copy)))
    *others, best = options
    differing = [other for other in others if _text(other.copy) != _text(best.copy)]
    if not differing:
        return best
    rival = differing[-1]
    reason = "is the newest" if _age(rival.copy)[:2] < _age(best.copy)[:2] else "comes last by name"
    if rival.attempts < best.attempts:
        reason = "attempts the most exercises"
    elif _in_use(best) and not _in_use(rival):
        reason = "is not one that `dp-lessons reset` set aside"
    names = ", ".join(str(other.copy.file.path) for other in differing[-5:])
    note = f"Of different copies, {best.copy.file.path} was marked: it {reason}."
    return Choice(best.copy, best.attempts, f"{note} Left aside: {names}.", rival.attempts > 0)


def _in_use(option: Choice) -> bool:
    set_aside = re.search(r"(^|/)old/\w+\.\d+\.ipynb$", str(option.copy.file.path))
    return option.attempts > 0 and not set_aside


def _age(copy: Copy) -> tuple[int, float, list[str]]:
    """`lesson (2)` sorts after `lesson`, and before `lesson (10)`."""
    words = re.findall(r"\d+|\D+", str(copy.file.path.with_suffix("")))
    by_name = [word.zfill(12) if word.isdigit() else word for word in words]
    return copy.file.upload, int(copy.file.modified), by_name


def _text(copy: Copy) -> list[str]:
    return [cell.source.strip() for cell in copy.notebook.cells if cell.source.strip()]
