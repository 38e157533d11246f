"""The `dp-grade` command. Each subcommand imports only what it needs: nbgrader is slow to load."""

import argparse
import contextlib
import json
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from autograder import upkeep
from autograder.catalogue import LessonInfo, describe_course, load_course, select_lessons
from autograder.config import Options
from autograder.errors import GradingError
from autograder.gradescope import DEFAULT_MINUTES
from autograder.grading import grade, report
from autograder.intake.layout import LAYOUTS
from autograder.opened import say
from autograder.policy.applying import lessons_set, with_policy
from autograder.policy.file import DEFAULT_FILE, Policy, read_policy
from autograder.policy.stored import last_used
from autograder.results.compute import Facts, Results, compute_results
from autograder.sandbox.jobs import Limits
from autograder.store.folder import Folder
from autograder.store.gradebook import Gradebook
from autograder.terminal import show_batch, summarise

SUBMISSIONS, GRADES = Path("submissions"), Path("grades")
SAMPLE_CLASS, SAMPLE_GRADES = Path("build/sample-class"), Path("build/sample-grades")
_TRIAL_LESSONS = 6


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 done, 1 done but with a fault of the grader's, 2 refused, 130 interrupted."""
    args = _parser().parse_args(argv)
    try:
        return int(args.handler(args) or 0)
    except (GradingError, OSError) as error:
        say(f"dp-grade: {error}")
        return 2
    except KeyboardInterrupt:
        say("Interrupted. Run the same command again to carry on.")
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dp-grade", description="Release and grade the course.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(
        name: str, handler: Callable[[argparse.Namespace], int | None], out: Path | None
    ) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=handler.__doc__, description=handler.__doc__)
        sub.add_argument("--out", type=_path, default=out, help=f"default: {out or GRADES}")
        sub.set_defaults(handler=handler)
        return sub

    def lessons(sub: argparse.ArgumentParser, default: str = "those handed in") -> None:
        about = f"a lesson's name or number; may be repeated (default: {default})"
        sub.add_argument("--lesson", action="append", default=[], help=about)

    def course(sub: argparse.ArgumentParser) -> argparse.ArgumentParser:
        about = f"the term's rules (default: {DEFAULT_FILE}, if there is one)"
        sub.add_argument("--course", type=_path, metavar="FILE", help=about)
        return sub

    sub = course(command("release", _release, Path("build/nbgrader")))
    bundle = Path("dist/student-bundle.zip")
    sub.add_argument("--bundle", type=_path, default=bundle, help="default: %(default)s")
    command("sample-class", _sample_class, SAMPLE_CLASS)

    sub = course(command("grade", _grade, None))
    sub.add_argument(
        "path", nargs="?", type=_path, help=f"a folder or zip (default: {SUBMISSIONS})"
    )
    sub.add_argument("--roster", type=_path, help="a CSV or .xlsx file with names and ids")
    lessons(sub)
    for flag, default, about in (
        ("--timeout", Limits.seconds, "seconds for each cell and each check"),
        ("--memory", Limits.megabytes, "megabytes for each notebook"),
    ):
        sub.add_argument(
            flag, type=_positive, default=default, help=f"{about} (default: {default})"
        )
    about = "notebooks at a time, if there is free memory for them (default: one a core)"
    sub.add_argument("--jobs", type=_positive, help=about)
    about = "grade even if this machine cannot confine the students' code"
    sub.add_argument("--unconfined", action="store_true", help=about)
    sub.add_argument("--fresh", action="store_true", help="run unchanged notebooks again too")
    layouts = "; ".join(f"{name}: {about}" for name, about in LAYOUTS.items())
    sub.add_argument("--layout", choices=LAYOUTS, metavar="NAME", help=layouts)
    about = "let absent, blank and unreadable files replace earlier work"
    sub.add_argument("--replace", action="store_true", help=about)
    sub.add_argument("--assignment", help="the Canvas assignment's name or id, for the upload")

    sub = course(command("formgrader", _formgrader, None))
    sub.add_argument("jupyter", nargs="*", help="options for Jupyter, after --")
    course(command("report", _report, None))
    forget, settle = command("forget", _forget, None), command("settle", _settle, None)
    release_marks = command("release-marks", _release_marks, None)
    for sub in (forget, settle, release_marks):
        lessons(sub, "all")
        about = "a student's name in the results, or their id; may be repeated"
        sub.add_argument("--student", action="append", default=[], help=about)
    release_marks.add_argument("--undo", action="store_true", help="hold the marks again")
    forget.add_argument("--undo", action="store_true", help="bring back what was forgotten")
    settle.add_argument("items", nargs="*", metavar="ITEM", help="codes from the report")
    settle.add_argument("--all", action="store_true", help="everything on the list")
    command("restore", _restore, None)
    sub = course(command("gradescope", _gradescope, Path("dist/gradescope.zip")))
    lessons(sub)
    about = "the autograder's time limit in Gradescope (default: %(default)s)"
    sub.add_argument("--minutes", type=_positive, default=DEFAULT_MINUTES, help=about)

    sub = course(command("new-lesson", _new_lesson, Path("my_lessons")))
    sub.add_argument("name", type=_path, help="such as counting, or 52_counting")
    sub = course(commands.add_parser("verify", help=_verify.__doc__, description=_verify.__doc__))
    sub.set_defaults(handler=_verify)
    sub.add_argument("folders", nargs="*", type=_path, help="of lessons (default: the course's)")
    lessons(sub, "your own, or all if you have none")
    sub.add_argument("--times", type=_positive, default=1, help="repeat the visible checks")
    return parser


