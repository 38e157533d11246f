"""Find scratch space that replicas share, which works only while they happen not to overlap."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from dp_lessons.diagnosis.findings import Finding, finding
from dp_lessons.diagnosis.phrases import quote
from dp_lessons.introspect.places import LARGEST_CONTAINER, Place, is_record, slots
from dp_lessons.introspect.source_lines import Site, current_site
from ..experiments.runs import ParallelRun
from ..experiments.series import Experiments


def race_findings(experiments: Experiments, orderly: ParallelRun) -> Iterator[Finding]:
    """Make the replicas overlap, and compare with one after another."""
    repairs = orderly.repairer.repairs
    shared = _shared_objects(orderly.call.before.places)
    if not shared or len(orderly.call.replicas) < 2 or experiments.reference(repairs).random:
        return
    touched: dict[str, Site | None] = {}
    first_seen: dict[str, list[int]] = {}

    def look() -> None:
        for place in shared:
            now = _contents(place.value)
            if first_seen.setdefault(place.path, now) != now and place.path not in touched:
                touched[place.path] = current_site()

    racing = experiments.parallel(orderly.gpus, repairs, overlap=look)
    if racing.behaves_like(orderly):
        return
    errors = racing.call.errors
    effect = f"raises {quote(errors[min(errors)])}" if errors else "gives another result"
    effect = f"When the replicas' threads overlap in another order, the call {effect}."
    for path, site in touched.items():
        yield finding(
            "shared-write", path, f"Every replica writes to the one `{path}`. {effect}", site
        )
    if not touched and not orderly.changes:
        yield finding("unexplained", "", effect)


def _shared_objects(places: list[Place]) -> list[Place]:
    """The mutable objects that replicate does not copy."""
    found: dict[int, Place] = {}
    for place in places:
        value = place.value
        if place.registered or callable(value) or hasattr(value, "shape"):
            continue
        is_container = isinstance(value, list | dict | deque) and len(value) <= LARGEST_CONTAINER
        if is_container or (is_record(value) and hasattr(value, "__dict__")):
            found.setdefault(id(value), place)
    return list(found.values())


def _contents(holder: Any) -> list[int]:
    if isinstance(holder, list | deque | dict):
        return [id(item) for item in list(holder.values() if isinstance(holder, dict) else holder)]
    return [id(slot.value) for slot in slots(holder)]
