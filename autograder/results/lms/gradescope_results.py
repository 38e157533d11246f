"""One student's results in the form that Gradescope reads."""

from typing import Any

from autograder.results.compute import Results
from autograder.status import MarkStatus
from autograder.store.facts import number

_FORMATS = {"output_format": "text", "test_output_format": "text", "stdout_visibility": "hidden"}


def as_gradescope(results: Results) -> dict[str, Any]:
    (sheet,) = results.sheets
    notes = [note for lesson in sheet.lessons.values() for note in lesson.work.notes]
    tests = []
    for _, lesson, score in results.scores():
        name = f"{lesson.lesson.title}: {score.exercise.title}"
        weight = lesson.lesson.rules.weight
        if score.exercise.written:
            more = number(score.exercise.points * weight)
            notes.append(f"{name} is marked by hand, for {more} more points.")
            continue
        tests.append(
            {
                "name": name,
                "score": round(score.points * weight, 4),
                "max_score": score.exercise.points * weight,
                "status": "passed" if score.status == MarkStatus.PASSED else "failed",
                "output": "\n".join(score.remarks),
                "visibility": "visible",
            }
        )
    for lesson in sheet.lessons.values():
        if lesson.work.is_held:
            would_earn = number(sum(score.by_the_checks or 0 for score in lesson.scores))
            notes.append(
                f"{lesson.lesson.title} earns nothing here, because its code could forge a mark: "
                f"{'; '.join(map(str, lesson.work.suspicions))}. The checks gave {would_earn}. "
                "Upload it without that code, or ask your instructor to enter the score."
            )
        for score in (score for score in lesson.scores if score.is_unsure):
            notes.append(f"{score.exercise.title} has no mark yet. {score.mark.attention}")
        if lesson.penalty:
            lost = round(lesson.penalty * lesson.lesson.rules.weight, 4)
            late = {"name": f"{lesson.lesson.title}: late penalty", "output": lesson.timing}
            tests.append(late | {"score": -lost, "max_score": 0, "status": "failed"})
        elif lesson.late.due and lesson.work.file:
            notes.append(
                lesson.timing or "Gradescope gave no hand-in time, so there is no penalty."
            )
    scored = {"tests": tests} if tests else {"score": 0}
    return {"output": "\n".join(notes + sheet.student.feedback_notes), **_FORMATS, **scored}


def refusal(cause: str) -> dict[str, Any]:
    return {"output": f"Nothing was marked: {cause}.", **_FORMATS, "score": 0}