def _path(text: str) -> Path:
    return Path(text).expanduser()  # make passes SUBMISSIONS=~/x on as it is


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _named_policy(args: argparse.Namespace) -> Policy | None:
    """For a command on an output folder, which otherwise keeps the course file that it has."""
    return read_policy(args.course) if args.course else None


def _policy(args: argparse.Namespace) -> Policy:
    path = args.course or DEFAULT_FILE
    return read_policy(path) if args.course or path.exists() else Policy()


def _release(args: argparse.Namespace) -> None:
    """Build the nbgrader course folder and the student bundle."""
    from autograder.release import release

    policy = _policy(args)
    if policy.own_folders:
        _require_sound_lessons(policy)
    release(args.out, args.bundle, policy)
    print(f"Hand out {args.bundle}. The nbgrader course, which holds the answers, is {args.out}.")


def _require_sound_lessons(policy: Policy) -> None:
    from autograder.course.own_lessons import installed
    from autograder.verify import verify

    with installed(policy.own_folders) as own:
        names = lessons_set(with_policy(load_course(describe_course()), policy))
        for lesson in (lesson for lesson in own if lesson.name not in names):
            say(f"{lesson.name} is left out: the course file lists other lessons only.")
        if not verify([lesson for lesson in own if lesson.name in names], 1, print):
            raise GradingError("nothing was released, since a lesson of your own has a fault")


def _sample_class(args: argparse.Namespace) -> None:
    """Write made-up submissions to try the grader on."""
    from autograder.course.sample_class import STUDENTS, write_sample_class

    write_sample_class(args.out)
    print(f"Wrote {', '.join(STUDENTS)} to {args.out}.")


def _grade(args: argparse.Namespace) -> int:
    """Mark submissions, and write tables, upload files, feedback and a report."""
    path, out, lessons = args.path or SUBMISSIONS, args.out or GRADES, args.lesson
    policy = _named_policy(args)
    is_a_trial = args.path is None and not path.exists()
    if is_a_trial:
        # Made-up students must never land among real marks, whatever --out says.
        path, out = SAMPLE_CLASS, SAMPLE_GRADES
        say(f"There is no {SUBMISSIONS}/ folder, so the sample class is graded, into {out}.")
        _sample_class(argparse.Namespace(out=path))
        lessons = lessons or _first_lessons(_policy(args))
    options = Options(
        roster=args.roster,
        lessons=lessons,
        limits=Limits(float(args.timeout), args.memory),
        workers=args.jobs,
        fresh=args.fresh,
        layout=args.layout,
        replace=args.replace,
        assignment=args.assignment,
        policy=policy,
        may_run_unconfined=lambda: args.unconfined or _is_sample_class(path),
    )
    publication = grade(path, out, options)
    show_batch(publication)
    status = summarise(publication, out)
    if is_a_trial and not args.lesson:
        print(
            f"Only the first lessons were graded. For all of them, which takes a few minutes, run "
            f"`make grade SUBMISSIONS={path} OUT={out}`."
        )
    return status


