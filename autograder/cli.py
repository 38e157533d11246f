"""The `dp-grade` command. Each subcommand imports only what it needs: nbgrader is slow to load."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from autograder import upkeep
from autograder.catalogue import describe_course, load_course, select_lessons
from autograder.errors import GradingError
from autograder.grading import Options, grade, report
from autograder.intake.layout import LAYOUTS
from autograder.opened import say
from autograder.policy.applying import lessons_set, with_policy
from autograder.policy.file import DEFAULT_FILE, Policy, read_policy
from autograder.results import Results
from autograder.sandbox.jobs import Limits
from autograder.store.folder import Folder

SUBMISSIONS, GRADES = Path("submissions"), Path("grades")
SAMPLE_CLASS, SAMPLE_GRADES = Path("build/sample-class"), Path("build/sample-grades")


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
    sub.add_argument("--jobs", type=_positive, help="notebooks at a time (default: one a core)")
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
    for sub in (forget, settle):
        lessons(sub, "all")
        sub.add_argument("--student", action="append", default=[], help="may be repeated")
    forget.add_argument("--undo", action="store_true", help="bring back what was forgotten")
    settle.add_argument("items", nargs="*", metavar="ITEM", help="codes from the report")
    settle.add_argument("--all", action="store_true", help="everything on the list")
    command("restore", _restore, None)
    lessons(course(command("gradescope", _gradescope, Path("dist/gradescope.zip"))))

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


def _policy(args: argparse.Namespace) -> Policy | None:
    path = args.course or DEFAULT_FILE
    return read_policy(path) if args.course or path.exists() else None


def _release(args: argparse.Namespace) -> None:
    """Build the nbgrader course folder and the student bundle."""
    from autograder.release import release

    policy = _policy(args) or Policy()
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
    path, out = args.path or SUBMISSIONS, args.out or GRADES
    if args.path is None and not path.exists():
        # Made-up students must never land among real marks, whatever --out says.
        path, out = SAMPLE_CLASS, SAMPLE_GRADES
        say(f"There is no {SUBMISSIONS}/ folder, so the sample class is graded, into {out}.")
        _sample_class(argparse.Namespace(out=path))
    limits = Limits(float(args.timeout), args.memory)
    options = Options(args.roster, args.lesson, limits, args.jobs, args.fresh)
    options = replace(options, layout=args.layout, replace=args.replace, assignment=args.assignment)
    results = grade(path, out, replace(options, policy=_policy(args)))
    print(f"Ran {results.ran} notebooks. Blank ones, and ones run before, need no run.")
    for sheet, marks in results.lowered(results.term.runs):
        _show(f"Lowered for {sheet.student.key}: {marks}.")
    for sheet in (s for s in results.sheets if s.student.seen_in == results.term.runs):
        for text in sheet.student.told:
            _show(f"{sheet.student.key}: {text}")
    for note in results.term.notes:
        _show(note)
    return _summarise(results, out)


def _formgrader(args: argparse.Namespace) -> int:
    """Open the gradebook in Formgrader, for manual marks and comments."""
    from autograder.results.formgrader import serve

    out = _graded_folder(args.out)
    report(
        out, _policy(args)
    )  # refuses a damaged gradebook, and brings Formgrader's settings up to date
    status = serve(out, args.jupyter)
    return _summarise(report(out), out) or status


def _report(args: argparse.Namespace) -> int:
    """Write the results again, with the gradebook's manual marks."""
    out = _graded_folder(args.out)
    return _summarise(report(out, _policy(args)), out)


def _forget(args: argparse.Namespace) -> int:
    """Take a lesson, a student, or one student's lesson out of the results."""
    out = _graded_folder(args.out)
    results = upkeep.forget(out, args.lesson, args.student, args.undo)
    print("Brought back." if args.undo else "Forgotten. Add --undo to the command to go back.")
    return _summarise(results, out)


def _settle(args: argparse.Namespace) -> int:
    """Take items that you have dealt with off the report's "Needs a person"."""
    if not (args.items or args.lesson or args.student or args.all):
        raise GradingError(
            "say what to settle: codes from the report, --lesson, --student or --all"
        )
    out = _graded_folder(args.out)
    return _summarise(upkeep.settle(out, args.items, args.lesson, args.student), out)


def _restore(args: argparse.Namespace) -> int:
    """Replace a damaged gradebook with the copy that the last command made."""
    out = _graded_folder(args.out)
    return _summarise(upkeep.restore(out), out)


def _gradescope(args: argparse.Namespace) -> None:
    """Build an autograder zip for Gradescope."""
    from autograder.course.gradescope import build_autograder
    from autograder.course.own_lessons import installed

    policy = _policy(args) or Policy()
    with installed(policy.own_folders):
        course = with_policy(load_course(describe_course()), policy)
        names = lessons_set(course, args.lesson) if args.lesson else []
        build_autograder(args.out, names, policy.text)
    print(f"Wrote {args.out}.")


def _new_lesson(args: argparse.Namespace) -> None:
    """Write a working lesson of your own, to edit."""
    from autograder.course.own_lessons import scaffold

    file = args.course or DEFAULT_FILE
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

    policy = _policy(args) or Policy()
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


def _show(text: str) -> None:
    """Names of students and files may hold characters that a terminal would obey."""
    print("".join(character if character.isprintable() else " " for character in text))


def _summarise(results: Results, out: Path) -> int:
    for note in (*results.policy_notes, *results.upload_notes):
        _show(note)
    for name, count in sorted(results.uncounted.items()):
        print(
            f"{name} does not count, since only {count} of the class handed it in. To make it "
            f"count, grade it with --lesson {name[:2]}."
        )
    names = ", ".join(lesson.name[:2] for lesson in results.lessons) or "none"
    print(f"Students: {len(results.sheets)}. Lessons: {names}. Marks: {out / 'grades.csv'}")
    print(f"Needing a person: {len(results.todo())}. See {out / 'report.html'}")
    faults = sum(score.status == "grader_error" for _, _, score in results.scores())
    if faults:
        print(
            f"The grader itself failed on {faults} exercises: they have no mark.", file=sys.stderr
        )
    return 1 if faults else 0
