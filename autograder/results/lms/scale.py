"""Numbers as an LMS's files write them."""

import re

from autograder.results.scores import LessonScore


def as_number(text: str) -> float | None:
    found = re.fullmatch(r"-?\d+([.,]\d+)?", text.strip())
    return float(found[0].replace(",", ".")) if found else None


def scaled(score: LessonScore, maximum: float) -> float:
    return round(score.points / score.lesson.points * maximum, 2)
