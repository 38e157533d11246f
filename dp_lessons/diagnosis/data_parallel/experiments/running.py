"""Run the module once, on one device or under the real DataParallel, and keep what happened."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from dp_lessons import gpus as devices
from dp_lessons.diagnosis.compare import match_all, opened
from dp_lessons.diagnosis.data_parallel.experiments.fixed_random import FixedRandom
from dp_lessons.diagnosis.data_parallel.experiments.probe import Probe, Recomputing
from dp_lessons.diagnosis.data_parallel.experiments.repairs import Repairer, Repairs, chunk_sizes
from dp_lessons.diagnosis.data_parallel.experiments.runs import ParallelRun, Run, Subject
from dp_lessons.diagnosis.data_parallel.experiments.stand_ins import (
    StandInCall,
    generator_state,
    set_generator_state,
    with_stand_ins,
)
from dp_lessons.gpus.patches.replicas import scheduled_replicas
from dp_lessons.introspect.places import join, layers, reachable
from dp_lessons.introspect.snapshots import Snapshot
from dp_lessons.introspect.source_lines import call_model, current_site
from dp_lessons.introspect.values import has_numbers, named_arguments, tensors_in
from dp_lessons.tracing.data_parallel.observer import Call
from dp_lessons.tracing.data_parallel.outputs import aligned, problem


@contextmanager
def prepared(subject: Subject, gpus: int, repairs: Repairs) -> Iterator[StandInCall]:
    """The subject on cuda:0 with its wrapper set for `gpus` devices, until the block ends."""
    with (
        with_stand_ins(subject.wrapper, subject.args, subject.kwargs, repairs.double) as stand_ins,
        devices.using_gpus(gpus),
        torch.cuda.device(0),
    ):
        subject.wrapper.device_ids, subject.wrapper.output_device = list(range(gpus)), 0
        subject.wrapper.src_device_obj, subject.wrapper.dim = torch.device("cuda", 0), subject.dim
        for path, layer in layers(subject.module).items():
            if path in repairs.evaluating:
                layer.training = False
        yield stand_ins


def on_one_device(
    subject: Subject, repairs: Repairs, *, calls: int = 1, backward: bool = False, log: bool = False
) -> Run:
    """Call the bare module; with several `calls`, the run describes the last."""
    module = subject.module
    with prepared(subject, 1, repairs) as stand_ins:
        run, states = Run(stand_ins), _states(stand_ins)
        probe = Probe(0, module, lambda: reachable(module, stand_ins.args, stand_ins.kwargs), log)
        run.probes[0] = probe
        try:
            _initialise_lazy_layers(module, stand_ins)
            for _ in range(calls):
                run.assigned_at.clear()
                given = _snapshot_of_arguments(module, stand_ins)
                before = Snapshot(module)
                with _noting_assignments(module, run), probe.fixed_random, probe:
                    result = call_model(module, stand_ins.args, stand_ins.kwargs)
        except Exception as error:
            run.error = error
            return run
        run.outputs, run.changes = dict(opened(result)), before.changes()
        run.argument_changes = given.changes()
        run.random = probe.fixed_random.free_draws > 0 or repr(_states(stand_ins)) != repr(states)
        if backward:
            _backward(run, run.outputs)
    return run


def in_parallel(
    subject: Subject,
    gpus: int,
    repairs: Repairs,
    reference: Run,
    *,
    calls: int = 1,
    backward: bool = False,
    log: bool = False,
    overlap: Callable[[], None] | None = None,
) -> ParallelRun:
    """Call the wrapper. With `overlap` the replicas do, and it is called after each operation."""
    with prepared(subject, gpus, repairs) as stand_ins:
        repairer, states = Repairer(subject.wrapper, repairs), _states(stand_ins)
        lazy = _lazy_layer(subject.module)
        if lazy is not None and repairer.use("created-in-forward", lazy):
            _initialise_lazy_layers(subject.module, stand_ins)
        probes: dict[int, Probe] = {}

        @contextmanager
        def around(index: int) -> Iterator[None]:
            if calls == 1:  # each replica draws the numbers that one device drew
                for generator, state in zip(stand_ins.generators, states, strict=True):
                    set_generator_state(generator, state)
            places = partial(reachable, subject.module, *call.shards[index])
            probes[index] = probe = Probe(index, call.replicas[index], places, log, overlap)
            with probe.fixed_random, probe:
                yield

        given = _snapshot_of_arguments(subject.module, stand_ins)
        for _ in range(calls):
            with repairer.applied(), scheduled_replicas(overlap is not None):
                call = Call(
                    subject.wrapper, stand_ins.args, stand_ins.kwargs, repairs.watch_weights
                )
                call.run(around)
        run = ParallelRun(stand_ins, call.error, gpus=gpus, call=call, repairer=repairer)
        run.probes, run.changes = dict(sorted(probes.items())), call.changes
        run.argument_changes = given.changes()
        run.rows = _rows(subject, call, repairs, gpus)
        if not run.error:
            _match_outputs(run, reference)
            if backward:
                rebuilt = {path: found.rebuilt for path, found in run.matches.items()}
                _backward(
                    run, {p: run.parts.get(p) if t is None else t for p, t in rebuilt.items()}
                )
    return run


def _states(stand_ins: StandInCall) -> list[Any]:
    return [generator_state(generator) for generator in stand_ins.generators]


def _snapshot_of_arguments(module: nn.Module, stand_ins: StandInCall) -> Snapshot:
    return Snapshot(SimpleNamespace(**named_arguments(module, stand_ins.args, stand_ins.kwargs)))


def _lazy_layer(module: nn.Module) -> str | None:
    lazy = nn.modules.lazy.LazyModuleMixin
    return next((path for path, layer in layers(module).items() if isinstance(layer, lazy)), None)


def _initialise_lazy_layers(module: nn.Module, stand_ins: StandInCall) -> None:
    if _lazy_layer(module) is not None:
        with torch.random.fork_rng([0]), torch.no_grad(), Probe(0, module, list):
            torch.manual_seed(0)
            call_model(module, stand_ins.args, stand_ins.kwargs)


@contextmanager
def _noting_assignments(module: nn.Module, run: Run) -> Iterator[None]:
    """Note the user's line for each assignment to one of the module's layers."""
    paths = {id(layer): path for path, layer in layers(module).items()}
    assign = nn.Module.__setattr__

    def noting(layer: nn.Module, name: str, value: Any) -> None:
        if id(layer) in paths:
            run.assigned_at[join(paths[id(layer)], name)] = current_site()
        assign(layer, name, value)

    nn.Module.__setattr__ = noting  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        nn.Module.__setattr__ = assign  # type: ignore[method-assign]


def _rows(subject: Subject, call: Call, repairs: Repairs, gpus: int) -> list[int]:
    if repairs.plan.shares:
        return chunk_sizes(repairs.plan.batch, gpus)
    shards = [Subject(subject.wrapper, *shard, subject.dim) for shard in call.shards]
    return [shard.batch or 0 for shard in shards]


def _match_outputs(run: ParallelRun, reference: Run) -> None:
    call = run.call
    run.outputs = call.output if run.repairer.flattened else dict(opened(call.output))
    returned = [dict(opened(result)) for result in call.results]
    for path in returned[0] if returned else ():
        run.parts[path] = [leaves.get(path) for leaves in returned]
    leaves = aligned(call.results) if call.results else ()
    unlike = tuple(path for path, parts in leaves if problem(parts, call.dim) == "structure")
    if not unlike and type(call.wrapped).gather is nn.DataParallel.gather and returned:
        odd = reference.outputs.keys() ^ run.parts.keys()
        run.resized = {path.rpartition("[")[0] for path in odd if path.endswith("]")}
        unlike = tuple(run.resized)
    expected = {
        path: value for path, value in reference.outputs.items() if not path.startswith(unlike)
    }
    run.matches = match_all(expected, run.outputs, run.parts, run.rows)


def _backward(run: Run, outputs: dict[str, Any]) -> None:
    """Send a fixed, irregular gradient into each output: a plain sum would hide too much."""
    tensors: list[torch.Tensor] = []
    gradients = []
    for output in outputs.values():
        for tensor in tensors_in(output):
            if tensor.requires_grad and has_numbers(tensor):
                ramp = torch.arange(tensor.numel(), device="cpu", dtype=torch.float64)
                weights = (ramp * ramp * 0.7 + ramp + 1 + len(tensors)).sin()
                tensors.append(tensor)
                gradients.append(weights.view(tensor.shape).to(tensor.device, tensor.dtype))
    try:
        if tensors:
            with FixedRandom(), Recomputing():
                torch.autograd.backward(tensors, gradients)
    except Exception as error:
        run.backward_error = error
    else:
        run.gradients = {path: tensor.grad for path, tensor in run.stand_ins.trainable.items()}
