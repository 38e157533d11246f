"""One rank's call of a collective, as plain data, and when two such calls fit together."""

import math
from dataclasses import dataclass, field
from enum import StrEnum, auto

Shape = list[int]
Stack = list[tuple[str, int]]  # the user's files and lines, outermost first
POINT_TO_POINT = ("send", "recv")


class Origin(StrEnum):
    """Who makes a collective call: the user, or some part of torch on their behalf."""

    USER = auto()
    DDP_COMPARES_MODELS = auto()
    DDP_WEIGHTS = auto()
    DDP_BUFFERS = auto()
    DDP_BEFORE_FORWARD = auto()
    DDP_GRADIENTS = auto()
    DDP_HOOK = auto()
    JOIN_WEIGHTS = auto()
    JOIN_STANDS_IN = auto()
    SYNC_BATCH_NORM = auto()
    ZERO = auto()
    CHECKPOINT = auto()
    FSDP = auto()
    FSDP_NORM = auto()
    FSDP_ORDER = auto()
    DTENSOR = auto()
    DIFFERENTIABLE = auto()


BY_DDP = frozenset(origin for origin in Origin if origin.name.startswith("DDP_"))


@dataclass
class Collective:
    """Ranks are numbered over the whole job. `sends` and `receives` go by place in `members`."""

    rank: int
    kind: str
    members: list[int]
    channel: str  # calls are paired in the order in which each rank makes them on a channel
    number: int = 0
    sends: list[list[Shape]] = field(default_factory=list)
    receives: list[list[Shape]] = field(default_factory=list)
    dtype: str = ""
    reduction: str = ""
    root: int | None = None
    group: str = ""  # for people: "" is the default group
    nccl: bool = False
    device: int = -1
    communicator: int = 0  # NCCL has one for each device that a rank has used in a group
    new_on: str = ""  # the node and GPU, if this call builds a communicator
    stack: Stack = field(default_factory=list)
    function: str = ""  # of torch.distributed, if the collective is only a part of it
    origin: Origin = Origin.USER
    purpose: str = ""  # the origin in words, for people; empty if it is the user

    @property
    def key(self) -> tuple[str, int]:
        return self.channel, self.number

    @property
    def numbers(self) -> int:
        """How many it carries from its rank to any one member."""
        return max((sum(map(math.prod, shapes)) for shapes in self.sends), default=0)


def fit(sent: list[Shape], expected: list[Shape]) -> bool:
    """Flat memory fits any shape of its size. Rows of another width would be misread."""
    if len(sent) != len(expected):
        return False
    for one, other in zip(sent, expected, strict=True):
        axes = [[size for size in shape if size != 1] for shape in (one, other)]
        size = math.prod(one)
        if size != math.prod(other):
            return False
        if size and len(axes[0]) == len(axes[1]) and axes[0] != axes[1]:
            return False
    return True


def disagreement(one: Collective, other: Collective) -> str | None:
    """What two calls with the same key disagree on, if anything."""
    if one.kind != other.kind and one.kind not in POINT_TO_POINT:
        return "kind"
    for name in ("root", "reduction", "dtype"):
        if getattr(one, name) != getattr(other, name):
            return name
    for giver, taker in ((one, other), (other, one)):
        if giver.sends and not fit(
            giver.sends[giver.members.index(taker.rank)],
            taker.receives[taker.members.index(giver.rank)],
        ):
            return "shape"
    if one.new_on and one.new_on == other.new_on:
        return "gpu"
    return "communicator" if one.communicator != other.communicator else None
