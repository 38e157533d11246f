"""The commands that record an instructor's decision: forget, settle, release-marks and restore."""

import difflib
from collections.abc import Sequence
from pathlib import Path

from autograder.catalogue import select_lessons
from autograder.errors import GradingError
from autograder.policy.applying import students_called
from autograder.policy.history import counted_work
from autograder.results.compute import compute_results
from autograder.results.publishing import Publication
from autograder.results.todo import Remedy, item_for_lowered_mark
from autograder.session import graded_folder, opened, reopened, say
from autograder.store import backup
from autograder.store.facts import Student, Term, Work
from autograder.store.published import Published


def forget(
    out: Path, lessons: Sequence[str] = (), students: Sequence[str] = (), undo: bool = False
) -> Publication:
    """Take lessons, students, or those students' work on those lessons out of the results."""
    if not lessons and not students:
        raise GradingError("say what to forget, with --lesson, --student or both")
    with reopened(out) as session:
        term = session.term
        chosen = _students(session.students, students)
        if not lessons:
            for student in chosen:
                student.forgotten = not undo
        for name in select_lessons(session.course, lessons):
            works = [w for s in chosen or session.students for w in s.history.get(name, [])]
            works = [work for work in works if work.forgotten == undo]
            is_whole_lesson = not chosen and name in (term.forgotten if undo else term.counted)
            if not works and not is_whole_lesson:
                state = "forgotten work" if undo else "work"
                raise GradingError(f"there is no {state} on {name} in {out}")
            for work in works:
                work.forgotten = not undo
            if undo:
                _drop_notices_about(works, session.students)
            if not chosen:
                _set_forgotten(term, name, not undo)
        return session.publish()


def settle(
    out: Path, codes: Sequence[str] = (), lessons: Sequence[str] = (), students: Sequence[str] = ()
) -> Publication:
    """Take what matches all that is given off the list of what needs a person."""
    with reopened(out) as session:
        names = set(select_lessons(session.course, lessons))
        keys = [student.key for student in _students(session.students, students)]
        falls = [
            item_for_lowered_mark(change) for change in session.published.changes if change.is_fall
        ]
        found = [
            item
            for item in falls + compute_results(session.facts).todo
            if (not codes or item.code in codes)
            and (not names or names.intersection(item.lessons))
            and (not keys or item.student in keys)
        ]
        if unknown := set(codes) - {item.code for item in found}:
            raise GradingError(f"there is no item {', '.join(sorted(unknown))} in the report")
        settled = [item for item in found if codes or item.remedy == Remedy.SETTLE]
        say(f"Settled: {len(settled)}. Still waiting for a mark: {len(found) - len(settled)}.")
        session.term.settled += [item.digest for item in settled]
        return session.publish()


def release_marks(
    out: Path, students: Sequence[str], lessons: Sequence[str] = (), undo: bool = False
) -> Publication:
    """Let the marks of held notebooks count. Other code from the same student is held again."""
    with reopened(out) as session:
        names = select_lessons(session.course, lessons) or list(session.course)
        for student in _students(session.students, students):
            works = (counted_work(student.history.get(name, [])) for name in names)
            held = [work for work in works if work and work.suspicions and work.released == undo]
            if not held:
                state = "released" if undo else "held"
                raise GradingError(f"{student.key} has no such notebook that is {state}")
            for work in held:
                work.released = not undo
        return session.publish()


def restore(out: Path) -> Publication:
    """Go back to the gradebook's copy, and fill it in with the automatic scores."""
    folder = graded_folder(out)
    with folder.locked():
        say(backup.restore(folder))
        with opened(folder, None, [], is_restored=True) as session:
            _forget_what_the_gradebook_was_told(session.published)
            return session.publish()


def _forget_what_the_gradebook_was_told(published: Published) -> None:
    for lessons in published.scores.values():
        for score in lessons.values():
            score.in_gradebook = ""


def _drop_notices_about(works: list[Work], students: list[Student]) -> None:
    digests = {work.digest for work in works if work.digest}
    for student in students:
        student.notices = [notice for notice in student.notices if notice.version not in digests]


def _set_forgotten(term: Term, lesson: str, is_forgotten: bool) -> None:
    term.counted = [name for name in term.counted if name != lesson]
    term.forgotten = [name for name in term.forgotten if name != lesson]
    (term.forgotten if is_forgotten else term.counted).append(lesson)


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