def _first_lessons(policy: Policy) -> list[str]:
    """Lessons 00 to 05, or the first six of ours that the course file lists."""
    course = load_course(describe_course())
    listed = [name for name in course if _is_listed(course[name], policy)]
    return (listed or list(course))[:_TRIAL_LESSONS]


def _is_listed(lesson: LessonInfo, policy: Policy) -> bool:
    return any(lesson.is_called(word) for word in policy.lessons)


def _is_sample_class(path: Path) -> bool:
    from autograder.course.sample_class import is_sample_class

    return is_sample_class(path)


def _formgrader(args: argparse.Namespace) -> int:
    """Open the gradebook in Formgrader, for manual marks and comments."""
    from autograder.formgrader.server import serve

    out = _graded_folder(args.out)
    publication = report(out, _named_policy(args))
    summarise(publication, out)
    course, folder = publication.results.facts.course, Folder(out.resolve(), say)

    def current_results() -> Results:
        with contextlib.closing(Gradebook(folder.root / "gradebook.db")) as gradebook:
            return compute_results(Facts(course, *folder.load(), gradebook.manual_marks()))

    serve(out, current_results, args.jupyter)
    return summarise(report(out), out)


def _report(args: argparse.Namespace) -> int:
    """Write the results again, with the gradebook's manual marks."""
    out = _graded_folder(args.out)
    return summarise(report(out, _named_policy(args)), out)


def _forget(args: argparse.Namespace) -> int:
    """Take a lesson, a student, or one student's lesson out of the results."""
    out = _graded_folder(args.out)
    results = upkeep.forget(out, args.lesson, args.student, args.undo)
    print("Brought back." if args.undo else "Forgotten. Add --undo to the command to go back.")
    return summarise(results, out)


def _settle(args: argparse.Namespace) -> int:
    """Take falls and other items that you have dealt with off the report."""
    if not (args.items or args.lesson or args.student or args.all):
        raise GradingError(
            "say what to settle: codes from the report, --lesson, --student or --all"
        )
    out = _graded_folder(args.out)
    return summarise(upkeep.settle(out, args.items, args.lesson, args.student), out)


def _release_marks(args: argparse.Namespace) -> int:
    """Let the marks of a held notebook count, once you have read its code."""
    if not args.student:
        raise GradingError("say whose marks to release, with --student")
    out = _graded_folder(args.out)
    return summarise(upkeep.release_marks(out, args.student, args.lesson, args.undo), out)


def _restore(args: argparse.Namespace) -> int:
    """Replace a damaged gradebook with the copy that the last command made."""
    out = _graded_folder(args.out)
    return summarise(upkeep.restore(out), out)


def _gradescope(args: argparse.Namespace) -> None:
    """Build an autograder zip for Gradescope."""
    from autograder.course.gradescope import build_autograder
    from autograder.course.own_lessons import installed

    policy = _policy(args)
    with installed(policy.own_folders):
        course = with_policy(load_course(describe_course()), policy)
        names = lessons_set(course, args.lesson) if args.lesson else []
        build_autograder(args.out, names, policy.text, args.minutes)
    print(f"Wrote {args.out}.")


def _new_lesson(args: argparse.Namespace) -> None:
    """Write a working lesson of your own, to edit."""
    from autograder.course.own_lessons import scaffold

    # A new course.toml beside the term's own course file would split the rules between two.
    file = args.course or last_used(Folder(GRADES)).path or DEFAULT_FILE
    policy = read_policy(file) if file.exists() else None
    home = args.name.parent if len(args.name.parts) > 1 else args.out
    folder = scaffold(args.name.name, home)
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


def _verify(args: argparse.Namespace) -> int:
    """Show that each starter fails its checks, and that each reference passes."""
    from autograder.course.own_lessons import installed
    from autograder.verify import verify
    from dp_lessons.lessons import all_lessons

    policy = _policy(args)
    with installed(args.folders or policy.own_folders) as own:
        course = load_course(describe_course())
        names = select_lessons(course if args.folders else with_policy(course, policy), args.lesson)
        lessons = [lesson for lesson in all_lessons() if lesson.name in names]
        return not verify(lessons or own or all_lessons(), args.times, partial(print, flush=True))


def _graded_folder(named: Path | None) -> Path:
    for out in [named] if named else [GRADES, SAMPLE_GRADES]:
        if Folder(out).graded:
            return out
    raise GradingError(f"nothing has been graded into {named or GRADES}")
