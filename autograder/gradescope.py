"""The autograder that Gradescope runs. `course.gradescope` builds the zip file that holds it."""

import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autograder.errors import LessonAbsent
from autograder.grading import Options, grade
from autograder.policy.applying import students_called
from autograder.policy.file import DEFAULT_FILE, Policy, read_policy
from autograder.results.lms.gradescope import as_gradescope, refusal
from autograder.store.records import Person, Student


def run_autograder(root: Path, lessons: Sequence[str]) -> None:
    """Grade root/submission into root/results/results.json.

    A fault of ours writes no file, so that Gradescope reports a failed autograder and not a zero.
    """
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "in").mkdir()
        (Path(scratch) / "in" / "student").symlink_to((root / "submission").resolve())
        about = root / "submission_metadata.json"
        metadata = json.loads(about.read_bytes()) if about.exists() else {}
        options = Options(
            lessons=lessons,
            layout="folders",
            policy=_policy(root / "source" / DEFAULT_FILE, metadata.get("users", [])),
            handed_in=metadata.get("created_at", ""),
        )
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
    run_autograder(Path(sys.argv[1]), sys.argv[2:])
