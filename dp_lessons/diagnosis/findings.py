"""The result of a diagnosis."""

from dataclasses import asdict, dataclass, field
from typing import Any

from dp_lessons.diagnosis.kinds import KINDS, Severity
from dp_lessons.tracing import Trace
from dp_lessons.tracing.records import Site

JSON_FORMAT = 1


@dataclass(frozen=True)
class Finding:
    """One cause. `path` names the attribute, argument or output; "" is the module as a whole."""

    kind: str
    severity: Severity
    title: str
    path: str
    evidence: str
    fix: str
    lesson: str
    file: str | None = None
    line: int | None = None
    code: str | None = None

    @property
    def site(self) -> Site | None:
        return Site(self.file, self.line, self.code or "") if self.file and self.line else None

    def __str__(self) -> str:
        from dp_lessons.diagnosis.report import group_text

        return group_text([self])


def finding(
    kind: str, path: str, evidence: str, site: Site | None = None, severity: Severity | None = None
) -> Finding:
    about = KINDS[kind]
    place = (site.file, site.line, site.code) if site else (None, None, None)
    severity = severity or about.severity
    return Finding(kind, severity, about.title, path, evidence, about.fix, about.lesson, *place)


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `diagnose` found, gravest first. `trace` is of a call that shows a fault, if any."""

    module: str
    gpus: tuple[int, ...]
    simulated: bool
    findings: list[Finding]
    trace: Trace | None = field(default=None, compare=False)

    @property
    def ok(self) -> bool:
        """Whether there is nothing graver than a note."""
        return all(found.severity == "note" for found in self.findings)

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

    def __repr__(self) -> str:
        from dp_lessons.diagnosis.report import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from dp_lessons.diagnosis.report import as_html

        return as_html(self)
