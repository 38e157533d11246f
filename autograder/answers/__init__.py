"""Known wrong answers and differently written right ones, by which the checks are tested.

Each lesson's module has `ANSWERS`, from exercise id to a list made with `wrong` and `right`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from textwrap import dedent

from dp_lessons.exercises.texts import lesson_stem
from dp_lessons.lessons import exercise

Edits = Mapping[str, str]


@dataclass(frozen=True)
class KnownAnswer:
    """`mistake` is the label that the check must give a wrong answer, if it has one for it."""

    name: str
    text: str | Edits  # a whole answer cell, or replacements to make in the reference or starter
    from_starter: bool
    right: bool
    mistake: str | None = None
    source: str = ""  # filled in by `known_answers`


def wrong(name: str, mistake: str | None, text: str | Edits, starter: bool = False) -> KnownAnswer:
    return KnownAnswer(name, text, starter, right=False, mistake=mistake)


def right(name: str, text: str | Edits, starter: bool = False) -> KnownAnswer:
    return KnownAnswer(name, text, starter, right=True)


def known_answers(exercise_id: str) -> list[KnownAnswer]:
    """The first wrong answer is the most tempting one."""
    drafts = import_module(f"{__name__}.{lesson_stem(exercise_id)}").ANSWERS.get(exercise_id, [])
    return [replace(draft, source=_source(exercise_id, draft)) for draft in drafts]


def _source(exercise_id: str, draft: KnownAnswer) -> str:
    if isinstance(draft.text, str):
        return dedent(draft.text).strip()
    item = exercise(exercise_id)
    source = item.starter if draft.from_starter else item.reference()
    for old, new in draft.text.items():
        if old not in source:
            raise ValueError(f"{exercise_id}, {draft.name!r}: there is no {old!r} to replace")
        source = source.replace(old, new)
    return source
