"""What the watchers of one rank share: the log, a few counters, and a view of calls to torch."""

import functools
import os
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from dp_lessons.gpus.patcher import Patches
from dp_lessons.introspect.source_lines import script_stack
from ..log import RankLog, as_record

Line = tuple[str, int]
AfterCall = Callable[[str, tuple[Any, ...], dict[str, Any], Any], None]


def here() -> Line | None:
    """The innermost line of the script that is running."""
    return next(reversed(script_stack()), None)


class RankWatch(TorchFunctionMode):
    def __init__(self, log: RankLog) -> None:
        super().__init__()
        self.rank, self.patches = log.rank, Patches()
        self.is_on = True  # but not in a forked DataLoader worker
        self.calls: Counter[str] = Counter()  # of collectives, by channel
        self.members: dict[str, list[int]] = {}  # of each channel
        self.shared_calls = 0  # of collectives that every rank makes
        self.backwards = 0
        self.in_step = False  # of an optimizer
        self.since_step: dict[str, Any] = {}  # goes into the next step's event
        self.every_call: AfterCall | None = None
        self._file = log.path.open("ab", buffering=0)
        self.written, self._lock = 0, threading.RLock()
        self._wanted: list[tuple[Callable[[str], bool], AfterCall]] = []
        self._known: dict[Any, tuple[str, list[AfterCall]]] = {}
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.switch_off)

    def switch_off(self) -> None:
        self.is_on = False

    def write(self, event: str, at: Line | None, **fields: Any) -> None:
        if self.is_on:
            with self._lock:
                head = {"event": event, "rank": self.rank, "n": self.written, "at": at}
                self._file.write(as_record(head | fields))
                self.written += 1

    def after(self, names: Callable[[str], bool], handler: AfterCall) -> None:
        """Have `handler` told of each call to torch with such a name. A setter is "set grad"."""
        self._wanted.append((names, handler))

    def after_method(self, owner: Any, name: str, handler: Callable[..., None]) -> None:
        """Have `handler` given the result and arguments of each call of a Python function."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def watched(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if self.is_on:
                handler(result, *args, **kwargs)
            return result

        self.patches.replace(owner, **{name: watched})

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs) if kwargs else func(*args)
        if self.is_on:
            name, handlers = self._known.get(func) or self._learn(func)
            for handler in handlers:
                handler(name, args, kwargs or {}, result)
            if self.every_call:
                self.every_call(name, args, kwargs or {}, result)
        return result

    def _learn(self, func: Any) -> tuple[str, list[AfterCall]]:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = f"{name.strip('_')} {getattr(func.__self__, '__name__', '')}"
        self._known[func] = name, [handler for names, handler in self._wanted if names(name)]
        return self._known[func]
