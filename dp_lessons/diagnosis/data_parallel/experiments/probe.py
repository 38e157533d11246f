"""The function mode under which a module runs while it is diagnosed.

It lets forward carry on past a misplaced tensor, so that one run shows every such fault. And it
swaps batch normalisation for a per-sample one, so that whatever still differs is something else.
"""

from collections.abc import Callable, Iterable, MutableMapping
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from dp_lessons.gpus.torch_versions import redispatch_function
from dp_lessons.introspect.places import Place, layers
from dp_lessons.introspect.snapshots import attributes, frozen
from dp_lessons.introspect.source_lines import Site, current_site, is_tool, model_frames
from dp_lessons.introspect.values import map_tensors, tensors_in
from dp_lessons.tracing.data_parallel.device_watch import (
    DeviceWatch,
    is_in_place,
    on_device,
    op_name,
)
from .fixed_random import FixedRandom

_FUNCTIONAL = ("input", "running_mean", "running_var", "weight", "bias", "training")
Weights = MutableMapping[int, torch.Tensor]  # by id: weights, and what is made of them alone
_NATIVE = ("input", "weight", "bias", "running_mean", "running_var", "training")


@dataclass(eq=False)
class Operation:
    """One operation of a logged run."""

    name: str
    site: Site | None
    layer: str
    operands: list[torch.Tensor]
    sources: list["Operation | None"]  # the step that last wrote each operand
    numbers: list[Any]  # the arguments that are plain numbers
    results: list[torch.Tensor]
    values: list[torch.Tensor]  # copies, which later changes in place do not reach
    indexed_axis: int  # for `x[...]`, where its first tensor index stands
    foreign: bool  # it drew free random numbers, or took data from NumPy


def _batch_norm_operands(
    func: Any, args: Any, kwargs: Any, weights: Weights
) -> dict[str, Any] | None:
    """The arguments by name, if this call normalises with the statistics of the batch."""
    if op_name(func) != "batch_norm":
        return None
    names = _FUNCTIONAL if isinstance(func, FunctionType) else _NATIVE
    given = dict(zip(names, args, strict=False)) | kwargs
    return given if given.get("training") and id(given["input"]) not in weights else None


def _follow_weights(weights: Weights, args: Any, kwargs: Any, result: Any) -> None:
    operands = [id(tensor) in weights for tensor in tensors_in((args, kwargs))]
    if operands and all(operands):
        weights.update((id(tensor), tensor) for tensor in tensors_in(result))


def _per_sample_norm(func: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    with torch.no_grad():  # the real call still raises what it would, and updates its buffers
        dtype = func(*args, **kwargs).dtype
    given = _batch_norm_operands(func, args, kwargs, {}) or {}
    x = given["input"]
    weight, bias = map_tensors(lambda t: t.to(x.dtype), (given.get("weight"), given.get("bias")))
    if x.shape[1:].numel() >= 8:
        return F.group_norm(x, 1, weight, bias).to(dtype)
    # Normalising a handful of numbers would wipe out the signal.
    return F.batch_norm(x, x.new_zeros(x.size(1)), x.new_ones(x.size(1)), weight, bias).to(dtype)


class Recomputing(TorchFunctionMode):
    """For backward: a checkpointed block must be recomputed the way `Probe` ran it."""

    def __init__(self, probes: Iterable["Probe"]) -> None:
        super().__init__()
        self._weights = {key: value for probe in probes for key, value in probe.weights.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _batch_norm_operands(func, args, kwargs, self._weights):
            return _per_sample_norm(func, *args, **kwargs)
        if func is torch.autograd.backward:
            with self:  # a mode is off inside the call that it handles
                return redispatch_function(func, types, args, kwargs)
        _follow_weights(self._weights, args, kwargs, result := func(*args, **kwargs))
        return result


class Probe(DeviceWatch):
    """Watches one thread. With `logged`, it keeps every operation in `steps`."""

    def __init__(
        self,
        replica: int,
        module: nn.Module,
        places: Callable[[], list[Place]],
        logged: bool = False,
        after_each: Callable[[], None] | None = None,
    ) -> None:
        super().__init__(replica, torch.device("cuda", torch.cuda.current_device()), places)
        self.fixed_random = FixedRandom()
        self.normalised: dict[str, Site | None] = {}  # the layers that used batch statistics
        held = (value for value in attributes(module).values() if isinstance(value, torch.Tensor))
        self.weights: Weights = WeakValueDictionary({id(tensor): tensor for tensor in held})
        self.calls = 0
        self.steps: list[Operation] = []
        self.writer: dict[int, Operation] = {}
        self._layers = {id(layer): path for path, layer in layers(module).items()}
        self._logged, self._after_each = logged, after_each

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, run, free_draws = kwargs or {}, func, self.fixed_random.free_draws
        self.calls += 1
        if _batch_norm_operands(func, args, kwargs, self.weights):
            self.normalised.setdefault(self._running_layer(), current_site())
            run = partial(_per_sample_norm, func)
        result = super().__torch_function__(run, types, args, kwargs)
        _follow_weights(self.weights, args, kwargs, result)
        if self._logged:
            self._log(func, args, kwargs, result, self.fixed_random.free_draws > free_draws)
        if self._after_each:
            self._after_each()
        return result

    def failed(self, error: Exception, func: Any, args: Any, kwargs: Any) -> Any:
        """Try the operation again with its operands moved. If that works, they were the cause."""
        if misplaced := self.misplaced(args, kwargs):
            target = next(tensors_in(args), None) if is_in_place(func) else None
            device = self.home if target is None else target.device
            moves = [partial(on_device, device)]
        elif "cpu" in str(error).lower():
            moves = [partial(_on_cpu, tensor) for tensor in tensors_in((args, kwargs))]
        else:
            raise error
        for move in moves:
            try:
                result = func(*move(args), **move(kwargs))
            except (RuntimeError, TypeError):
                continue
            self.blame(error, misplaced or [move.args[0]], wants_cpu=not misplaced)
            return result
        raise error

    def _running_layer(self) -> str:
        for frame in model_frames():
            code = frame.f_code
            if code.co_varnames[:1] == ("self",) and not is_tool(code.co_filename):
                path = self._layers.get(id(frame.f_locals.get("self")))
                if path is not None:
                    return path
        return ""

    def _log(self, func: Any, args: Any, kwargs: Any, result: Any, random: bool) -> None:
        results = list(tensors_in(args[0] if op_name(func) == "__setitem__" else result))
        if not results:
            return
        operands = list(tensors_in((args, kwargs)))
        index = args[1] if len(args) > 1 and isinstance(args[1], tuple) else ()
        step = Operation(
            op_name(func),
            current_site(),
            self._running_layer(),
            operands,
            [self.writer.get(id(operand)) for operand in operands],
            [value for value in (*args, *kwargs.values()) if isinstance(value, int | float)],
            results,
            [frozen(result) for result in results],
            next((at for at, part in enumerate(index) if isinstance(part, torch.Tensor)), 0),
            random or any(isinstance(value, np.ndarray) for value in args),
        )
        self.steps.append(step)
        self.writer.update((id(tensor), step) for tensor in results)


def _on_cpu(chosen: torch.Tensor, value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.cpu() if tensor is chosen else tensor, value)
