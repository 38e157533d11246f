"""Checks that a lesson's two files agree, and gives the cells that its learners get."""

import re

from dp_lessons import sources
from dp_lessons.exercises import Lesson
from dp_lessons.sources import Role, SourceCell, SourceError


def learners_cells(lesson: Lesson) -> list[SourceCell]:
    """Raises `SourceError` for anything that would otherwise go unnoticed."""
    path = sources.source_path(lesson.stem)
    cells = sources.read_cells(path)
    _require_sound_exercises(lesson)
    ids = [item.id for item in lesson.exercises]

    public = [cell for cell in cells if not cell.role.is_secret]
    found = [(str(cell.role), cell.exercise) for cell in public if cell.exercise]
    expected = [(role, id) for id in ids for role in ("task", "answer")]
    if found != expected:
        raise SourceError(
            f"{path.name} must have a task cell and then an answer cell for each exercise, in the "
            f"order of its LESSON. Expected {expected}, found {found}"
        )
    for cell in cells:
        if cell.role.is_secret and cell.exercise not in ids:
            raise SourceError(f"{path.name} has an answer to {cell.exercise}, which is no exercise")
    answered = {cell.exercise for cell in cells if cell.role == Role.REFERENCE}
    for item in lesson.exercises:
        if item.kind != "written" and item.id not in answered:
            raise SourceError(f'there is no cell with the header reference="{item.id}"')
        sources.known_answers(item.id)  # raises if an edit does not apply
    return public


def references(lesson: Lesson) -> dict[str, str]:
    """By exercise. A written answer need not have one."""
    cells = sources.read_cells(sources.source_path(lesson.stem))
    return {c.exercise: c.source for c in cells if c.role == Role.REFERENCE and c.exercise}


def _require_sound_exercises(lesson: Lesson) -> None:
    ids = [item.id for item in lesson.exercises]
    for item in lesson.exercises:
        if ids.count(item.id) > 1 or not re.fullmatch(rf"{lesson.slug}/[\w-]+", item.id):
            raise SourceError(f'{item.id}: an id must be new, and look like "{lesson.slug}/name"')
        if item.points <= 0:
            raise SourceError(f"{item.id}: an exercise needs points")
        if isinstance(item.hints, str):
            raise SourceError(f"{item.id}: hints are a tuple, so a single one needs a comma")
    if all(item.kind == "written" for item in lesson.exercises):
        raise SourceError(f"{lesson.name} needs an exercise with a check")
