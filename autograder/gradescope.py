"""The autograder that Gradescope runs. `course.gradescope` builds the zip file that holds it."""

import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from autograder.errors import LessonAbsent
from autograder.grading import Options, grade
from autograder.results.lms.gradescope import as_gradescope, refusal


def run_autograder(root: Path, lessons: Sequence[str]) -> None:
    """Grade root/submission into root/results/results.json.

    A fault of ours writes no file, so that Gradescope reports a failed autograder and not a zero.
    """
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "in").mkdir()
        (Path(scratch) / "in" / "student").symlink_to((root / "submission").resolve())
        options = Options(lessons=lessons, layout="folders")
        try:
            results = grade(Path(scratch) / "in", Path(scratch) / "out", options)
        except LessonAbsent as absent:
            outcome = refusal(
                f"this assignment is {absent.lesson}. Your upload holds {absent.held}"
            )
        else:
            if faults := [
                s.attention for _, _, s in results.scores() if s.status == "grader_error"
            ]:
                sys.exit(faults[0])
            outcome = as_gradescope(results)
    (root / "results").mkdir(exist_ok=True)
    (root / "results" / "results.json").write_text(json.dumps(outcome, indent=1))


if __name__ == "__main__":
    run_autograder(Path(sys.argv[1]), sys.argv[2:])
