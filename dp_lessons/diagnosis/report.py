"""A diagnosis as text and as HTML. Findings of one kind share a heading and a fix."""

import re
import textwrap
from html import escape

from dp_lessons.diagnosis.findings import Diagnosis, Finding
from dp_lessons.diagnosis.wording import listing
from dp_lessons.tracing.values import count

MOST_LISTED = 4  # of one kind; the others are only named
_SIGNS = {"error": "✘", "warning": "▲", "note": "●"}
# Mid tones for borders, which show on light and dark pages alike; text keeps the page's colour.
_COLOURS = {"error": "#d9443f", "warning": "#d08a00", "note": "#4c86d6", "ok": "#2f9e57"}


def _groups(diagnosis: Diagnosis) -> list[list[Finding]]:
    groups: dict[tuple[str, str], list[Finding]] = {}
    for found in diagnosis.findings:
        groups.setdefault((found.kind, found.severity), []).append(found)
    return list(groups.values())


def _verdict(diagnosis: Diagnosis) -> str:
    sort = "simulated" if diagnosis.simulated else "real"
    where = f"{listing(diagnosis.gpus)} {sort} GPUs" if diagnosis.gpus else f"one {sort} GPU"
    notes = sum(found.severity == "note" for found in diagnosis.findings)
    faults = len(diagnosis.findings) - notes
    tally = (count(faults, "fault") if faults else "no fault found") + (
        f", {count(notes, 'note')}" if notes else ""
    )
    return f"{diagnosis.module} under DataParallel: {tally} (tried on {where})."


def _rest(group: list[Finding]) -> str:
    paths = [f"`{found.path}`" for found in group[MOST_LISTED:]]
    if len(paths) > 6:
        paths[5:] = [f"{len(paths) - 5} more"]
    return f"Likewise {', '.join(paths)}." if paths else ""


def group_text(group: list[Finding]) -> str:
    def wrapped(text: str, first: str = "  ", rest: str = "  ") -> str:
        return textwrap.fill(
            text, 96, initial_indent=first, subsequent_indent=rest, break_long_words=False
        )

    head = group[0]
    lines = [f"{head.severity.upper()}: {head.title} [{head.kind}]"]
    for found in group[:MOST_LISTED]:
        lines.append(wrapped(found.evidence, "  - ", "    "))
        if found.site:
            lines.append(f"    {found.site}: {found.code}")
    lines += [wrapped(_rest(group)), wrapped(f"Fix: {head.fix}"), f"  Lesson: {head.lesson}"]
    return "\n".join(filter(None, lines))


def as_text(diagnosis: Diagnosis) -> str:
    return "\n\n".join([_verdict(diagnosis), *map(group_text, _groups(diagnosis))])


def _prose(text: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))


def _card(colour: str, body: str) -> str:
    style = (
        f"border-left:4px solid {colour};background:{colour}14;"
        "padding:6px 12px;margin:6px 0;max-width:62em;line-height:1.5"
    )
    return f'<div style="{style}">{body}</div>'


def _group_html(group: list[Finding]) -> str:
    head, items = group[0], []
    for found in group[:MOST_LISTED]:
        line = ""
        if found.site:
            line = (
                f'<br><span style="opacity:.75" title="{escape(str(found.site))}">'
                f"{escape(found.site.short)}</span> <code>{escape(found.site.code)}</code>"
            )
        items.append(f"<li>{_prose(found.evidence)}{line}</li>")
    if rest := _rest(group):
        items.append(f"<li>{_prose(rest)}</li>")
    return _card(
        _COLOURS[head.severity],
        f"<b>{_SIGNS[head.severity]} {head.severity.capitalize()}: {escape(head.title)}</b>"
        f'<ul style="margin:4px 0">{"".join(items)}</ul>'
        f"<div><b>Fix.</b> {_prose(head.fix)}</div>"
        f'<div style="opacity:.75">Lesson {escape(head.lesson)} · {escape(head.kind)}</div>',
    )


def as_html(diagnosis: Diagnosis) -> str:
    verdict = f"<b>{escape(_verdict(diagnosis))}</b>"
    top = _card(_COLOURS["ok"], f"✔ {verdict}") if diagnosis.ok else f"<div>{verdict}</div>"
    cards = "".join(map(_group_html, _groups(diagnosis)))
    # The classes stop MathJax from reading a "$" in the user's code as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{top}{cards}</div>'
