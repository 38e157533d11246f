"""A rank's log: one JSON object on each line, so that it can be read without being held."""

import base64
import json
import marshal
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Each has "event", its kind; "rank"; "n", its place in the log; and "at", a file and line or None.
Event = dict[str, Any]


def packed(weights: dict[str, Any]) -> str:
    """A step's "weights", for its line. JSON is slow to write and read so many floats."""
    return base64.b64encode(marshal.dumps(weights)).decode()


@dataclass(frozen=True)
class RankLog:
    folder: Path
    rank: int

    @property
    def path(self) -> Path:
        return self.folder / f"{self.rank}.jsonl"

    def events(self, *kinds: str) -> Iterator[Event]:
        starts = tuple(f'{{"event": "{kind}"' for kind in kinds) or "{"
        if self.path.exists():
            with self.path.open(encoding="utf-8") as lines:
                for line in lines:
                    if line.startswith(starts) and line.endswith("\n"):  # a kill may cut the last
                        event = json.loads(line)
                        if event["event"] == "step":
                            event["weights"] = marshal.loads(base64.b64decode(event["weights"]))
                        yield event

    def first(self, *kinds: str) -> Event | None:
        return next(self.events(*kinds), None)


def firsts(logs: list[RankLog], *kinds: str) -> list[Event]:
    """The first such event of each rank that has one."""
    return [event for log in logs if (event := log.first(*kinds))]
