"""One run of `dp-grade grade`, from the submissions to the results."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from autograder.batch import BatchRun
from autograder.config import Options
from autograder.errors import GradingError
from autograder.intake.choice import holdings
from autograder.intake.enrolment import enrol
from autograder.intake.entries import by_top_level, listed
from autograder.intake.groups import check_worksheet, share_group_work
from autograder.intake.layout import LAYOUTS, Batch, find_students
from autograder.intake.roster import Roster, read_roster
from autograder.intake.times import note_times
from autograder.marking.marker import Marker
from autograder.marking.scope import decide_scope
from autograder.opened import Opened, graded_folder, opened, sandbox_for, say
from autograder.policy.applying import lessons_set, with_students
from autograder.policy.file import Policy
from autograder.policy.stored import policy_for
from autograder.results import Results
from autograder.results.lms import begin_uploads, remember_lms
from autograder.sandbox.host import Sandbox, gpu_mode
from autograder.store.folder import Folder
from autograder.store.ledger import Ledger
from autograder.store.records import Person

__all__ = ["Options", "grade", "report"]


def grade(path: Path, out: Path, options: Options | None = None) -> Results:
    """Mark everything under `path`, add it to what `out` holds, and write the results."""
    options = options or Options()
    if not path.exists():
        raise GradingError(f"{path} does not exist")
    if out.resolve() == path.resolve() and not (path / "submitted").is_dir():
        raise GradingError(f"the results cannot go into {path} itself; name another folder")
    roster = read_roster(options.roster) if options.roster else None
    with contextlib.ExitStack() as cleanup:
        if not (entries := by_top_level(listed(path, out, cleanup))):
            raise GradingError(f"{path} holds no student's folder or notebook")
        folder = Folder(out, say)
        cleanup.enter_context(folder.locked())
        private = [path, out, *filter(None, [options.roster])]
        policy = policy_for(folder, options.policy, say)
        sandbox = cleanup.enter_context(sandbox_for(policy, private))
        state = cleanup.enter_context(opened(folder, sandbox, policy, options.fresh))
        people = [*(roster.people if roster else []), *(s.person for s in state.students)]
        people += [Person(login=handle) for s in state.students for handle in s.handles]
        batch = find_students(path, entries, state.course, cleanup, people, options.layout)
        if not batch.handins:
            raise GradingError(f"{path} holds no student's folder or notebook")
        share_group_work(batch, roster, layout_named=options.layout is not None)
        return _grade_batch(state, sandbox, batch, str(path.resolve()), roster, options)


def report(out: Path, policy: Policy | None = None) -> Results:
    """Write the results again with the gradebook's manual marks. No student code runs."""
    with reopened(out, policy) as state:
        return state.publish()


@contextlib.contextmanager
def reopened(out: Path, policy: Policy | None = None) -> Iterator[Opened]:
    folder = graded_folder(out)
    policy = policy_for(folder, policy, say)
    with (
        folder.locked(),
        sandbox_for(policy, [out]) as sandbox,
        opened(folder, sandbox, policy) as state,
    ):
        yield state


def _grade_batch(
    state: Opened,
    sandbox: Sandbox,
    batch: Batch,
    source: str,
    roster: Roster | None,
    options: Options,
) -> Results:
    folder, course, run = state.folder, state.course, state.term.runs + 1
    named = lessons_set(course, options.lessons) if options.lessons else []
    roster = check_worksheet(batch, roster)
    note_times(batch, roster)
    for handin in batch.handins if options.handed_in else ():
        handin.times = {"": options.handed_in}
    enrolment = enrol(batch.handins, roster, state.students)
    if roster and (faults := with_students(course, enrolment.students)[1]):
        raise GradingError(f"{faults[0]}. Name one student of the roster, in {state.policy.path}")
    count = len(enrolment.handins)
    say(f"Layout: {batch.layout} ({LAYOUTS[batch.layout]}). {count} student{'s' * (count != 1)}.")
    held = {key: holdings(handin.files, course) for key, handin in enrolment.handins.items()}
    scope = decide_scope(held, enrolment.students, state.term.due, named, options.replace)
    handins = [(s, enrolment.handins[s.key]) for s in enrolment.students if s.key in held]
    term = replace(state.term, due=scope.due, notes=list(batch.notes), gpus=gpu_mode())
    moodle_lessons = remember_lms(term, roster, handins, scope.main, options)

    # Nothing has been changed so far, and nothing is refused from here on.
    state.term, state.students = term, enrolment.students
    folder.save_term(term)
    ledger = Ledger(folder, state.gradebook, course, run)
    marker = Marker(sandbox, state.cache, options.limits)
    marking = BatchRun(
        course, folder, ledger, marker, scope, source, run, options.replace, moodle_lessons
    )
    for student in enrolment.dropped:
        folder.delete(student)
    for student, _ in handins:
        student.forgotten = False
    with contextlib.closing(marking.mark(handins, options.workers or _cores())) as marked:
        interval = 0.1 if sys.stderr.isatty() else 10
        for _ in tqdm(marked, "Grading", count, unit=" students", mininterval=interval, miniters=1):
            pass
    for student in (student for student in enrolment.students if student.key not in held):
        if options.replace:
            marking.withdraw(student)
        folder.save(student)

    begin_uploads(folder, term.runs)
    term.runs, term.gaps = run, term.gaps if sandbox.gaps is None else sandbox.gaps
    results = state.publish()
    results.ran = marker.ran
    return results


def _cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
