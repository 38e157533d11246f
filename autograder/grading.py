"""One run of `dp-grade grade`, from the submissions to the results.

`grade` takes a submission through these steps:

1. `listed` opens the folder or zip, and `find_students` sorts its files into one hand-in each.
2. `_enrol` ties each hand-in to a student of the term.
3. `_place_in_the_term` decides which lessons the batch is for.
4. `_mark_the_batch` picks each student's notebook (batch.py), runs it in the sandbox
   (marking/running.py), and words a mark for each exercise (marking/marks.py). The marks are
   added to the student's history.
5. `session.publish` computes the points from those histories, and writes every result.
"""

import contextlib
import os
import sys
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from autograder.batch import BatchRun
from autograder.config import Options
from autograder.errors import GradingError
from autograder.intake.choice import holdings
from autograder.intake.enrolment import Enrolment, enrol
from autograder.intake.entries import by_top_level, listed
from autograder.intake.groups import drop_mismatched_moodle_ids, share_group_work
from autograder.intake.layout import LAYOUTS, Batch, find_students
from autograder.intake.roster import Roster, read_roster
from autograder.intake.times import note_times
from autograder.marking import canvas_columns
from autograder.marking.assignments import Download, attach_worksheet, find_assignment
from autograder.marking.marker import Marker
from autograder.marking.scope import BatchContents, Scope, decide_scope, require_held
from autograder.policy.applying import lessons_set, with_students
from autograder.policy.file import Policy
from autograder.results.publishing import Publication
from autograder.sandbox import memory
from autograder.sandbox.host import describe_gaps, gpu_mode, refuse_gaps
from autograder.sandbox.jobs import MEGABYTE, Limits
from autograder.session import GradingSession, opened, reopened, say
from autograder.store.facts import Lms, Person, Term
from autograder.store.folder import Folder
from dp_lessons.render.wording import count, some_of

_WARM_PROCESS = 400 * MEGABYTE  # what it takes besides the libraries' own pages, rounded up
_LEAST_MEGABYTES = 128


def grade(path: Path, out: Path, options: Options | None = None) -> Publication:
    """Mark everything under `path`, add it to the facts that `out` holds, and publish."""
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
        private = [path, *filter(None, [options.roster])]
        session = cleanup.enter_context(opened(folder, options.policy, private, options.fresh))

        people = _known_people(session, roster)
        batch = find_students(path, entries, session.course, cleanup, people, options.layout)
        if not batch.handins:
            raise GradingError(f"{path} holds no student's folder or notebook")
        share_group_work(batch, roster, layout_named=options.layout is not None)
        roster = drop_mismatched_moodle_ids(batch, roster)
        enrolment = _enrol(session, batch, roster, options)
        _begin_a_run(session.term, batch)
        scope = _place_in_the_term(session, batch, enrolment, roster, options)
        _choose_canvas_columns(session, scope, roster, options.assignment)
        notebooks_run = _mark_the_batch(session, enrolment, scope, str(path.resolve()), options)

        # No fact has been saved so far, so a refusal above has changed no mark.
        for student in enrolment.dropped:
            folder.delete(student)
        # This saves the facts, turns their verdicts into points (results/compute.py), and writes
        # grades.csv, the pages and the uploads (results/publishing.py).
        publication = session.publish()
        publication.notebooks_run = notebooks_run
        return publication


def report(out: Path, policy: Policy | None = None) -> Publication:
    """Write the results again with the gradebook's manual marks. No student code runs."""
    with reopened(out, policy) as session:
        return session.publish()


def _known_people(session: GradingSession, roster: Roster | None) -> list[Person]:
    people = list(roster.people) if roster else []
    people += [student.person for student in session.students]
    return people + [Person(login=name) for each in session.students for name in each.handles]


def _enrol(
    session: GradingSession, batch: Batch, roster: Roster | None, options: Options
) -> Enrolment:
    """Decide whose each hand-in is, and when it came."""
    note_times(batch, roster)
    if options.handed_in:
        for handin in batch.handins:
            handin.times, handin.due = {"": options.handed_in}, options.due
    enrolment = enrol(batch.handins, roster, session.students, session.term.assignments)
    if roster and not (roster.worksheet and roster.worksheet.is_anonymous):
        _, bad_extensions = with_students(session.course, enrolment.students)
        if bad_extensions:
            raise GradingError(
                f"{bad_extensions[0]}. Name one student of the roster, in {session.policy.path}"
            )
    session.students = enrolment.students
    students = count(len(enrolment.handins), "student")
    say(f"Layout: {batch.layout} ({LAYOUTS[batch.layout]}). {students}.")
    return enrolment


