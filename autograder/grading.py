"""One run of `dp-grade grade`, from the submissions to the results."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from autograder.absences import Survey
from autograder.batch import MarkedLesson, Marker
from autograder.catalogue import Course, fingerprint, load_course, select_lessons
from autograder.enrolment import Enrolment, enrol
from autograder.errors import GradingError
from autograder.gradebook import Gradebook
from autograder.intake.layout import find_students
from autograder.intake.roster import read_roster
from autograder.records import Cache, Folder, Student
from autograder.results import Results, publish
from autograder.results.notebooks import write_for_formgrader
from autograder.results.uploads import remember_roster
from autograder.sandbox.jobs import Limits
from autograder.sandbox.runner import Sandbox, gpu_mode


@dataclass(frozen=True)
class Options:
    roster: Path | None = None
    lessons: Sequence[str] = ()  # by default, those that anybody handed in
    limits: Limits = field(default_factory=Limits)
    workers: int | None = None
    fresh: bool = False


def say(text: str) -> None:
    tqdm.write(text, file=sys.stderr)


def grade(path: Path, out: Path, options: Options | None = None) -> Results:
    """Mark everything under `path`, add it to what `out` holds, and write the results."""
    options = options or Options()
    if not path.exists():
        raise GradingError(f"{path} does not exist")
    if out.resolve() == path.resolve() and not (path / "submitted").is_dir():
        raise GradingError(f"the results cannot go into {path} itself; name another folder")
    roster = read_roster(options.roster) if options.roster else None
    with contextlib.ExitStack() as cleanup:
        batch = find_students(path, out, cleanup)
        if not batch.handins:
            raise GradingError(f"{path} holds no student's folder or notebook")
        private = [path, out, *filter(None, [options.roster])]
        run = cleanup.enter_context(_opened(out, private, options.fresh))
        named = select_lessons(run.course, options.lessons)
        run.folder.save_settings(run.settings)

        enrolment = enrol(batch.handins, roster, run.folder.students())
        for student in enrolment.dropped:
            run.gradebook.forget(student)
            run.folder.forget(student)
        ran = run.mark(enrolment, str(path.resolve()), named, options)

        run.settings |= {"ignored": batch.ignored, "gpus": gpu_mode()}
        if run.sandbox.gaps is not None:
            run.settings["gaps"] = run.sandbox.gaps
        if roster:
            remember_roster(run.settings, roster, enrolment.students)
        run.folder.save_settings(run.settings)
        results = publish(run.folder, run.course, enrolment.students, run.gradebook)
        results.ran = ran
        return results


def report(out: Path) -> Results:
    """Write the results again with the gradebook's manual marks. No student code runs."""
    if not Folder(out).graded:
        raise GradingError(f"nothing has been graded into {out}")
    with _opened(out, [out]) as run:
        return publish(run.folder, run.course, run.folder.students(), run.gradebook)


@dataclass
class _Run:
    folder: Folder
    settings: dict[str, Any]
    cache: Cache
    sandbox: Sandbox
    course: Course
    gradebook: Gradebook

    def mark(self, enrolment: Enrolment, batch: str, named: list[str], options: Options) -> int:
        """Mark and record every hand-in. Returns how many jobs had to be run."""
        students = {student.key: student for student in enrolment.students}
        survey = Survey(batch, enrolment.students)
        marker = Marker(self.course, self.sandbox, self.cache, options.limits)
        workers = options.workers or _cores()
        marked = marker.mark_all(enrolment.handins.items(), named or list(self.course), workers)
        with contextlib.closing(marked):
            for key, result in _progress(marked, len(enrolment.handins)):
                survey.add(key, result.lessons, result.problems, enrolment.handins[key].moodle_id)
                for name, lesson in result.lessons.items():
                    lesson.work.batch = batch
                    self._record(students[key], name, lesson)
                self.folder.save(students[key])

        for student, absent in survey.absences(self.course, named):
            for name, work in absent.items():
                self._record(student, name, MarkedLesson(work, {}))
            student.attention += survey.unexplained(student)
            self.folder.save(student)
        return marker.ran

    def _record(self, student: Student, name: str, result: MarkedLesson) -> None:
        lesson = self.course[name]
        write_for_formgrader(self.folder, student, lesson, result.work, result.marked)
        self.gradebook.record(student, lesson, result.work, student.lessons.get(name))
        student.lessons[name] = result.work


@contextlib.contextmanager
def _opened(out: Path, private: list[Path], fresh: bool = False) -> Iterator[_Run]:
    folder = Folder(out)
    with folder.locked(say), Sandbox(private, warn=say) as sandbox:
        settings = folder.settings()
        cache = Cache(folder, fingerprint(), fresh)
        if (description := cache.get("course")) is None:
            cache.put("course", description := sandbox.course())
        with contextlib.closing(Gradebook(out / "gradebook.db")) as gradebook:
            yield _Run(folder, settings, cache, sandbox, load_course(description), gradebook)


def _progress(items: Iterator[Any], total: int) -> Iterator[Any]:
    interval = 0.1 if sys.stderr.isatty() else 10
    yield from tqdm(items, "Grading", total, unit=" students", mininterval=interval, miniters=1)


def _cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
