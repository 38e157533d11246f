"""Marks one batch's hand-ins, a few students at a time, and adds them to the students' facts."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from autograder.catalogue import Course, LessonInfo
from autograder.errors import GradingError
from autograder.intake.cells import CodeCell, code_cells
from autograder.intake.choice import Choice, choose, work_digest
from autograder.intake.layout import Handin
from autograder.intake.recognise import Problem, examine
from autograder.intake.times import time_of
from autograder.marking.marker import MarkedNotebook, Marker
from autograder.marking.marks import Marked
from autograder.marking.scope import Scope
from autograder.policy import history
from autograder.policy.history import Kept, counted_work
from autograder.results.formgrader_notebooks import notebook_for_formgrader
from autograder.status import MarkStatus
from autograder.store.facts import Mark, Notice, Student, Work, digest
from autograder.store.folder import Folder
from autograder.store.upgrade import is_digest_from_1

_AHEAD = 8  # students read ahead for each worker, so that one endless loop idles no core
_MAX_CAUSES = 5


@dataclass
class _Delivery:
    """All the files of one student in this batch."""

    student: Student
    handin: Handin
    problems: list[Problem]
    choices: dict[str, Choice] = field(default_factory=dict)  # by lesson
    digests: dict[str, str] = field(default_factory=dict)
    marking: dict[str, "Future[MarkedNotebook]"] = field(default_factory=dict)
    notices: list[Notice] = field(default_factory=list)

    @property
    def id(self) -> str:
        return digest(str(sorted((str(file.path), file.size) for file in self.handin.files)))[:16]

    def tell(self, text: str, version: str = "") -> None:
        """Tell the instructor and the student."""
        self.notices.append(Notice(text, self.id, version or self.id, tell_student=True))


@dataclass
class BatchRun:
    course: Course
    folder: Folder
    marker: Marker
    scope: Scope
    source: str  # the batch's path
    run: int
    replace: bool
    # The students who handed in an earlier lesson again without changing it, by lesson.
    unchanged_strays: dict[str, list[str]] = field(default_factory=dict)

    def mark(
        self, handins: list[tuple[Student, Handin]], workers: int
    ) -> Generator[Student, None, None]:
        """Yield each student once their work has been added to their history."""
        pool = ThreadPoolExecutor(workers)
        waiting: deque[_Delivery] = deque()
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
        for name in self.scope.lessons:
            if (work := _counted(student, name)) and work.batch == self.source:
                self._add(student, name, Work.missing(self.course[name]), MarkedNotebook({}))

    def _start(self, student: Student, handin: Handin, submit: Callable[..., Future]) -> _Delivery:
        contents = examine(handin.files, self.course)
        delivery = _Delivery(student, handin, contents.problems)
        for name in (name for name in self.course if name in contents.copies):
            lesson = self.course[name]
            choice = delivery.choices[name] = choose(contents.copies[name], lesson)
            delivery.digests[name] = work_digest(choice.copy, lesson, contents)
            if self._is_to_be_marked(delivery, name):
                files = contents.files_beside(choice.copy)
                delivery.marking[name] = submit(self._mark_notebook, choice, lesson, files)
        return delivery

    def _is_to_be_marked(self, delivery: _Delivery, name: str) -> bool:
        if self._stays_forgotten(delivery, name):
            return False
        if self.scope.named and not self._batch_is_for(name):
            return False  # the instructor has asked for other lessons only
        is_attempted = bool(delivery.choices[name].attempts)
        if not self._is_stray(name):
            return is_attempted or name in self.scope.counted
        # Work that came in another lesson's assignment may fill a gap, but replaces nothing.
        earlier = _counted(delivery.student, name)
        if earlier is None:
            return is_attempted
        return is_attempted and earlier.is_stray and earlier.digest == delivery.digests[name]

    def _stays_forgotten(self, delivery: _Delivery, name: str) -> bool:
        works = delivery.student.history.get(name, [])
        same = [work for work in works if work.digest == delivery.digests[name]]
        return bool(same) and same[-1].forgotten and name not in self.scope.revived

    def _batch_is_for(self, lesson: str) -> bool:
        return lesson in self.scope.lessons

    def _is_stray(self, lesson: str) -> bool:
        return self.scope.is_download and not self._batch_is_for(lesson)

    def _mark_notebook(
        self, choice: Choice, lesson: LessonInfo, files: dict[str, bytes]
    ) -> MarkedNotebook:
        try:
            return self.marker.mark(choice.copy.notebook, lesson, files)
        except GradingError:
            raise
        except Exception as error:
            fault = Mark.our_fault(repr(error))
            return MarkedNotebook({item.id: Marked(fault) for item in lesson.exercises})

    def _finish(self, delivery: _Delivery) -> Student:
        student, unexplained = delivery.student, list(delivery.problems)
        for name in self.course:
            causes = [problem for problem in delivery.problems if problem.lesson == name]
            if name in delivery.marking:
                self._take_notebook(delivery, name, causes)
            elif self._is_absent(delivery, name, causes):
                causes = causes or [each for each in delivery.problems if each.lesson is None]
                self._take_absence(delivery, name, causes)
            else:
                continue
            unexplained = [problem for problem in unexplained if problem not in causes]
        for problem in unexplained[:_MAX_CAUSES]:
            delivery.tell(f"{problem}.")
        for name in delivery.choices:
            self._tell_of_another_lesson(delivery, name)
        if delivery.handin.times:  # then the LMS has also said whose due time is their own
            student.extensions |= dict.fromkeys(self.scope.lessons, delivery.handin.due)

        # Reading the same files again replaces what was said about them. The rest stays.
        earlier = [notice for notice in student.notices if notice.delivery != delivery.id]
        about_identity = [Notice(text, delivery.id) for text in delivery.handin.attention]
        student.notices = earlier + about_identity + delivery.notices
        student.last_delivery, student.last_run = delivery.id, self.run
        return student

    def _is_absent(self, delivery: _Delivery, name: str, causes: list[Problem]) -> bool:
        """Whether the student should have a readable notebook for this lesson, and has none."""
        if name in delivery.choices or name not in self.scope.counted:
            return False
        was_meant = bool(causes) and not self.scope.named and not self.scope.is_download
        return self._batch_is_for(name) or was_meant

    def _take_notebook(self, delivery: _Delivery, name: str, causes: list[Problem]) -> None:
        student, handin, choice = delivery.student, delivery.handin, delivery.choices[name]
        marked, file = delivery.marking[name].result(), str(choice.copy.file.path)
        problems = [f"{file} was marked; {problem}." for problem in causes[:_MAX_CAUSES]]
        work = Work(
            {id: each.mark for id, each in marked.exercises.items()},
            file,
            delivery.digests[name],
            notes=list(problems),
            attention=list(problems),
            suspicions=marked.suspicions,
            upload=choice.copy.file.upload,
            handed_in=time_of(handin, choice.copy.file),
            is_stray=self._is_stray(name),
        )
        if choice.note:
            work.notes.append(choice.note)
        if choice.contested:
            work.attention.append(choice.note)
        if handin.group:
            work.notes.append(f"The work of {handin.group}.")
        if handin.late and not work.is_stray:
            work.attention.append("Canvas marks this as late. No penalty was applied.")
        if not choice.attempts and not any(
            m.status == MarkStatus.PASSED for m in work.marks.values()
        ):
            # A scratch cell may have broken a starter, which is no attempt either.
            work.marks = {id: _untouched(mark) for id, mark in work.marks.items()}

        earlier = _counted(student, name)
        _upgrade_answer_digests(earlier, marked)
        if self._is_forgotten_in_old_format(student, name, work):
            delivery.marking.pop(name)
            return
        cells = code_cells(choice.copy.notebook, self.course[name])
        kept = self._add(student, name, work, marked, cells)
        if kept is Kept.EMPTY:
            delivery.tell(f"{file} is a blank {name}, so the earlier marks were kept.")
        elif kept is Kept.OLDER and earlier:
            delivery.tell(f"{file} is older than {earlier.file}, whose marks were kept.")

    def _is_forgotten_in_old_format(self, student: Student, name: str, work: Work) -> bool:
        """Such work has no digest, so it is recognised only once it has been marked."""
        for old in student.history.get(name, []):
            if old.forgotten and not old.digest and old.has_content_of(work):
                old.digest = work.digest
                return name not in self.scope.revived
        return False

    def _take_absence(self, delivery: _Delivery, name: str, causes: list[Problem]) -> None:
        student, lesson = delivery.student, self.course[name]
        cause = "; ".join(map(str, causes[:_MAX_CAUSES]))
        if causes:
            marks = {item.id: Mark(MarkStatus.UNREADABLE, f"{cause}.") for item in lesson.exercises}
            work = Work(marks, attention=[f"Unreadable: {cause}."])
            why_earlier_counts = self._add(student, name, work, MarkedNotebook({}))
            if why_earlier_counts:
                delivery.tell(f"{cause}, so the earlier marks for {name} were kept.")
        elif self.replace and _counted(student, name):
            self._add(student, name, Work.missing(lesson), MarkedNotebook({}))

    def _add(
        self,
        student: Student,
        name: str,
        work: Work,
        marked: MarkedNotebook,
        cells: Sequence[CodeCell] = (),
    ) -> Kept | None:
        """Returns why earlier work still counts, if it does."""
        works = student.history.setdefault(name, [])
        work.batch, work.first_run, work.last_run = self.source, self.run, self.run
        kept = history.why_not_counted(works, work)
        if kept and self.replace and self._batch_is_for(name):
            work.forced, kept = True, None
        shown = notebook_for_formgrader(self.course[name], work, marked.exercises, cells)
        work.notebook = self.folder.store_notebook(shown)
        history.add(works, work)
        return kept

    def _tell_of_another_lesson(self, delivery: _Delivery, name: str) -> None:
        """Say what became of a notebook that is not plainly the work that the batch is for."""
        student, scope, choice = delivery.student, self.scope, delivery.choices[name]
        what, version = f"{choice.copy.file.path} is {name}", delivery.digests[name]
        earlier, was_marked = _counted(student, name), name in delivery.marking
        if self._stays_forgotten(delivery, name):
            if name in scope.counted:
                text = f"{what}, which you have forgotten. `dp-grade forget --undo` brings it back."
                delivery.notices.append(Notice(text, delivery.id, version))
            return
        lacking = [] if self._batch_is_for(name) else self._lacking(delivery)
        is_only_notebook = len(delivery.choices) == 1
        if self._batch_is_for(name) and name in scope.counted:
            return
        if not (choice.attempts or (lacking and is_only_notebook)):
            return

        if was_marked:
            fate = "It was marked as that." if name in scope.counted else "It does not count yet."
        elif earlier and scope.is_download:
            fate = "It does not replace the earlier marks for that lesson."
        else:
            fate = "It was not marked."
        if lacking:
            intended = ", ".join(lacking)
            delivery.tell(f"Wrong lesson: {what}, and this hand-in was for {intended}. {fate}")
        elif scope.is_download and not was_marked and earlier and earlier.digest == version:
            self.unchanged_strays.setdefault(name, []).append(student.key)
        elif scope.is_download:
            delivery.tell(f"{what}, which belongs to another assignment. {fate}", version)
        elif was_marked and name not in scope.counted:
            delivery.tell(f"{what}, which the class has not been set. {fate}", version)
        elif name in scope.counted and not earlier:
            asked = ", ".join(scope.named)
            delivery.tell(f"{what}, which was not marked: only {asked} was asked for.", version)

    def _lacking(self, delivery: _Delivery) -> list[str]:
        """The batch's lessons on which the student has no work, from now or from before."""
        lacking = []
        for name in self.scope.lessons:
            work = _counted(delivery.student, name)
            has_work = name in delivery.choices or (work and work.attempted)
            if name in self.scope.counted and not has_work:
                lacking.append(name)
        return lacking


def _counted(student: Student, lesson: str) -> Work | None:
    return counted_work(student.history.get(lesson, []))


def _untouched(mark: Mark) -> Mark:
    if mark.status in (MarkStatus.NOT_ATTEMPTED, MarkStatus.GRADER_ERROR):
        return mark
    return Mark(
        MarkStatus.NOT_ATTEMPTED, "Not attempted: this is still the starter.", answer=mark.answer
    )


def _upgrade_answer_digests(earlier: Work | None, marked: MarkedNotebook) -> None:
    """Format 1 took other digests, which must not make an unchanged answer look new."""
    for id, mark in earlier.marks.items() if earlier else ():
        now = marked.exercises.get(id)
        if now and is_digest_from_1(mark.answer, now.answer):
            mark.answer = now.mark.answer
