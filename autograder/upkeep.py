"""The commands that put an output folder right: `forget`, `settle` and `restore`."""

import contextlib
import difflib
from collections.abc import Sequence
from pathlib import Path

from autograder.catalogue import fingerprint, select_lessons
from autograder.errors import GradingError
from autograder.grading import reopened, report
from autograder.opened import cached_course, graded_folder, sandbox_for, say
from autograder.policy.applying import students_called
from autograder.policy.stored import policy_for
from autograder.results import Results
from autograder.results.scores import collect
from autograder.store import backup
from autograder.store.cache import Cache
from autograder.store.gradebook import Gradebook
from autograder.store.ledger import Ledger
from autograder.store.records import Student


def forget(
    out: Path, lessons: Sequence[str] = (), students: Sequence[str] = (), undo: bool = False
) -> Results:
    """Take lessons, students, or those students' work on those lessons out of the results."""
    if not lessons and not students:
        raise GradingError("say what to forget, with --lesson, --student or both")
    with reopened(out) as state:
        names = select_lessons(state.course, lessons)
        chosen = _students(state.students, students) or state.students
        for name in names:
            held = any(name in (s.forgotten_lessons if undo else s.lessons) for s in chosen)
            if not held and (undo or students or name not in state.term.due):
                raise GradingError(f"there is no {'forgotten ' * undo}work on {name} in {out}")
        ledger = Ledger(state.folder, state.gradebook, state.course, state.term.runs)
        for student in chosen:
            student.forgotten = student.forgotten if lessons else not undo
            (ledger.recall if undo else ledger.forget)(student, names or list(state.course))
        if not students:
            due = set(state.term.due)
            state.term.due = sorted(due.union(names) if undo else due.difference(names))
        return state.publish()


def settle(
    out: Path, items: Sequence[str] = (), lessons: Sequence[str] = (), students: Sequence[str] = ()
) -> Results:
    """Take what matches all that is given off "Needs a person". Points still pending stay on."""
    with reopened(out) as state:
        names = select_lessons(state.course, lessons)
        keys = [student.key for student in _students(state.students, students)]
        results = collect(state.course, state.students, state.gradebook, state.term)
        found = [
            todo
            for todo in results.todo() + results.todo(earlier=True)
            if (not items or todo.code in items)
            and (not names or todo.lesson in names)
            and (not keys or todo.sheet.student.key in keys)
        ]
        if unknown := set(items) - {todo.code for todo in found}:
            raise GradingError(f"there is no item {', '.join(sorted(unknown))} in the report")
        settled = [todo.digest for todo in found if not todo.pending]
        say(f"Settled: {len(settled)}. Still waiting for a mark: {len(found) - len(settled)}.")
        state.term.settled += settled
        return state.publish()


def restore(out: Path) -> Results:
    """Go back to the gradebook's copy, and fill it in with the automatic scores."""
    folder = graded_folder(out)
    policy = policy_for(folder, None, say)
    with folder.locked(), sandbox_for(policy, [out]) as sandbox:
        _, students = folder.load()
        course = cached_course(Cache(folder, fingerprint()), sandbox, policy)
        say(backup.restore(folder))
        with contextlib.closing(Gradebook(out / "gradebook.db")) as gradebook:
            for student in students:
                for name in (name for name in student.lessons if name in course):
                    gradebook.record(student, course[name], student.lessons[name])
    return report(out)


def _students(known: list[Student], wanted: Sequence[str]) -> list[Student]:
    chosen = []
    for word in wanted:
        found = students_called(word, known)
        if len(found) != 1:
            nearest = difflib.get_close_matches(word, [s.key for s in known], cutoff=0)
            options = ", ".join([student.key for student in found] or nearest)
            raise GradingError(f"{word!r} does not name one student. Did you mean {options}?")
        chosen += found
    return chosen
