"""The runs of one diagnosis, with the single-device references kept for reuse."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from torch import nn

from dp_lessons.introspect.values import map_tensors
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

    def calls_of(self, wrappers: dict[str, nn.DataParallel]) -> list[tuple[str, Subject]]:
        """The calls that the module's wrapped parts get, less those that only repeat another."""
        calls: dict[object, tuple[str, Subject]] = {}

        def note(path: str, _forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            wrapper = wrappers[path]
            call = Subject(wrapper, args, kwargs, getattr(wrapper, "dim", 0), users_wrapper=False)
            form = repr(map_tensors(lambda tensor: tensor.shape, (args, kwargs)))
            calls.setdefault((path, form), (path, call))
            return wrapper.module(*args, **kwargs)

        with ExitStack() as stack:
            for path, wrapper in wrappers.items():
                stack.enter_context(overriding(wrapper, "forward", partial(note, path)))
            return [] if self.alone(Repairs()).error else list(calls.values())
