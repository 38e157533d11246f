"""A diagnosis as text and as HTML. Findings of one kind share a heading and a fix."""

from dataclasses import asdict, dataclass, field
from html import escape
from typing import Any

from dp_lessons.diagnosis.findings import MOST_LISTED, Finding, group_text, unlisted
from dp_lessons.render.html import card, prose
from dp_lessons.render.wording import count, listing
from dp_lessons.tracing import RankTrace, Trace

JSON_FORMAT = 1
_CARD = "margin:6px 0;max-width:62em;line-height:1.5"
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta name="color-scheme" content="light dark"><title>{title}</title>
<body style="font-family:system-ui,sans-serif;max-width:62em;margin:1em auto;padding:0 1em;
overflow-wrap:anywhere">{body}</body></html>
"""
_SIGNS = {"error": "✘", "warning": "▲", "note": "●"}
# Mid tones for borders, which show on light and dark pages alike; text keeps the page's colour.
_COLOURS = {"error": "#d9443f", "warning": "#d08a00", "note": "#4c86d6", "ok": "#2f9e57"}


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `diagnose` found, gravest first. `trace` is of a call that shows a fault, if any.

    From `diagnose_ranks`, `module` names the script or function, and `trace` is of the whole run.
    """

    module: str
    gpus: tuple[int, ...]
    simulated: bool
    findings: list[Finding]
    trace: Trace | RankTrace | None = field(default=None, compare=False)
    on_ranks: bool = False

    @property
    def ok(self) -> bool:
        """Whether there is nothing graver than a note, but for what is ignored."""
        return not any(found.is_fault for found in self.findings)

    def to_dict(self) -> dict[str, Any]:
        """What `dp-lessons diagnose --json` prints."""
        return {
            "format": JSON_FORMAT,
            "module": self.module,
            "ok": self.ok,
            "gpus": list(self.gpus),
            "simulated": self.simulated,
            "findings": [asdict(found) for found in self.findings],
        }

    def to_page(self) -> str:
        """One self-contained HTML page, with the findings and the picture."""
        picture = self.trace.as_html() if self.trace else ""
        return _PAGE.format(title=escape(_verdict(self)), body=as_html(self) + picture)

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)


def _groups(diagnosis: Diagnosis) -> list[list[Finding]]:
    groups: dict[object, list[Finding]] = {}
    for found in diagnosis.findings:
        key = found.kind, found.title, found.severity, found.ignored, found.fix
        groups.setdefault(key, []).append(found)
    return list(groups.values())


def _verdict(diagnosis: Diagnosis) -> str:
    sort = "simulated" if diagnosis.simulated else "real"
    where = f"{listing(diagnosis.gpus)} {sort} GPUs" if diagnosis.gpus else f"one {sort} GPU"
    notes = sum(found.severity == "note" for found in diagnosis.findings)
    faults = sum(found.is_fault for found in diagnosis.findings)
    ignored = len(diagnosis.findings) - notes - faults
    tally = count(faults, "fault") if faults else f"no {'other ' * bool(ignored)}fault found"
    tally += f", {ignored} ignored" * bool(ignored) + f", {count(notes, 'note')}" * bool(notes)
    how = f"on {diagnosis.gpus[0]} ranks" if diagnosis.on_ranks else "under DataParallel"
    return f"{diagnosis.module} {how}: {tally} (tried on {where})."


def as_text(diagnosis: Diagnosis) -> str:
    return "\n\n".join([_verdict(diagnosis), *map(group_text, _groups(diagnosis))])


def _group_html(group: list[Finding]) -> str:
    head, items = group[0], []
    for found in group[:MOST_LISTED]:
        line = ""
        if found.site:
            line = (
                f'<br><span style="opacity:.75" title="{escape(str(found.site))}">'
                f"{escape(found.site.short)}</span> <code>{escape(found.site.code)}</code>"
            )
        if "\n" in found.evidence:
            items.append(
                f'<li><pre style="white-space:pre-wrap">{escape(found.evidence)}</pre></li>'
            )
        else:
            items.append(f"<li>{prose(found.evidence)}{line}</li>")
    if rest := unlisted(group):
        items.append(f"<li>{prose(rest)}</li>")
    return card(
        _COLOURS[head.severity],
        f"<b>{_SIGNS[head.severity]} {head.severity.capitalize()}: {escape(head.title)}</b>"
        f"{' (ignored)' * head.ignored}"
        f'<ul style="margin:4px 0">{"".join(items)}</ul>'
        f"<div><b>Fix.</b> {prose(head.fix)}</div>"
        f'<div style="opacity:.75">Lesson {escape(head.lesson)} · {escape(head.kind)}</div>',
        _CARD,
    )


def as_html(diagnosis: Diagnosis) -> str:
    verdict = f"<b>{escape(_verdict(diagnosis))}</b>"
    top = card(_COLOURS["ok"], f"✔ {verdict}", _CARD) if diagnosis.ok else f"<div>{verdict}</div>"
    cards = "".join(map(_group_html, _groups(diagnosis)))
    # The classes stop MathJax from reading a "$" in the user's code as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{top}{cards}</div>'
