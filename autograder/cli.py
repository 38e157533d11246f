"""The `dp-grade` command. Each subcommand imports only what it needs: nbgrader is slow to load."""

import contextlib
import json
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from autograder import grading, upkeep
from autograder.catalogue import describe_course, load_course, select_lessons
from autograder.config import Options
from autograder.errors import GradingError
from autograder.gradescope import DEFAULT_MINUTES
from autograder.intake.layout import LAYOUTS
from autograder.policy.applying import lessons_set, with_policy
from autograder.policy.file import DEFAULT_FILE, Policy, read_policy
from autograder.policy.stored import last_used
from autograder.results.compute import Facts, Results, compute_results
from autograder.sandbox.jobs import Limits
from autograder.session import say
from autograder.store.folder import Folder
from autograder.store.gradebook import Gradebook
from autograder.terminal import show_batch, summarise
from dp_lessons.layout import is_lesson_called

SUBMISSIONS, GRADES = Path("submissions"), Path("grades")
SAMPLE_CLASS, SAMPLE_GRADES = Path("build/sample-class"), Path("build/sample-grades")
_TRIAL_LESSONS = 6

Words = tuple[str, ...]  # the values of an option that may be repeated


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 done, 1 done but with a fault of the grader's, 2 refused, 130 interrupted."""
    try:
        return int(commands.main(argv, "dp-grade", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        return 2
    except (GradingError, OSError) as error:
        say(f"dp-grade: {error}")
        return 2
    except click.Abort:
        say("Interrupted. Run the same command again to carry on.")
        return 130


def _path(text: str) -> Path:
    return Path(text).expanduser()  # make passes SUBMISSIONS=~/x on as it is


def _out_option(default: Path, what: str) -> Callable[..., Any]:
    return click.option("--out", type=_path, metavar="PATH", default=default, help=what)


def _lesson_option(default: str) -> Callable[..., Any]:
    about = f"A lesson's name or number; may be repeated.  [default: {default}]"
    return click.option("--lesson", "lessons", multiple=True, help=about)


_POSITIVE = click.IntRange(min=1)
_grades_option = click.option(
    "--out", type=_path, metavar="PATH", help=f"The term's grading folder.  [default: {GRADES}]"
)
_course_option = click.option(
    "--course",
    type=_path,
    metavar="FILE",
    help=f"The term's rules.  [default: the grading folder's own, or else {DEFAULT_FILE}]",
)
_student_option = click.option(
    "--student",
    "students",
    multiple=True,
    help="A student's name in the results, or their id; may be repeated.",
)


@click.group(context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
def commands() -> None:
    """Release and grade the course."""


@commands.command()
@_out_option(Path("build/nbgrader"), "Where to write the nbgrader course, which holds the answers.")
@click.option(
    "--bundle",
    type=_path,
    metavar="FILE",
    default="dist/student-bundle.zip",
    help="Where to write the zip file for students.",
)
@_course_option
def release(out: Path, bundle: Path, course: Path | None) -> None:
    """Build the nbgrader course folder and the student bundle."""
    from autograder.release import release

    policy = _policy(course)
    if policy.own_folders:
        _require_sound_lessons(policy)
    release(out, bundle, policy)
    print(f"Hand out {bundle}. The nbgrader course, which holds the answers, is {out}.")


@commands.command("sample-class")
@_out_option(SAMPLE_CLASS, "The folder to write them to.")
def sample_class(out: Path) -> None:
    """Write made-up submissions to try the grader on."""
    _write_sample_class(out)


@commands.command()
@click.argument("path", type=_path, required=False)
@_grades_option
@_course_option
@click.option("--roster", type=_path, metavar="FILE", help="A CSV or .xlsx file of the students.")
@_lesson_option("those handed in")
@click.option("--assignment", help="The Canvas assignment, by title or id, that gets the grades.")
@click.option(
    "--layout",
    type=click.Choice(list(LAYOUTS)),
    metavar="NAME",
    help="; ".join(f"{name}: {about}" for name, about in LAYOUTS.items()),
)
@click.option(
    "--timeout",
    type=_POSITIVE,
    default=int(Limits.seconds),
    help="Stop a cell or a check after this many seconds.",
)
@click.option(
    "--memory",
    type=_POSITIVE,
    default=Limits.megabytes,
    help="Stop a notebook that uses more than this many megabytes.",
)
@click.option(
    "--jobs",
    "workers",
    type=_POSITIVE,
    help="Run this many notebooks at a time, if memory allows.  [default: one for each core]",
)
@click.option("--fresh", is_flag=True, help="Run unchanged notebooks again too.")
@click.option(
    "--replace",
    is_flag=True,
    help="Let absent, blank, unreadable and older files replace earlier work.",
)
@click.option("--unconfined", is_flag=True, help="Grade even if student code cannot be confined.")
def grade(
    path: Path | None,
    out: Path | None,
    course: Path | None,
    lessons: Words,
    timeout: int,
    memory: int,
    unconfined: bool,
    **as_in_options: Any,
) -> int:
    """Mark the folder or zip file PATH (default: submissions), and write the results."""
    submissions, out = path or SUBMISSIONS, out or GRADES
    is_a_trial = path is None and not submissions.exists()
    if is_a_trial:
        # Made-up students must never land among real marks, whatever --out says.
        submissions, out = SAMPLE_CLASS, SAMPLE_GRADES
        say(f"There is no {SUBMISSIONS}/ folder, so the sample class is graded, into {out}.")
        _write_sample_class(submissions)
    options = Options(
        lessons=_first_lessons(_policy(course)) if is_a_trial and not lessons else lessons,
        limits=Limits(float(timeout), memory),
        policy=_named_policy(course),
        may_run_unconfined=lambda: unconfined or _is_sample_class(submissions),
        **as_in_options,
    )
    publication = grading.grade(submissions, out, options)
    show_batch(publication)
    status = summarise(publication, out)
    if is_a_trial and not lessons:
        print(
            "Only the first lessons were graded. For all of them, which takes a few minutes, run "
            f"`make grade SUBMISSIONS={submissions} OUT={out}`."
        )
    return status


@commands.command()
@_grades_option
@_course_option
@click.argument("jupyter_options", nargs=-1)
def formgrader(out: Path | None, course: Path | None, jupyter_options: Words) -> int:
    """Open Formgrader for manual marks and comments. Options for Jupyter go after --."""
    from autograder.formgrader.server import serve

    out = _graded_folder(out)
    publication = grading.report(out, _named_policy(course))
    summarise(publication, out)
    lessons, folder = publication.results.facts.course, Folder(out.resolve(), say)

    def current_results() -> Results:
        term, students = folder.load()
        with contextlib.closing(Gradebook(folder.root / "gradebook.db")) as gradebook:
            return compute_results(Facts(lessons, term, students, gradebook.manual_marks()))

    serve(out, current_results, jupyter_options)
    return summarise(grading.report(out), out)


@commands.command()
@_grades_option
@_course_option
def report(out: Path | None, course: Path | None) -> int:
    """Write the results again, with the manual marks and the course file as they are now."""
    out = _graded_folder(out)
    return summarise(grading.report(out, _named_policy(course)), out)


@commands.command()
@_grades_option
@_lesson_option("all")
@_student_option
@click.option("--undo", is_flag=True, help="Bring back what was forgotten.")
def forget(out: Path | None, lessons: Words, students: Words, undo: bool) -> int:
    """Take a lesson, a student, or one student's lesson out of the results."""
    out = _graded_folder(out)
    publication = upkeep.forget(out, lessons, students, undo)
    print("Brought back." if undo else "Forgotten. Add --undo to the command to go back.")
    return summarise(publication, out)


@commands.command()
@click.argument("codes", nargs=-1)
@_grades_option
@_lesson_option("all")
@_student_option
@click.option("--all", "everything", is_flag=True, help="Settle everything on the list.")
def settle(
    codes: Words, out: Path | None, lessons: Words, students: Words, everything: bool
) -> int:
    """Take falls and other items that you have dealt with off the report, by their CODES."""
    if not (codes or lessons or students or everything):
        raise GradingError(
            "say what to settle: codes from the report, --lesson, --student or --all"
        )
    out = _graded_folder(out)
    return summarise(upkeep.settle(out, codes, lessons, students), out)


@commands.command("release-marks")
@_grades_option
@_lesson_option("all")
@_student_option
@click.option("--undo", is_flag=True, help="Hold the marks again.")
def release_marks(out: Path | None, lessons: Words, students: Words, undo: bool) -> int:
    """Let the marks of a held notebook count, once you have read its code."""
    if not students:
        raise GradingError("say whose marks to release, with --student")
    out = _graded_folder(out)
    return summarise(upkeep.release_marks(out, students, lessons, undo), out)


@commands.command()
@_grades_option
def restore(out: Path | None) -> int:
    """Replace a damaged gradebook with the copy that the last command made."""
    out = _graded_folder(out)
    return summarise(upkeep.restore(out), out)


@commands.command()
@_out_option(Path("dist/gradescope.zip"), "The zip file to write.")
@_course_option
@_lesson_option("those handed in")
@click.option(
    "--minutes",
    type=_POSITIVE,
    default=DEFAULT_MINUTES,
    help="The time limit that the autograder has in Gradescope.",
)
def gradescope(out: Path, course: Path | None, lessons: Words, minutes: int) -> None:
    """Build an autograder zip for Gradescope."""
    from autograder.course.gradescope_zip import build_autograder
    from autograder.course.own_lessons import installed

    policy = _policy(course)
    with installed(policy.own_folders):
        known = with_policy(load_course(describe_course()), policy)
        build_autograder(out, lessons_set(known, lessons) if lessons else [], policy.text, minutes)
    print(f"Wrote {out}.")


@commands.command("new-lesson")
@click.argument("name", type=_path)
@_out_option(Path("my_lessons"), "The folder of your own lessons.")
@_course_option
def new_lesson(name: Path, out: Path, course: Path | None) -> None:
    """Write a working lesson of your own, to edit. NAME is like counting, or 52_counting."""
    from autograder.course.own_lessons import scaffold

    # A new course.toml beside the term's own course file would split the rules between two.
    file = course or last_used(Folder(GRADES)).path or DEFAULT_FILE
    policy = read_policy(file) if file.exists() else None
    home = name.parent if len(name.parts) > 1 else out
    folder = scaffold(name.name, home)
    print(f"Wrote checks.py and notebook.py in {folder}.")
    line = f"extra_lessons = {json.dumps([os.path.relpath(home, file.parent)], ensure_ascii=False)}"
    if policy is None:
        file.write_text(f"{line}\n", encoding="utf-8")
        print(f"Wrote {file}, which adds it to the course.")
    elif home.resolve() not in map(Path.resolve, policy.own_folders):
        print(f"To add it to the course, {file} needs this above its first table: {line}")
    if policy and policy.lessons:
        print(f"{file} lists its lessons, so add [lessons.{folder.name[:2]}] there.")
    print("After each edit, run `dp-grade verify`.")


@commands.command()
@click.argument("folders", nargs=-1, type=_path)
@_course_option
@_lesson_option("your own, or all if you have none")
@click.option("--times", type=_POSITIVE, default=1, help="Run each visible check this many times.")
def verify(folders: tuple[Path, ...], course: Path | None, lessons: Words, times: int) -> int:
    """Show that starters and wrong answers fail their checks, and that right answers pass."""
    from autograder.course.own_lessons import installed
    from autograder.verify import verify
    from dp_lessons.lessons import all_lessons

    policy = _policy(course)
    with installed(folders or policy.own_folders) as own:
        known = load_course(describe_course())
        names = select_lessons(known if folders else with_policy(known, policy), lessons)
        named = [lesson for lesson in all_lessons() if lesson.name in names]
        is_sound = verify(named or own or all_lessons(), times, partial(print, flush=True))
    return 0 if is_sound else 1


def _named_policy(course: Path | None) -> Policy | None:
    """For a command on a grading folder, which otherwise keeps the course file that it has."""
    return read_policy(course) if course else None


def _policy(course: Path | None) -> Policy:
    if course or DEFAULT_FILE.exists():
        return read_policy(course or DEFAULT_FILE)
    return Policy()


def _require_sound_lessons(policy: Policy) -> None:
    from autograder.course.own_lessons import installed
    from autograder.verify import verify

    with installed(policy.own_folders) as own:
        names = lessons_set(with_policy(load_course(describe_course()), policy))
        for lesson in own:
            if lesson.name not in names:
                say(f"{lesson.name} is left out: the course file lists other lessons only.")
        if not verify([lesson for lesson in own if lesson.name in names], 1, print):
            raise GradingError("nothing was released, since a lesson of your own has a fault")


def _write_sample_class(folder: Path) -> None:
    from autograder.course.sample_class import STUDENTS, write_sample_class

    write_sample_class(folder)
    print(f"Wrote {', '.join(STUDENTS)} to {folder}.")


def _is_sample_class(path: Path) -> bool:
    from autograder.course.sample_class import is_sample_class

    return is_sample_class(path)


def _first_lessons(policy: Policy) -> list[str]:
    """Lessons 00 to 05, or the first six of ours that the course file lists."""
    names = list(load_course(describe_course()))
    listed = [name for name in names if any(is_lesson_called(name, x) for x in policy.lessons)]
    return (listed or names)[:_TRIAL_LESSONS]


def _graded_folder(named: Path | None) -> Path:
    for out in [named] if named else [GRADES, SAMPLE_GRADES]:
        if Folder(out).graded:
            return out
    raise GradingError(f"nothing has been graded into {named or GRADES}")
