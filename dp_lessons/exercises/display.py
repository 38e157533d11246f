"""Verdicts, hints and errors as HTML in a notebook, and as text anywhere else."""

import sys
from collections.abc import Sequence
from typing import Any

from dp_lessons.exercises.declaration import Declaration
from dp_lessons.exercises.verdict import Status, Verdict
from dp_lessons.render.html import render

# Each status's colour and sign.
LOOKS = {
    Status.PASSED: ("#2e9e5b", "✔"),
    Status.FAILED: ("#d9730d", "✘"),
    Status.NOT_ATTEMPTED: ("#888888", "○"),
}
_BLUE, _RED = "#3b7dd8", "#d64545"


def verdict(exercise: Declaration, result: Verdict) -> None:
    colour, sign = LOOKS[result.status]
    heading, _, rest = result.message.partition(":")
    text, footer = result.message, ""
    has_picture = exercise.kind != "predict"
    if not result:
        text += "\nex.hint() for a hint"
    if not result and has_picture:
        text += ", ex.picture() to see this run"
    if result.status == Status.FAILED and has_picture:
        footer = "To see this run, put `ex.picture()` in a new cell."
    hints = () if result else exercise.hints
    # `dp-lessons check` reads the result from here.
    record = {
        "exercise": exercise.id,
        "status": str(result.status),
        "message": result.message,
        "points": exercise.points * result.share,
    }
    html = _html(colour, f"{sign} {heading}:", rest, hints=hints, footer=footer)
    _show(text, html, {"dp_lessons": record})


def hints(exercise: Declaration, count: int) -> None:
    lines = [f"{exercise.title}:"]
    for number, hint in enumerate(exercise.hints[:count], 1):
        lines.append(f"Hint {number} of {len(exercise.hints)}: {hint}")
    note("\n".join(lines))


def solution(exercise: Declaration, source: str) -> None:
    heading = f"{exercise.title}: the reference answer"
    _show(f"{heading}\n\n{source}", _html(_BLUE, heading, code=source))


def note(text: str) -> None:
    _show(text, _html(_BLUE, text=text))


def error(text: str) -> None:
    _show(text, _html(_RED, code=text))


def _html(
    colour: str,
    heading: str = "",
    text: str = "",
    code: str = "",
    hints: Sequence[str] = (),
    footer: str = "",
) -> str:
    """Each hint unfolds to offer the next."""
    parts = {"heading": heading, "text": text, "code": code, "hints": hints, "footer": footer}
    return render("message.html", colour=colour, **parts)


def _show(text: str, html: str, metadata: dict[str, Any] | None = None) -> None:
    ipython = sys.modules.get("IPython")
    if ipython is None or ipython.get_ipython() is None:
        print(text)
        return
    from IPython.display import display

    display({"text/plain": text, "text/html": html}, raw=True, metadata=metadata)
