"""Changes a student's marks everywhere that they are kept, and notes each one that goes down."""

import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

from autograder.catalogue import Course, LessonInfo
from autograder.store.folder import Folder, remove
from autograder.store.formats import is_digest_from_1
from autograder.store.gradebook import ByHand, Gradebook, final_score
from autograder.store.records import Student, Work, number


class Ledger:
    """The gradebook is written first, so that a run which is cut short repeats the change."""

    def __init__(self, folder: Folder, gradebook: Gradebook, course: Course, run: int) -> None:
        self._folder, self._gradebook, self._course, self._run = folder, gradebook, course, run
        self._by_hand = gradebook.by_hand()

    def record(self, student: Student, name: str, work: Work, answers: Mapping[str, str]) -> None:
        """`answers` has the text of each exercise's answer cell."""
        lesson, earlier = self._course[name], student.lessons.get(name, Work({}))
        changed = [
            id
            for id, mark in work.marks.items()
            if (old := earlier.marks.get(id)) is None
            or not (old.answer == mark.answer or is_digest_from_1(old.answer, answers.get(id, "")))
        ]
        self._gradebook.record(student, lesson, work, changed)
        work.changed_in, work.lowered = earlier.changed_in, earlier.lowered
        if work != earlier:
            work.changed_in, work.lowered = self._run, self._lowered(student, lesson, earlier, work)
        else:
            work.handed_in = work.handed_in or earlier.handed_in
        work.moodle_id = work.moodle_id or earlier.moodle_id
        work.upload_run, work.uploaded = self._run, earlier.uploaded
        student.lessons[name] = work

    def forget(self, student: Student, lessons: Collection[str]) -> None:
        """Set these lessons aside. Manual marks stay in the gradebook, unused."""
        for name in [name for name in lessons if name in student.lessons]:
            student.forgotten_lessons[name] = student.lessons.pop(name)
            _move(self._notebooks(student, name), self._notebooks(student, name, forgotten=True))
        self._folder.save(student)
        self._folder.feedback(student).unlink(missing_ok=True)
        self._gradebook.forget(student, lessons)

    def recall(self, student: Student, lessons: Collection[str]) -> None:
        """Undo `forget`, except where newer work has come since."""
        for name in [name for name in lessons if name in student.forgotten_lessons]:
            if name not in student.lessons:
                student.lessons[name] = work = student.forgotten_lessons.pop(name)
                self._gradebook.record(student, self._course[name], work)
                _move(
                    self._notebooks(student, name, forgotten=True), self._notebooks(student, name)
                )
        self._folder.save(student)

    def _notebooks(self, student: Student, name: str, forgotten: bool = False) -> Path:
        home = self._folder.state / "forgotten" if forgotten else self._folder.root / "autograded"
        return home / student.safe_id / name

    def _lowered(self, student: Student, lesson: LessonInfo, earlier: Work, work: Work) -> str:
        drops = []
        for item in (item for item in lesson.exercises if item.id in earlier.marks):
            by_hand = self._by_hand.get((student.safe_id, item.grade_id), ByHand())
            old, new = (final_score(item, each.marks[item.id], by_hand) for each in (earlier, work))
            if (new or 0) < (old or 0):
                drops.append(f"{item.id} from {number(old)} to {number(new) or 'no mark'}")
        cause = f"by {work.file}" if work.file else "by --replace"
        return f"{', '.join(drops)}, {cause}" if drops else ""


def _move(source: Path, target: Path) -> None:
    if source.exists():
        remove(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source, target)
