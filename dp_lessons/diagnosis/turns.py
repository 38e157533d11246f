"""Make the replicas' threads take turns, so that a race comes out the same way on every run."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager


class Turns:
    """One replica after another or, in `lockstep`, one operation each, last replica first.

    Replicas that wait for each other, at a barrier or a lock, would never finish that way. So
    when nothing has happened for `patience` seconds, all are let go.
    """

    def __init__(self, replicas: int, lockstep: bool, patience: float) -> None:
        self._queue = deque(reversed(range(replicas)) if lockstep else range(replicas))
        self._lockstep, self._patience = lockstep, patience
        self._changed = threading.Condition()
        self._steps = 0
        self._let_go = False

    @contextmanager
    def taking(self, replica: int) -> Iterator[None]:
        with self._changed:
            self._wait(replica)
        try:
            yield
        finally:
            with self._changed:
                self._queue.remove(replica)
                self._changed.notify_all()

    def step(self, replica: int) -> None:
        """Called by a replica after each of its operations."""
        self._steps += 1
        if self._lockstep and not self._let_go:
            with self._changed:
                self._queue.rotate(-1)
                self._changed.notify_all()
                self._wait(replica)

    def _wait(self, replica: int) -> None:
        while self._queue[0] != replica and not self._let_go:
            steps = self._steps
            if not self._changed.wait(self._patience) and steps == self._steps:
                self._let_go = True
                self._changed.notify_all()
