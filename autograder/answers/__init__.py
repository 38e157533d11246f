"""Known wrong answers and differently written right ones, by which the checks are tested.

Each lesson's module has `ANSWERS`, from exercise id to a list made with `wrong` and `right`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from textwrap import dedent

from dp_lessons.exercises.texts import lesson_stem
from dp_lessons.lessons import exercise

Edits = Mapping[str, str]


@dataclass(frozen=True)
class KnownAnswer:
    """`mistake` is the label that the check must give a wrong answer, if it has one for it."""

    name: str
    source: str
    right: bool
    mistake: str | None


@dataclass(frozen=True)
class Draft:
    """A whole answer cell, or replacements to make in the reference or the starter."""

    name: str
    text: str | Edits
    from_starter: bool
    right: bool
    mistake: str | None = None


def wrong(name: str, mistake: str | None, text: str | Edits, starter: bool = False) -> Draft:
    return Draft(name, text, starter, right=False, mistake=mistake)


def right(name: str, text: str | Edits, starter: bool = False) -> Draft:
    return Draft(name, text, starter, right=True)


def known_answers(exercise_id: str) -> list[KnownAnswer]:
    """The first wrong answer is the most tempting one."""
    drafts = import_module(f"{__name__}.{lesson_stem(exercise_id)}").ANSWERS.get(exercise_id, [])
    return [KnownAnswer(d.name, _source(exercise_id, d), d.right, d.mistake) for d in drafts]


def _source(exercise_id: str, draft: Draft) -> str:
    if isinstance(draft.text, str):
        return dedent(draft.text).strip()
    item = exercise(exercise_id)
    source = item.starter if draft.from_starter else item.reference()
    for old, new in draft.text.items():
        if old not in source:
            raise ValueError(f"{exercise_id}, {draft.name!r}: there is no {old!r} to replace")
        source = source.replace(old, new)
    return source
