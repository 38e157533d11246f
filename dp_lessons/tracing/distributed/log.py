"""A rank's log: a stream of records, so that it can be read without being held."""

import contextlib
import json
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Each has "event", its kind; "rank"; "n", its place in the log; and "at", a file and line or None.
Event = dict[str, Any]


def as_record(event: Event) -> bytes:
    """The event is JSON, which makes it plain data. JSON is too slow for a step's many weights."""
    weights = event.pop("weights", None)
    return pickle.dumps((event["event"], json.dumps(event), pickle.dumps(weights)))


@dataclass(frozen=True)
class RankLog:
    folder: Path
    rank: int

    @property
    def path(self) -> Path:
        return self.folder / f"{self.rank}.log"

    def events(self, *kinds: str) -> Iterator[Event]:
        if not self.path.exists():
            return
        # A kill may cut the last record short.
        with self.path.open("rb") as file, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                kind, text, weights = pickle.load(file)
                if kind in kinds or not kinds:
                    event = json.loads(text)
                    if kind == "step":
                        event["weights"] = pickle.loads(weights)
                    yield event

    def first(self, *kinds: str) -> Event | None:
        return next(self.events(*kinds), None)


def firsts(logs: list[RankLog], *kinds: str) -> list[Event]:
    """The first such event of each rank that has one."""
    return [event for log in logs if (event := log.first(*kinds))]
