"""Marks the hand-ins of one run, several exercises at a time and a few students in memory."""

import re
from collections import deque
from collections.abc import Collection, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field

from autograder.catalogue import Course, Exercise, Lesson
from autograder.errors import GradingError
from autograder.intake.layout import Handin, upload_number
from autograder.intake.recognise import Copy, Problem, examine
from autograder.marking import Marked, mark_exercise
from autograder.planning.readings import Plan, plan
from autograder.records import Cache, Mark, Work
from autograder.sandbox.jobs import Job, Limits, Outcome
from autograder.sandbox.runner import Sandbox, gpu_mode

_AHEAD = 8  # students read ahead for each worker, so that one endless loop idles no core


@dataclass
class MarkedLesson:
    work: Work
    marked: dict[str, Marked]


@dataclass
class MarkedHandin:
    lessons: dict[str, MarkedLesson] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)


@dataclass
class _Pending:
    key: str
    result: MarkedHandin
    futures: dict[tuple[str, str], "Future[Marked]"] = field(default_factory=dict)

    def finish(self) -> tuple[str, MarkedHandin]:
        for (lesson, exercise), future in self.futures.items():
            marked = self.result.lessons[lesson].marked[exercise] = future.result()
            self.result.lessons[lesson].work.marks[exercise] = marked.mark
        return self.key, self.result


class Marker:
    """`ran` counts the jobs that the cache did not have."""

    def __init__(self, course: Course, sandbox: Sandbox, cache: Cache, limits: Limits) -> None:
        self._course, self._sandbox, self._cache, self._limits = course, sandbox, cache, limits
        self.ran = 0

    def mark_all(
        self, handins: Iterable[tuple[str, Handin]], lessons: Collection[str], workers: int
    ) -> Generator[tuple[str, MarkedHandin], None, None]:
        """Yield each student's results, in the order given."""
        pool = ThreadPoolExecutor(workers)
        pending: deque[_Pending] = deque()
        try:
            for key, handin in handins:
                pending.append(self._start(key, handin, lessons, pool))
                if len(pending) > _AHEAD * workers:
                    yield pending.popleft().finish()
            while pending:
                yield pending.popleft().finish()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _start(
        self, key: str, handin: Handin, lessons: Collection[str], pool: ThreadPoolExecutor
    ) -> _Pending:
        contents = examine(handin.files, self._course)
        pending = _Pending(key, MarkedHandin(problems=contents.problems))
        for name in (name for name in lessons if name in contents.copies):
            lesson, copies = self._course[name], contents.copies[name]
            try:
                work, chosen = _choose(copies, lesson)
            except Exception as error:
                marked = {exercise.id: _our_fault(error) for exercise in lesson.exercises}
                work = Work({k: v.mark for k, v in marked.items()}, str(copies[0].file.path))
                pending.result.lessons[name] = MarkedLesson(work, marked)
                continue
            work.moodle_id = handin.moodle_id
            if handin.late:
                work.attention.append("Canvas marks this as late. No penalty was applied.")
            for problem in contents.problems:
                if problem.lesson == name:
                    work.notes.append(f"{work.file} was marked; {problem}.")
                    work.attention.append(work.notes[-1])
            pending.result.lessons[name] = MarkedLesson(work, {})
            for exercise in lesson.exercises:
                pending.futures[name, exercise.id] = pool.submit(self._mark, exercise, chosen)
        return pending

    def _mark(self, exercise: Exercise, chosen: Plan) -> Marked:
        try:
            return mark_exercise(exercise, chosen, self._limits, self._run)
        except GradingError:
            raise
        except Exception as error:
            return _our_fault(error)

    def _run(self, job: Job) -> Outcome:
        key = gpu_mode() + job.to_json()
        if (stored := self._cache.get(key)) is not None:
            return Outcome(**stored)
        self.ran += 1
        outcome = self._sandbox.run(job)
        if outcome.status != "grader_error":  # the next run should try again
            self._cache.put(key, asdict(outcome))
        return outcome


def _our_fault(error: Exception) -> Marked:
    return Marked(Mark.our_fault(repr(error)))


def _choose(copies: list[Copy], lesson: Lesson) -> tuple[Work, Plan]:
    """Prefer a copy in use, then most exercises attempted, then newest, then last by name."""
    plans = [(copy, plan(copy.notebook, lesson)) for copy in copies]
    plans.sort(key=lambda entry: (_in_use(*entry), entry[1].attempts, *_age(entry[0])))
    *others, (copy, chosen) = plans
    work = Work({}, str(copy.file.path))
    differing = [entry for entry in others if _text(entry[0]) != _text(copy)]
    if differing:
        rival, rival_plan = differing[-1]
        reason = "is the newest" if _age(rival)[:2] < _age(copy)[:2] else "comes last by name"
        if rival_plan.attempts < chosen.attempts:
            reason = "attempts the most exercises"
        elif _in_use(copy, chosen) and not _in_use(rival, rival_plan):
            reason = "is not one that `dp-lessons reset` set aside"
        names = ", ".join(str(other.file.path) for other, _ in differing[-5:])
        work.notes.append(
            f"Of different copies, {work.file} was marked: it {reason}. Left aside: {names}."
        )
        if rival_plan.attempts:
            work.attention.append(work.notes[-1])
    return work, chosen


def _in_use(copy: Copy, its_plan: Plan) -> bool:
    set_aside = re.search(r"(^|/)old/\w+\.\d+\.ipynb$", str(copy.file.path))
    return its_plan.attempts > 0 and not set_aside


def _age(copy: Copy) -> tuple[int, float, list[str]]:
    """`lesson (2)` sorts after `lesson`, and before `lesson (10)`."""
    words = re.findall(r"\d+|\D+", str(copy.file.path.with_suffix("")))
    by_name = [word.zfill(12) if word.isdigit() else word for word in words]
    return upload_number(copy.file), int(copy.file.modified), by_name


def _text(copy: Copy) -> list[str]:
    return [cell.source.strip() for cell in copy.notebook.cells if cell.source.strip()]
