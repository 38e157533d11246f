"""Marks one batch's hand-ins, a few students at a time, and decides what each one changes."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from autograder.catalogue import Course, LessonInfo
from autograder.errors import GradingError
from autograder.intake.cells import CodeCell, code_cells
from autograder.intake.choice import Choice, choose
from autograder.intake.layout import Handin
from autograder.intake.recognise import Problem, examine
from autograder.intake.times import time_of
from autograder.marking.marker import Marker
from autograder.marking.marks import Marked
from autograder.marking.scope import Scope
from autograder.results.notebooks import write_for_formgrader
from autograder.store.folder import Folder
from autograder.store.ledger import Ledger
from autograder.store.records import Mark, Student, Work

_AHEAD = 8  # students read ahead for each worker, so that one endless loop idles no core
_MAX_CAUSES = 5


@dataclass
class _Started:
    student: Student
    handin: Handin
    problems: list[Problem]
    choices: dict[str, Choice]
    marking: dict[str, "Future[dict[str, Marked]]"]


@dataclass
class BatchRun:
    course: Course
    folder: Folder
    ledger: Ledger
    marker: Marker
    scope: Scope
    source: str  # the batch's path
    run: int
    replace: bool
    moodle_lessons: list[str]  # those whose Moodle assignment this batch is

    def mark(
        self, handins: list[tuple[Student, Handin]], workers: int
    ) -> Generator[Student, None, None]:
        """Yield each student once their marks are stored."""
        pool = ThreadPoolExecutor(workers)
        waiting: deque[_Started] = deque()
        try:
            for student, handin in handins:
                waiting.append(self._start(student, handin, pool.submit))
                if len(waiting) > _AHEAD * workers:
                    yield self._finish(waiting.popleft())
            while waiting:
                yield self._finish(waiting.popleft())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def withdraw(self, student: Student) -> None:
        """For --replace: work that came from this path, and is no longer there, is missing."""
        for name in self.scope.main:
            if (work := student.lessons.get(name)) and work.batch == self.source:
                self._store(student, name, Work.missing(self.course[name]))
        self.folder.save(student)

    def _start(self, student: Student, handin: Handin, submit: Callable[..., Future]) -> _Started:
        contents = examine(handin.files, self.course)
        started = _Started(student, handin, contents.problems, {}, {})
        for name in (name for name in self.course if name in contents.copies):
            choice = started.choices[name] = choose(contents.copies[name], self.course[name])
            wanted = name in self.scope.named or not self.scope.named
            if wanted and (choice.attempts or name in self.scope.due):
                files = contents.files_beside(choice.copy)
                started.marking[name] = submit(self._mark, choice, self.course[name], files)
        return started

    def _mark(self, choice: Choice, lesson: LessonInfo, files: dict[str, str]) -> dict[str, Marked]:
        try:
            return self.marker.mark(choice.copy.notebook, lesson, files)
        except GradingError:
            raise
        except Exception as error:
            return {item.id: Marked(Mark.our_fault(repr(error))) for item in lesson.exercises}

    def _finish(self, started: _Started) -> Student:
        student, unexplained = started.student, list(started.problems)
        student.told, student.seen_in = [], self.run
        for name in self.course:
            causes = [problem for problem in started.problems if problem.lesson == name]
            if name in started.marking:
                self._take_notebook(started, name, causes)
            elif name in self.scope.main or (causes and not self.scope.named):
                causes = causes or [p for p in started.problems if p.lesson is None]
                if not self._take_absence(student, name, causes):
                    continue
            else:
                continue
            unexplained = [problem for problem in unexplained if problem not in causes]
        student.told += [f"{problem}." for problem in unexplained[:_MAX_CAUSES]]
        student.told += self._wrong_lessons(started)
        student.attention = [*started.handin.attention, *student.told]
        self.folder.save(student)
        return student

    def _take_notebook(self, started: _Started, name: str, causes: list[Problem]) -> None:
        student, handin, choice = started.student, started.handin, started.choices[name]
        marked, file = started.marking[name].result(), str(choice.copy.file.path)
        work = Work({id: each.mark for id, each in marked.items()}, file)
        passed = any(mark.status == "passed" for mark in work.marks.values())
        if not (passed or (choice.attempts and work.attempted)) and self._is_kept(student, name):
            student.told.append(f"{file} is a blank {name}, so the earlier marks were kept.")
            return
        earlier, work.upload = student.lessons.get(name, Work({})), choice.copy.file.upload
        if 0 < work.upload < earlier.upload and self._is_kept(student, name):
            student.told.append(f"{file} is older than {earlier.file}, whose marks were kept.")
            return
        work.notes = [f"{file} was marked; {problem}." for problem in causes[:_MAX_CAUSES]]
        work.attention = work.notes + [choice.note] * choice.contested
        work.notes += filter(None, [choice.note, handin.group and f"The work of {handin.group}."])
        work.handed_in = time_of(handin, choice.copy.file)
        if handin.late:
            work.attention.append("Canvas marks this as late. No penalty was applied.")
        if name in self.moodle_lessons:
            work.moodle_id = handin.moodle_id
        cells = code_cells(choice.copy.notebook, self.course[name])
        self._store(student, name, work, marked, [c for c in cells if c.role == "own"])

    def _take_absence(self, student: Student, name: str, causes: list[Problem]) -> bool:
        """For a lesson with no readable notebook. Returns whether `causes` have been told."""
        cause = "; ".join(map(str, causes[:_MAX_CAUSES]))
        if name not in self.scope.due:
            return False
        if self._is_kept(student, name):
            student.told += [f"{cause}, so the earlier marks for {name} were kept."] * bool(causes)
        elif causes:
            marks = {
                item.id: Mark("unreadable", f"{cause}.") for item in self.course[name].exercises
            }
            self._store(student, name, Work(marks, attention=[f"Unreadable: {cause}."]))
        elif self.replace and name in student.lessons:
            self._store(student, name, Work.missing(self.course[name]))
        return True

    def _is_kept(self, student: Student, name: str) -> bool:
        """Whether there is earlier work that only a real resubmission may replace."""
        earlier = student.lessons.get(name)
        return bool(earlier and earlier.attempted) and not (
            self.replace and name in self.scope.main
        )

    def _wrong_lessons(self, started: _Started) -> Iterator[str]:
        scope, have = self.scope, started.student.lessons
        lacks = [name for name in scope.main if name in scope.due and name not in started.choices]
        lacks = [name for name in lacks if name not in have or not have[name].attempted]
        for name, choice in started.choices.items():
            what = f"{choice.copy.file.path} is {name}"
            if lacks and name not in scope.main and (choice.attempts or len(started.choices) == 1):
                fate = "It was marked as that." if name in started.marking else "It was not marked."
                fate = "It does not count yet." if name not in scope.due else fate
                yield f"Wrong lesson: {what}, and this hand-in was for {', '.join(lacks)}. {fate}"
            elif choice.attempts and name in started.marking and name not in scope.due:
                yield f"{what}, which the class has not been set. It does not count yet."
            elif choice.attempts and name in scope.due and name not in have:
                yield f"{what}, which was not marked: only {', '.join(scope.named)} was asked for."

    def _store(
        self,
        student: Student,
        name: str,
        work: Work,
        marked: dict[str, Marked] | None = None,
        own_cells: Sequence[CodeCell] = (),
    ) -> None:
        work.batch, marked = self.source, marked or {}
        write_for_formgrader(self.folder, student, self.course[name], work, marked, own_cells)
        self.ledger.record(student, name, work, {id: each.answer for id, each in marked.items()})
