"""Merges the ranks' logs into rows that run down the page, with repeats folded."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from dp_lessons.gpus.collectives.faults import CollectiveFault, describe
from dp_lessons.introspect.source_lines import site
from .log import Event, RankLog

_LONGEST_REPEAT, _MOST_KEPT = 40, 300
_ALWAYS_SHOWN = ("collective", "step", "error", "stopped")


@dataclass(frozen=True)
class TimelineRow:
    shape: str  # "collective", "step", "own" for what a rank does alone, or "cut"
    label: str
    line: str = ""
    ranks: tuple[int, ...] = ()
    detail: str = ""
    fault: str = ""  # why it is marked
    missing: tuple[int, ...] = ()  # members that never came


@dataclass(frozen=True)
class Repeat:
    rows: tuple["TimelineRow | Repeat", ...]
    times: int


Timeline = list[TimelineRow | Repeat]


def _row(event: Event) -> TimelineRow:
    kind, line = event["event"], site(*event["at"]).short if event["at"] else ""
    if kind == "collective":
        label = event["function"] if "object" in event["function"] else event["kind"]
        label = "send {} → {}".format(*event["members"]) if label == "send" else label
        return TimelineRow(kind, label, line, detail=event["purpose"])
    if kind == "step":
        return TimelineRow(kind, "optimizer step", line)
    labels = {
        "file": lambda: f"{event['use']} {os.path.basename(event['path'])}",
        "gpu": lambda: f"first use of cuda:{event['index']}",
        "pass": lambda: f"end of {event['use'] or 'a'} pass",
        "unused": lambda: f"no gradient: {event['names'][0]}",
        "cut": lambda: "backward stops at this gather",
        "error": lambda: event["type"],
        "stopped": lambda: "stopped, as asked",
    }
    return TimelineRow("own", labels.get(kind, lambda: kind)(), line)


def _shown(log: RankLog, marked: Event | None, unpaired: set[int]) -> Iterator[Event]:
    written = ("write", "append")
    for event in log.events():
        kind = event["event"]
        is_like = marked is not None and (kind, event["at"]) == (marked["event"], marked["at"])
        if event["n"] not in unpaired and (
            kind in _ALWAYS_SHOWN or (kind == "file" and event["use"] in written) or is_like
        ):
            yield event


def _merged(streams: list[Iterator[Event]]) -> Iterator[list[Event]]:
    """Events that belong on one row. A send stands for its recv too, which has to wait for it."""
    heads = {rank: event for rank, stream in enumerate(streams) if (event := next(stream, None))}
    sent: set[str] = set()

    def turn(group: list[Event]) -> tuple[int, int]:
        event = group[0]
        if "key" not in event:  # what ranks do alone comes before their next collective
            return 0, 0
        if event["kind"] == "send":
            return 2, event["key"][1]
        is_ready = len(group) == len(event["members"]) or str(event["key"]) in sent
        return 1 if is_ready else 3, 0

    while heads:
        groups: dict[object, list[Event]] = {}
        for event in heads.values():
            key = (str(event["key"]), event["kind"]) if "key" in event else _row(event)
            groups.setdefault(key, []).append(event)
        chosen = min(groups.values(), key=turn)
        kind, call = chosen[0].get("kind"), str(chosen[0].get("key"))
        if kind == "recv" and call in sent:
            sent.remove(call)
        else:
            sent.update([call] * (kind == "send"))
            yield chosen
        for rank in (event["rank"] for event in chosen):
            if event := next(streams[rank], None):
                heads[rank] = event
            else:
                del heads[rank]


def _fault_rows(fault: CollectiveFault) -> Iterator[TimelineRow]:
    sites, groups = fault.sites(), {}  # type: ignore[var-annotated]
    for call in fault.calls:
        line = sites[call.rank].short if call.rank in sites else ""
        detail = call.purpose or describe(call)
        groups.setdefault((call.kind, line, detail * (detail != call.kind)), []).append(call)
    for (label, line, detail), calls in groups.items():
        ranks = tuple(call.rank for call in calls)
        missing = tuple(rank for rank in calls[0].members if rank not in ranks)
        yield TimelineRow("collective", label, line, ranks, detail, fault.headline, missing)
    if fault.left:
        ranks = tuple(rank for rank, _ in fault.left)
        yield TimelineRow("own", "has left", "", ranks, fault=fault.headline)


def _rows(
    logs: list[RankLog], fault: CollectiveFault | None, marked: Event | None, why: str
) -> Iterator[TimelineRow]:
    unpaired: list[set[int]] = [set() for _ in logs]
    for call in fault.calls if fault else ():
        made = (
            e["n"]
            for e in logs[call.rank].events("collective")
            if e["key"][0] == call.channel and e["key"][1] >= call.number
        )
        unpaired[call.rank].update(made)
    for group in _merged([_shown(log, marked, unpaired[log.rank]) for log in logs]):
        row = replace(_row(group[0]), ranks=tuple(sorted(event["rank"] for event in group)))
        if group[0].get("kind") == "send":
            row = replace(row, ranks=tuple(sorted(group[0]["members"])))
        if marked and any((e["rank"], e["n"]) == (marked["rank"], marked["n"]) for e in group):
            number = f" {marked['number']}" if row.shape == "step" else ""
            row = replace(row, label=row.label + number, fault=why)
        yield row
    if fault:
        yield from _fault_rows(fault)


def _fold_end(rows: Timeline) -> bool:
    for size in range(1, min(_LONGEST_REPEAT, len(rows) - 1) + 1):
        before = rows[-size - 1]
        if (
            isinstance(before, Repeat)
            and len(before.rows) == size
            and list(before.rows) == rows[-size:]
        ):
            rows[-size - 1 :] = [Repeat(before.rows, before.times + 1)]
            return True
        if before == rows[-1] and rows[-2 * size : -size] == rows[-size:]:
            rows[-2 * size :] = [Repeat(tuple(rows[-size:]), 2)]
            return True
    return False


def fold(rows: Iterable[TimelineRow]) -> Timeline:
    folded: Timeline = []
    for row in rows:
        folded.append(row)
        while _fold_end(folded):
            pass
        if len(folded) > 2 * _MOST_KEPT:
            folded = shorten(folded, _MOST_KEPT)
    return folded


def _height(item: TimelineRow | Repeat) -> int:
    return sum(map(_height, item.rows)) + 1 if isinstance(item, Repeat) else 1


def shorten(rows: Timeline, most: int) -> Timeline:
    """Keep what is nearest to the first fault, then to the end and the start."""
    faults = [at for at, row in enumerate(rows) if isinstance(row, TimelineRow) and row.fault]

    def distance(at: int) -> float:
        return min([*(abs(at - fault) / 3 for fault in faults), at + 0.5, len(rows) - at - 0.5])

    kept, room = set(faults), most
    for at in sorted(range(len(rows)), key=distance):
        if _height(rows[at]) <= room:
            kept.add(at)
            room -= _height(rows[at])
    cut, shortened = TimelineRow("cut", "not shown"), []  # type: ignore[var-annotated]
    for at, row in enumerate(rows):
        if at in kept or shortened[-1:] != [cut]:
            shortened.append(row if at in kept else cut)
    return shortened


def timeline(
    logs: list[RankLog], fault: CollectiveFault | None, marked: Event | None, why: str
) -> Timeline:
    return fold(_rows(logs, fault, marked, why))
