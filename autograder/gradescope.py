"""The autograder that Gradescope runs. `course.gradescope` builds the zip file that holds it."""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from autograder.config import Options
from autograder.errors import LessonAbsent
from autograder.grading import grade
from autograder.policy.applying import students_called
from autograder.policy.file import DEFAULT_FILE, Policy, read_policy
from autograder.results.lms.gradescope_results import as_gradescope, refusal
from autograder.sandbox.jobs import Limits
from autograder.status import MarkStatus
from autograder.store.facts import Person, Student

DEFAULT_MINUTES = 10  # Gradescope's own. Past that time, the whole submission gets 0.
_MARGIN = 0.1  # of that time, to start and to write the results
# A cell's share of that time. On Gradescope's half a core, an endless loop takes twice as long.
_CELL_SHARE = 0.075


def run_autograder(root: Path, lessons: Sequence[str], minutes: float = DEFAULT_MINUTES) -> None:
    """Grade root/submission into root/results/results.json, within Gradescope's limits.

    A fault of ours writes no file, so that Gradescope reports a failed autograder and not a zero.
    """
    about = root / "submission_metadata.json"
    metadata = json.loads(about.read_bytes()) if about.exists() else {}
    seconds = 60 * minutes
    options = Options(
        lessons=lessons,
        limits=Limits(seconds=min(Limits.seconds, _CELL_SHARE * seconds)),
        layout="folders",
        policy=_policy(root / "source" / DEFAULT_FILE, metadata.get("users", [])),
        may_run_unconfined=lambda: True,  # the container holds only this upload, and is discarded
        handed_in=metadata.get("created_at", ""),
        due=_extension(metadata),
        deadline=time.monotonic() + (1 - _MARGIN) * seconds,
        fit_memory=True,
    )
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "in").mkdir()
        (Path(scratch) / "in" / "student").symlink_to((root / "submission").resolve())
        try:
            results = grade(Path(scratch) / "in", Path(scratch) / "out", options).results
        except LessonAbsent as absent:
            outcome = refusal(
                f"this assignment is {absent.lesson}. Your upload holds {absent.held}"
            )
        else:
            for _, _, score in results.scores():
                if score.status == MarkStatus.GRADER_ERROR:
                    sys.exit(score.mark.attention)
            outcome = as_gradescope(results)
    (root / "results").mkdir(exist_ok=True)
    (root / "results" / "results.json").write_text(json.dumps(outcome, indent=1))


def _extension(metadata: dict[str, Any]) -> str:
    """The latest due time that Gradescope has granted one of the uploaders, if it has."""
    usual = (metadata.get("assignment") or {}).get("due_date")
    own = [(user.get("assignment") or {}).get("due_date") for user in metadata.get("users", [])]
    times = [datetime.fromisoformat(written) for written in own if written]
    granted = [each for each in times if not usual or each > datetime.fromisoformat(usual)]
    return max(granted).isoformat() if granted else ""


def _policy(path: Path, users: list[dict[str, Any]]) -> Policy:
    """With the latest extension that any of the uploaders has, under the name "student"."""
    policy = read_policy(path) if path.exists() else Policy()
    people = [
        Student("", Person(*(str(user.get(key) or "") for key in ("name", "sid", "", "email"))))
        for user in users
    ]
    lessons = {}
    for key, lesson in policy.lessons.items():
        theirs = [
            policy.in_utc(moment, key)
            for word, moment in lesson.extensions.items()
            if students_called(word, people)
        ]
        extensions = {"student": max(theirs)} if theirs else {}
        lessons[key] = lesson.model_copy(update={"extensions": extensions})
    return policy.model_copy(update={"lessons": lessons, "extra_lessons": []})  # they are built in


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--minutes", type=float, default=DEFAULT_MINUTES)
    parser.add_argument("root", type=Path)
    parser.add_argument("lessons", nargs="*")
    args = parser.parse_args()
    run_autograder(args.root, args.lessons, args.minutes)
