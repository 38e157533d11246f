"""A rank stays on its own GPU, and ranks use a file in a known order."""

import os
from collections import Counter
from collections.abc import Iterator

from dp_lessons.tracing.distributed.log import Event, RankLog
from .located import Located, found, ranks, where


def check(logs: list[RankLog]) -> Iterator[Located]:
    yield from _gpus(logs)
    yield from _files(logs)


def _home(log: RankLog) -> Event | None:
    """The first use of the GPU on which a rank makes most of its collectives."""
    used = {event["index"]: event for event in log.events("gpu")}
    calls = Counter(event["gpu"] for event in log.events("collective") if event["gpu"] in used)
    return used[calls.most_common(1)[0][0]] if calls else next(reversed(used.values()), None)


def _gpus(logs: list[RankLog]) -> Iterator[Located]:
    owners = {home["gpu"]: home for home in map(_home, reversed(logs)) if home}
    strays: dict[str, list[Event]] = {}
    for event in (event for log in logs for event in log.events("gpu")):
        if owners.get(event["gpu"], event)["rank"] != event["rank"]:
            strays.setdefault(str(event["at"]), []).append(event)
    for events in strays.values():
        event = events[0]
        evidence = (
            f"On {ranks(each['rank'] for each in events)}, this line puts a tensor on "
            f"cuda:{event['index']}, which is rank {owners[event['gpu']]['rank']}'s GPU."
        )
        if event["current"] == event["index"]:
            evidence += " That is the current device there, as it is until `set_device` is called."
        yield found("wrong-gpu", f"cuda:{event['index']}", evidence, event)


def _is_before(one: Event, other: Event) -> bool:
    """Whether some collective was made by the one rank after its use, and by the other before."""
    return any(
        one["calls"].get(channel, 0) < made and one["rank"] in other["members"][channel]
        for channel, made in other["calls"].items()
    )


def _files(logs: list[RankLog]) -> Iterator[Located]:
    written = {e["path"]: None for log in logs for e in log.events("file") if e["use"] != "read"}
    users: dict[str, set[int]] = {path: set() for path in written}
    for event in (event for log in logs for event in log.events("file")):
        users.get(event["path"], set()).add(event["rank"])
    reported = set()
    for path in (path for path, who in users.items() if len(who) > 1):
        for one, other in _unordered(logs, path):
            if (key := (str(one["at"]), str(other["at"]))) not in reported:
                reported.add(key)
                yield _race(os.path.basename(path), one, other)


def _unordered(logs: list[RankLog], path: str) -> Iterator[tuple[Event, Event]]:
    """The first write, and use by another rank, that no collective separates."""

    def uses(log: RankLog) -> Iterator[Event]:
        return (event for event in log.events("file") if event["path"] == path)

    for log in logs:
        for other_log in (other for other in logs if other is not log):
            others = uses(other_log)
            other = next(others, None)
            for write in (event for event in uses(log) if event["use"] != "read"):
                while other and _is_before(other, write):
                    other = next(others, None)
                if other and other["node"] == write["node"] and not _is_before(write, other):
                    yield write, other
                    return


def _race(name: str, write: Event, other: Event) -> Located:
    if other["use"] == "read":
        evidence = (
            f"Rank {other['rank']} reads `{name}` here, and rank {write['rank']} writes "
            f"it{where(write['at'])}, with no collective between the two. The read may come first."
        )
        fix = "Call `dist.barrier()` on every rank after the write and before the read."
        return found("file-race", name, evidence, other, fix=fix)
    appends = write["use"] == other["use"] == "append"
    evidence = (
        f"Ranks {write['rank']} and {other['rank']} both write `{name}`, with no collective "
        "between. "
        + ("Their lines mix in any order." if appends else "It can end up cut short or mixed.")
    )
    return found("file-race", name, evidence, write, severity="warning" if appends else None)
