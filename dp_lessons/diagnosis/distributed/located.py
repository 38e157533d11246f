"""A finding, with the event at which the picture marks it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from dp_lessons.diagnosis.findings import Finding, finding
from dp_lessons.introspect.source_lines import Site, site
from dp_lessons.render.wording import listing
from dp_lessons.tracing.distributed.log import Event


@dataclass(frozen=True)
class Located:
    finding: Finding
    event: Event | None = None


def site_of(*lines: Any) -> Site | None:
    """The first of some logged lines that is known."""
    return next((site(*line) for line in lines if line), None)


def where(line: Any) -> str:
    return f" ({site(*line).short})" if line else ""


def found(
    kind: str, path: str, evidence: str, event: Event, line: Any = None, **how: Any
) -> Located:
    return Located(finding(kind, path, evidence, site_of(line, event["at"]), **how), event)


def unchecked(what: str, evidence: str, line: Any = None) -> Located:
    return Located(finding("not-checked", what, evidence, site_of(line)))


def ranks(numbers: Iterable[int]) -> str:
    numbers = sorted(set(numbers))
    return f"rank{'s' * (len(numbers) > 1)} {listing(numbers)}"


def names(some: list[str], most: int = 6) -> str:
    quoted = [f"`{name}`" for name in some]
    return listing(
        quoted if len(some) <= most else [*quoted[: most - 1], f"{len(some) - most + 1} more"]
    )


def by_rank(values: dict[int, Any]) -> str:
    shown = {
        rank: f"{value:.4g}" if isinstance(value, float) else value
        for rank, value in values.items()
    }
    return listing(f"{value} on rank {rank}" for rank, value in shown.items())
