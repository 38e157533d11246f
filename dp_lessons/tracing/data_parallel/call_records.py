"""The plain data in a trace. Nothing here holds a tensor or a module.

A tuple with one entry for each replica has `None` where that replica had no part.
"""

from dataclasses import dataclass
from typing import Literal

from dp_lessons.introspect.source_lines import Site
from dp_lessons.introspect.values import Value

Stage = Literal["scatter", "replicate", "apply", "gather"]
STAGES: tuple[Stage, ...] = ("scatter", "replicate", "apply", "gather")


@dataclass(frozen=True)
class Argument:
    """What scatter did with one argument, or with one tensor inside it."""

    path: str
    value: Value
    fate: Literal["split", "shared", "dropped"]
    received: tuple[Value | None, ...]
    dropped_rows: int = 0


@dataclass(frozen=True)
class Holding:
    """How one replica holds a member of the original."""

    fate: Literal["shared", "copied", "left behind"]
    device: str


@dataclass(frozen=True)
class Member:
    """A tensor of the module, or a "link": a plain attribute that leads back to the original."""

    path: str
    kind: Literal["parameter", "buffer", "attribute", "link", "tensor attribute"]
    value: Value
    held: tuple[Holding | None, ...]


@dataclass(frozen=True)
class Write:
    """A change that forward made. "shared" means to an object that all replicas hold."""

    path: str
    how: Literal["assigned", "in place", "shared"]
    before: Value
    written: tuple[Value | None, ...]
    after: Value
    survived: bool


@dataclass(frozen=True)
class Output:
    """One part of the result: as each replica returned it, and as gather joined it."""

    path: str
    returned: tuple[Value | None, ...]
    gathered: Value | None


@dataclass(frozen=True)
class Raised:
    """An exception, in the stage and the replica that raised it."""

    stage: Stage
    replica: int | None
    type: str
    message: str
    site: Site | None

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


@dataclass(frozen=True)
class Fault:
    """A fault: the argument, member, write or output to point at, and what to say."""

    stage: Stage
    path: str
    text: str
    replicas: tuple[int, ...] | None = None  # None for all of them


@dataclass(frozen=True, repr=False)
class CallRecord:
    module: str
    devices: tuple[str, ...]
    dim: int
    replicas: int
    arguments: tuple[Argument, ...]
    members: tuple[Member, ...]
    writes: tuple[Write, ...]
    outputs: tuple[Output, ...]
    failures: tuple[Raised, ...]
    marks: tuple[Fault, ...]
