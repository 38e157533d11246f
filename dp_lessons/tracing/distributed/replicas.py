"""Compares, step by step, the copies that ranks hold of each weight."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .log import Event, RankLog
from .sketches import gap

# Adding in another order moves the last digits. These are well above that.
WEIGHTS_APART, GRADIENTS_APART = 1e-5, 1e-3


@dataclass
class Copies:
    """What some ranks logged of one weight in one step."""

    name: str
    ranks: list[int]
    entries: list[dict[str, Any]]

    def gap(self, of: str) -> float:
        return gap(entry[of] for entry in self.entries)

    @property
    def has_parted(self) -> bool:
        after = self.gap("after")
        return after > WEIGHTS_APART or (after > 0 and self.gap("gradient") > GRADIENTS_APART)


@dataclass
class ComparedStep:
    """`events` are of the ranks that made this step, and `absent` the optimizer's other ranks."""

    events: list[Event]
    absent: list[int]
    copies: list[Copies] = field(default_factory=list)
    unsure: list[str] = field(default_factory=list)  # weights that may be meant to differ

    @property
    def is_aligned(self) -> bool:
        """Whether every rank made it after the same collectives."""
        return not self.absent and len({event["shared_calls"] for event in self.events}) == 1


def _steps_of(log: RankLog, optimizer: str) -> Iterator[Event]:
    return (event for event in log.events("step") if event["optimizer"] == optimizer)


def optimizers(logs: list[RankLog]) -> list[str]:
    return list({event["optimizer"]: None for log in logs for event in log.events("step")})


def uses_join(logs: list[RankLog]) -> bool:
    return any(e["purpose"].startswith("join") for log in logs for e in log.events("collective"))


def compared_steps(logs: list[RankLog], optimizer: str) -> Iterator[ComparedStep]:
    holders = [log for log in logs if next(_steps_of(log, optimizer), None)]
    is_copy: dict[str, bool] = {}
    same_model: set[str] | None = None
    for row in itertools.zip_longest(*(_steps_of(log, optimizer) for log in holders)):
        absent = [log.rank for log, event in zip(holders, row, strict=True) if event is None]
        step = ComparedStep([event for event in row if event], absent)
        same_model = _started_alike_in_two_groups(step.events) if same_model is None else same_model
        groups: dict[tuple[str, ...], list[Any]] = defaultdict(list)
        for event in step.events:
            for name, entry in event["weights"].items():
                part = "ddp" if name in same_model else entry["part"]
                groups[name, part, str(entry["shape"])].append((event["rank"], entry))
        for (name, part, _), held in groups.items():
            if len(held) > 1:
                copies = Copies(name, *map(list, zip(*held, strict=True)))
                if part == "plain" and name not in is_copy:
                    is_copy[name] = _is_meant_as_copy(copies, step.events)
                if part != "plain" or is_copy[name]:
                    step.copies.append(copies)
                else:
                    step.unsure.append(name)
        yield step


def _started_alike_in_two_groups(events: list[Event]) -> set[str]:
    """Weights that DDP averages in separate groups, though they are one model and no slices."""
    if any(event.get("exchanges") for event in events):
        return set()
    names = set()
    for name in events[0]["weights"]:
        entries = [event["weights"].get(name) for event in events]
        if all(entry and entry["part"].startswith("ddp") for entry in entries):
            names.add(name)
            if gap(entry["before"] for entry in entries):
                return set()
    return names if len({str(event["settings"]) for event in events}) == 1 else set()


def _is_meant_as_copy(copies: Copies, events: list[Event]) -> bool:
    """For a weight that no wrapper holds. Ranks that swap activations may each hold a part."""
    if not any(event.get("exchanges") for event in events):
        return True
    if copies.gap("gradient") <= GRADIENTS_APART:
        return not copies.gap("before") or "reduced_after_backward" in events[0]
    return not copies.gap("before") and events[0]["shares_out_data"] and _has_one_group(events)


def _has_one_group(events: list[Event]) -> bool:
    parts = {entry["part"] for event in events for entry in event["weights"].values()}
    return sum(part.startswith("ddp") for part in parts) == 1
