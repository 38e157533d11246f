"""One student's results in the form that Gradescope reads."""

from typing import Any

from autograder.results.scores import Results

_FORMATS = {"output_format": "text", "test_output_format": "text", "stdout_visibility": "hidden"}


def as_gradescope(results: Results) -> dict[str, Any]:
    (sheet,) = results.sheets
    notes = [note for lesson in sheet.lessons.values() for note in lesson.work.notes]
    tests = []
    for _, lesson, score in results.scores():
        name = f"{lesson.lesson.title}: {score.exercise.title}"
        if score.exercise.written:
            notes.append(f"{name} is marked by hand, for {score.exercise.points} more points.")
            continue
        tests.append(
            {
                "name": name,
                "score": score.points,
                "max_score": score.exercise.points,
                "status": "passed" if score.status == "passed" else "failed",
                "output": "\n".join(score.remarks),
                "visibility": "visible",
            }
        )
    scored = {"tests": tests} if tests else {"score": 0}
    return {"output": "\n".join(notes + sheet.student.told), **_FORMATS, **scored}


def refusal(cause: str) -> dict[str, Any]:
    return {"output": f"Nothing was marked: {cause}.", **_FORMATS, "score": 0}
