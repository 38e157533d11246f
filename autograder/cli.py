"""The `dp-grade` command. Each subcommand imports only what it needs: nbgrader is slow to load."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from autograder.errors import GradingError
from autograder.grading import Options, grade, report, say
from autograder.records import Folder
from autograder.results import Results
from autograder.sandbox.jobs import Limits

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

    def lessons(sub: argparse.ArgumentParser) -> None:
        about = "a lesson's name or number; may be repeated (default: those handed in)"
        sub.add_argument("--lesson", action="append", default=[], help=about)

    sub = command("release", _release, Path("build/nbgrader"))
    bundle = Path("dist/student-bundle.zip")
    sub.add_argument("--bundle", type=_path, default=bundle, help="default: %(default)s")
    command("sample-class", _sample_class, SAMPLE_CLASS)

    sub = command("grade", _grade, None)
    sub.add_argument(
        "path", nargs="?", type=_path, help=f"a folder or zip (default: {SUBMISSIONS})"
    )
    sub.add_argument("--roster", type=_path, help="a CSV file with names and ids")
    lessons(sub)
    for flag, default, about in (
        ("--timeout", Limits.seconds, "seconds for an answer's code, and again for its checks"),
        ("--memory", Limits.megabytes, "megabytes for each exercise"),
    ):
        sub.add_argument(
            flag, type=_positive, default=default, help=f"{about} (default: {default})"
        )
    sub.add_argument("--jobs", type=_positive, help="exercises at a time (default: one a core)")
    sub.add_argument("--fresh", action="store_true", help="run unchanged answers again too")

    sub = command("formgrader", _formgrader, None)
    sub.add_argument("jupyter", nargs="*", help="options for Jupyter, after --")
    command("report", _report, None)
    lessons(command("gradescope", _gradescope, Path("dist/gradescope.zip")))
    return parser


def _path(text: str) -> Path:
    return Path(text).expanduser()  # make passes SUBMISSIONS=~/x on as it is


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _release(args: argparse.Namespace) -> None:
    """Build the nbgrader course folder and the student bundle."""
    from autograder.course.bundle import build_bundle
    from autograder.release import build_release
    from dp_lessons.lessons import all_lessons

    build_release(args.out, all_lessons())
    build_bundle(args.bundle)
    print(f"Hand out {args.bundle}. The nbgrader course, which holds the answers, is {args.out}.")


def _sample_class(args: argparse.Namespace) -> None:
    """Write made-up submissions to try the grader on."""
    from autograder.sample_class import STUDENTS, write_sample_class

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
    results = grade(path, out, options)
    print(f"Ran {results.ran} answers. Blank ones, and ones run before, need no run.")
    return _summarise(results, out)


def _formgrader(args: argparse.Namespace) -> int:
    """Open the gradebook in Formgrader, for manual marks and comments."""
    from autograder.formgrader import serve

    out = _graded_folder(args.out)
    status = serve(out, args.jupyter)
    return _summarise(report(out), out) or status


def _report(args: argparse.Namespace) -> int:
    """Write the results again, with the gradebook's manual marks."""
    out = _graded_folder(args.out)
    return _summarise(report(out), out)


def _gradescope(args: argparse.Namespace) -> None:
    """Build an autograder zip for Gradescope."""
    from autograder.catalogue import describe_course, load_course, select_lessons
    from autograder.gradescope import build_autograder

    build_autograder(args.out, select_lessons(load_course(describe_course()), args.lesson))
    print(f"Wrote {args.out}.")


def _graded_folder(named: Path | None) -> Path:
    for out in [named] if named else [GRADES, SAMPLE_GRADES]:
        if Folder(out).graded:
            return out
    raise GradingError(f"nothing has been graded into {named or GRADES}")


def _summarise(results: Results, out: Path) -> int:
    names = ", ".join(lesson.name[:2] for lesson in results.lessons)
    print(f"Students: {len(results.sheets)}. Lessons: {names}. Marks: {out / 'grades.csv'}")
    print(f"Needing a person: {len(results.todo())}. See {out / 'report.html'}")
    faults = sum(score.status == "grader_error" for _, _, score in results.scores())
    if faults:
        print(
            f"The grader itself failed on {faults} exercises: they have no mark.", file=sys.stderr
        )
    return 1 if faults else 0
