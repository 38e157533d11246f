"""Records a call of a real `nn.DataParallel`, through the four methods it lets us override."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from dp_lessons.introspect.places import Place, layers, reachable
from dp_lessons.introspect.snapshots import (
    Change,
    ReplicaWrite,
    Snapshot,
    attributes,
    replica_writes,
)
from dp_lessons.introspect.source_lines import call_model
from dp_lessons.introspect.values import UNSET
from .call_records import Stage

Around = Callable[[int], AbstractContextManager[Any]]


@contextmanager
def overriding(owner: object, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Route one object's method through `method`, which gets the present one first."""
    previous = vars(owner).get(name, UNSET)
    vars(owner)[name] = partial(method, getattr(owner, name))
    try:
        yield
    finally:
        if previous is UNSET:
            del vars(owner)[name]
        else:
            vars(owner)[name] = previous


class ObservedReplica:
    """Stands in for a replica in `parallel_apply`, which keeps only the text of an exception."""

    def __init__(self, call: "Call", index: int, replica: nn.Module, around: Around) -> None:
        self._call, self._index, self._replica, self._around = call, index, replica, around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with self._around(self._index):
                result = call_model(self._replica, args, kwargs)
        except Exception as error:
            self._call.errors[self._index] = error
            raise
        self._call.returned[self._index] = result
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._replica, name)


class Call:
    """One call of a DataParallel, with the live objects from each stage that it reached."""

    def __init__(self, wrapped: nn.DataParallel, args: Any, kwargs: dict[str, Any]) -> None:
        self.wrapped, self.args, self.kwargs = wrapped, args, kwargs
        self.module: nn.Module = wrapped.module
        self.dim: int = getattr(wrapped, "dim", 0)  # not set where there is no GPU
        self.stage: Stage = "replicate"  # forward checks the module's devices before it scatters
        self.shards: list[tuple[Any, dict[str, Any]]] = []
        self.replicas: list[nn.Module] = []
        self.held: list[dict[str, Any]] = []  # each replica's attributes before its forward
        self.errors: dict[int, Exception] = {}
        self.returned: dict[int, Any] = {}
        self.writes: dict[str, ReplicaWrite] = {}
        self.changes: dict[str, Change] = {}
        self.output: Any = None
        self.error: Exception | None = None
        self.before = Snapshot(self.module)

    def run(self, around: Around) -> None:
        """Make the call. `around(index)` is entered on each replica's thread, for its forward."""
        stages: dict[str, Callable[..., Any]] = {
            "scatter": self._scatter,
            "replicate": self._replicate,
            "parallel_apply": partial(self._parallel_apply, around),
            "gather": self._gather,
        }
        with ExitStack() as stack:
            for name, method in stages.items():
                stack.enter_context(overriding(self.wrapped, name, method))
            if not self.wrapped.device_ids:
                self.stage = "apply"
            try:
                self.output = call_model(self.wrapped, self.args, self.kwargs)
            except Exception as error:
                self.error = error
        after = [attributes(replica) for replica in self.replicas]
        self.writes = replica_writes(self.before, self.held, after)
        # Replicate itself may register a replica with a shared helper, such as an FX graph.
        made = {id(layer) for replica in self.replicas for layer in layers(replica).values()}
        changes = self.before.changes().items()
        self.changes = {path: change for path, change in changes if id(change.after) not in made}

    @property
    def results(self) -> list[Any]:
        """What the replicas returned, in order; empty unless all of them did."""
        finished = len(self.returned) == len(self.replicas)
        return [self.returned[index] for index in sorted(self.returned)] if finished else []

    def places(self) -> list[Place]:
        return reachable(self.module, self.args, self.kwargs)

    def _scatter(self, scatter: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.stage = "scatter"
        inputs, keywords = scatter(*args, **kwargs)
        self.shards = list(zip(inputs, keywords, strict=False)) or [((), {})]
        self.stage = "apply"  # with one device, the module itself is called next
        return inputs, keywords

    def _replicate(self, replicate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.stage = "replicate"
        replicas = replicate(*args, **kwargs)
        self.replicas = list(replicas)
        self.held = [attributes(replica) for replica in replicas]
        return replicas

    def _parallel_apply(
        self, around: Around, apply: Callable[..., Any], replicas: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self.stage = "apply"
        observed = [ObservedReplica(self, i, replica, around) for i, replica in enumerate(replicas)]
        return apply(observed, *args, **kwargs)

    def _gather(self, gather: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.stage = "gather"
        return gather(*args, **kwargs)
