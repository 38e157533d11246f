"""The runs of one diagnosis, with the single-device references kept for reuse."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from torch import nn

from dp_lessons.tracing.data_parallel.observer import overriding
from .repairs import Repairs
from .running import in_parallel, on_one_device
from .runs import ParallelRun, Run, Subject


class Experiments:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.harmless: set[str] = set()  # state that differs, and was shown not to matter
        self._references: dict[object, Run] = {}

    def reference(self, repairs: Repairs) -> Run:
        """Forward and backward on one device, under the conditions that concern one device."""
        key = repairs.evaluating, repairs.double, repairs.training, repairs.warm_up
        if key not in self._references:
            self._references[key] = self.alone(repairs, backward=True)
        return self._references[key]

    @cached_property
    def logged(self) -> Run:
        return self.alone(Repairs(), log=True)

    def alone(self, repairs: Repairs, **options: Any) -> Run:
        return on_one_device(self.subject, repairs, **options)

    def parallel(self, gpus: int, repairs: Repairs, **options: Any) -> ParallelRun:
        return in_parallel(self.subject, gpus, repairs, self.reference(repairs), **options)

    def on_shard(self, run: ParallelRun, index: int) -> Run:
        """The original module, on one device, given what one replica was given."""
        args, kwargs = run.call.shards[index]
        shard = replace(self.subject, args=tuple(args), kwargs=kwargs)
        return on_one_device(shard, run.repairer.repairs)

    def calls_of(self, wrappers: dict[str, nn.DataParallel]) -> dict[str, Subject]:
        """The first call that each of the module's wrapped parts gets, when none is spread out."""
        calls: dict[str, Subject] = {}

        def note(path: str, _forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            wrapper = wrappers[path]
            calls.setdefault(path, Subject(wrapper, args, kwargs, getattr(wrapper, "dim", 0)))
            return wrapper.module(*args, **kwargs)

        with ExitStack() as stack:
            for path, wrapper in wrappers.items():
                stack.enter_context(overriding(wrapper, "forward", partial(note, path)))
            failed = self.alone(Repairs()).error
        return {} if failed else {p: replace(c, users_wrapper=False) for p, c in calls.items()}
