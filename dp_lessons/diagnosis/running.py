"""Run the module once, on one device or under the real DataParallel, and keep what happened."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from dp_lessons import gpus as devices
from dp_lessons.diagnosis.compare import match_all, opened
from dp_lessons.diagnosis.dice import LoadedDice
from dp_lessons.diagnosis.probe import Probe, Recomputing
from dp_lessons.diagnosis.repairs import Repairer, Repairs, chunk_sizes
from dp_lessons.diagnosis.runs import ParallelRun, Run, Subject
from dp_lessons.diagnosis.sandbox import Loan, borrowed, generator_state, set_generator_state
from dp_lessons.diagnosis.turns import Turns
from dp_lessons.tracing.changes import Snapshot
from dp_lessons.tracing.observer import Call, overriding, reachable
from dp_lessons.tracing.outputs import aligned, problem
from dp_lessons.tracing.reach import join, layers
from dp_lessons.tracing.sites import call_model, current_site
from dp_lessons.tracing.values import has_numbers, named_arguments, tensors_in


@contextmanager
def lent(subject: Subject, gpus: int, repairs: Repairs) -> Iterator[Loan]:
    """The subject on cuda:0 with its wrapper set for `gpus` devices, until the block ends."""
    with (
        borrowed(subject.wrapper, subject.args, subject.kwargs, repairs.double) as loan,
        devices.using_gpus(gpus),
        torch.cuda.device(0),
    ):
        subject.wrapper.device_ids, subject.wrapper.output_device = list(range(gpus)), 0
        subject.wrapper.src_device_obj, subject.wrapper.dim = torch.device("cuda", 0), subject.dim
        for path, layer in layers(subject.module).items():
            if path in repairs.evaluating:
                layer.training = False
        yield loan


def on_one_device(
    subject: Subject, repairs: Repairs, *, calls: int = 1, backward: bool = False, log: bool = False
) -> Run:
    """Call the bare module; with several `calls`, the run describes the last."""
    module = subject.module
    with lent(subject, 1, repairs) as loan:
        run, states = Run(loan), _states(loan)
        probe = Probe(0, module, lambda: reachable(module, loan.args, loan.kwargs), log)
        run.probes[0] = probe
        try:
            _initialise_lazy_layers(module, loan)
            for _ in range(calls):
                run.assigned_at.clear()
                given = _snapshot_of_arguments(module, loan)
                before, started = Snapshot(module), time.perf_counter()
                with _noting_assignments(module, run), probe.dice, probe:
                    result = call_model(module, loan.args, loan.kwargs)
        except Exception as error:
            run.error = error
            return run
        run.seconds = time.perf_counter() - started
        run.outputs, run.changes = dict(opened(result)), before.changes()
        run.argument_changes = given.changes()
        run.random = probe.dice.free_draws > 0 or repr(_states(loan)) != repr(states)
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
    lockstep: Callable[[], None] | None = None,
) -> ParallelRun:
    """Call the wrapper. `lockstep`, if given, is called after each operation of each replica."""
    with lent(subject, gpus, repairs) as loan:
        repairer, states = Repairer(subject.wrapper, repairs), _states(loan)
        lazy = _lazy_layer(subject.module)
        if lazy is not None and repairer.use("created-in-forward", lazy):
            _initialise_lazy_layers(subject.module, loan)
        probes: dict[int, Probe] = {}
        turns: list[Turns] = []

        def start(apply: Any, replicas: Any, *args: Any, **kwargs: Any) -> Any:
            turns[:] = [Turns(len(replicas), bool(lockstep), 0.3 + 2 * reference.seconds)]
            return apply(replicas, *args, **kwargs)

        @contextmanager
        def around(index: int) -> Iterator[None]:
            def after_each() -> None:
                if lockstep:
                    lockstep()
                turns[0].step(index)

            with turns[0].taking(index):
                if calls == 1:  # each replica draws the numbers that one device drew
                    for generator, state in zip(loan.generators, states, strict=True):
                        set_generator_state(generator, state)
                places = partial(reachable, subject.module, *call.shards[index])
                probe = Probe(index, call.replicas[index], places, log, after_each)
                probes[index] = probe
                with probe.dice, probe:
                    yield

        given = _snapshot_of_arguments(subject.module, loan)
        for _ in range(calls):
            with repairer.applied(), overriding(subject.wrapper, "parallel_apply", start):
                call = Call(subject.wrapper, loan.args, loan.kwargs, repairs.watch_weights)
                call.run(around)
        run = ParallelRun(loan, call.error, gpus=gpus, call=call, repairer=repairer)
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


def _states(loan: Loan) -> list[Any]:
    return [generator_state(generator) for generator in loan.generators]


def _snapshot_of_arguments(module: nn.Module, loan: Loan) -> Snapshot:
    return Snapshot(SimpleNamespace(**named_arguments(module, loan.args, loan.kwargs)))


def _lazy_layer(module: nn.Module) -> str | None:
    lazy = nn.modules.lazy.LazyModuleMixin
    return next((path for path, layer in layers(module).items() if isinstance(layer, lazy)), None)


def _initialise_lazy_layers(module: nn.Module, loan: Loan) -> None:
    if _lazy_layer(module) is not None:
        with torch.random.fork_rng([0]), torch.no_grad(), Probe(0, module, list):
            torch.manual_seed(0)
            call_model(module, loan.args, loan.kwargs)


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
            with LoadedDice(), Recomputing():
                torch.autograd.backward(tensors, gradients)
    except Exception as error:
        run.backward_error = error
    else:
        run.gradients = {path: tensor.grad for path, tensor in run.loan.trainable.items()}
