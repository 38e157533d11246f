"""Verdicts, hints and errors as HTML in a notebook, and as text anywhere else."""

import sys
from html import escape
from typing import Any

from dp_lessons.exercises.declaration import Declaration
from dp_lessons.exercises.verdict import Verdict
from dp_lessons.render.html import card, prose

LOOKS = {"passed": ("#2e9e5b", "✔"), "failed": ("#d9730d", "✘"), "not_attempted": ("#888888", "○")}
_CODE = 'style="white-space:pre-wrap;margin:.3em 0;background:none"'


def verdict(exercise: Declaration, result: Verdict) -> None:
    colour, mark = LOOKS[result.status]
    heading, _, rest = result.message.partition(":")
    body = f"<b>{mark} {heading}:</b>{prose(rest)}"
    text = result.message
    if not result:
        more = "ex.hint() for a hint"
        if exercise.kind != "predict":
            more += ", ex.picture() to see this run"
        text += f"\n{more}"
        body += _folded_hints(exercise.hints)
        if exercise.kind != "predict" and result.status == "failed":
            body += prose("To see this run, put `ex.picture()` in a new cell.")
    # `dp-lessons check` reads the result from here.
    record: dict[str, Any] = {
        "exercise": exercise.id,
        "status": result.status,
        "message": result.message,
    }
    record["points"] = exercise.points * result.share
    _show(text, _box(colour, body), {"dp_lessons": record})


def hints(exercise: Declaration, count: int) -> None:
    lines = [f"{exercise.title}:"] + [
        f"Hint {number} of {len(exercise.hints)}: {hint}"
        for number, hint in enumerate(exercise.hints[:count], 1)
    ]
    note("\n".join(lines))


def solution(exercise: Declaration, source: str) -> None:
    heading = f"{exercise.title}: the reference answer"
    body = f"<b>{escape(heading)}</b><pre {_CODE}>{escape(source)}</pre>"
    _show(f"{heading}\n\n{source}", _box("#3b7dd8", body))


def note(text: str) -> None:
    _show(text, _box("#3b7dd8", prose(text)))


def error(text: str) -> None:
    _show(text, _box("#d64545", f"<pre {_CODE}>{escape(text)}</pre>"))


def _folded_hints(remaining: tuple[str, ...], number: int = 1) -> str:
    """Each hint unfolds to offer the next."""
    if not remaining:
        return ""
    inner = prose(remaining[0]) + _folded_hints(remaining[1:], number + 1)
    return f'<details><summary style="cursor:pointer">Hint {number}</summary>{inner}</details>'


def _box(colour: str, body: str) -> str:
    return card(colour, body, "white-space:pre-wrap")


def _show(text: str, html: str, metadata: dict[str, Any] | None = None) -> None:
    ipython = sys.modules.get("IPython")
    if ipython is None or ipython.get_ipython() is None:
        print(text)
        return
    from IPython.display import display

    display({"text/plain": text, "text/html": html}, raw=True, metadata=metadata)