def _begin_a_run(term: Term, batch: Batch) -> None:
    term.runs += 1
    term.notes = list(batch.notes)
    term.gpus = gpu_mode()


def _place_in_the_term(
    session: GradingSession,
    batch: Batch,
    enrolment: Enrolment,
    roster: Roster | None,
    options: Options,
) -> Scope:
    """Decide which lessons the batch is for, and which assignment of an LMS it is."""
    term, course = session.term, session.course
    named = lessons_set(course, options.lessons) if options.lessons else []
    held = {key: holdings(handin.files, course) for key, handin in enrolment.handins.items()}
    contents = BatchContents(held, enrolment.students)

    worksheet = roster.table if roster and roster.worksheet else []
    lessons_of_download = None
    if batch.lms:
        its_worksheet = worksheet if batch.lms == Lms.MOODLE else []
        download = Download(batch.lms, contents, enrolment.handins, its_worksheet)
        lessons_of_download = find_assignment(download, term, named, options.replace).lessons
        lessons = ", ".join(lessons_of_download) or "no lesson so far"
        say(f"This is the {batch.lms} assignment for {lessons}.")
    else:
        require_held(contents, named, term, options.replace)
    scope = decide_scope(contents, named, term, lessons_of_download)
    term.counted, term.latest = scope.counted, scope.lessons
    term.forgotten = [name for name in term.forgotten if name not in scope.revived]
    if worksheet and batch.lms != Lms.MOODLE:
        attach_worksheet(Download(Lms.MOODLE, contents, {}, worksheet), term, scope.lessons)
    return scope


def _choose_canvas_columns(
    session: GradingSession, scope: Scope, roster: Roster | None, assignment: str | None
) -> None:
    if roster and not roster.worksheet:
        canvas_columns.keep_export(session.term, roster.table)
    if assignment is not None:
        if len(scope.lessons) != 1 and not scope.named:
            raise GradingError("--assignment needs to know its lesson; name that with --lesson")
        canvas_columns.name_column(session.term, scope.lessons, assignment)
    canvas_columns.match_titles(session.term, session.course)


def _mark_the_batch(
    session: GradingSession, enrolment: Enrolment, scope: Scope, source: str, options: Options
) -> int:
    """Add each student's work to their history. Returns how many notebooks had to be run."""
    term, sandbox = session.term, session.sandbox

    def refuse_or_warn(gaps: list[str]) -> None:
        if not options.may_run_unconfined():
            refuse_gaps(gaps)
        say(f"{describe_gaps(gaps)} Grading all the same.")

    sandbox.on_gaps, sandbox.deadline = refuse_or_warn, options.deadline
    limits, workers = _fit_to_the_machine(options, is_warm=sandbox.has_started)
    marker = Marker(sandbox, session.cache, limits)
    run = BatchRun(
        session.course, session.folder, marker, scope, source, term.runs, options.replace
    )
    students = {student.key: student for student in enrolment.students}
    handins = [
        (s, enrolment.handins[key]) for key, s in students.items() if key in enrolment.handins
    ]
    with contextlib.closing(run.mark(handins, workers)) as marked:
        interval = 0.1 if sys.stderr.isatty() else 10
        progress = tqdm(
            marked, "Grading", len(handins), unit=" students", mininterval=interval, miniters=1
        )
        for _ in progress:  # each step adds one student's marks to their history
            pass
    if options.replace:
        for key in students.keys() - enrolment.handins.keys():
            run.withdraw(students[key])
    for lesson, keys in run.unchanged_strays.items():
        term.notes.append(
            f"Unchanged work on {lesson} came too, from {some_of(keys)}. Its marks and its time "
            "stay as they were."
        )
    if marker.ran:
        term.gaps = sandbox.gaps or []
    return marker.ran


def _fit_to_the_machine(options: Options, is_warm: bool) -> tuple[Limits, int]:
    """The limits, and as many jobs at a time as there are cores and free memory for."""
    limits = options.limits
    free = (memory.available() - (0 if is_warm else _WARM_PROCESS)) // MEGABYTE
    if options.fit_memory:
        limits = replace(limits, megabytes=max(min(limits.megabytes, free), _LEAST_MEGABYTES))
    wanted = options.workers or _cores()
    workers = max(min(wanted, free // limits.megabytes), 1)
    if workers < wanted and not options.fit_memory:
        say(
            f"Running {count(workers, 'notebook')} at a time, since {free:,} MB of memory are free "
            f"and each may take {limits.megabytes:,} MB (--memory)."
        )
    return limits, workers


def _cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
