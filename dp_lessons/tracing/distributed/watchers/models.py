"""Which modules are called and wrapped, and what is done to their weights outside a step."""

import re
import sys
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules import module as hooks
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from dp_lessons.introspect.torch_internals import in_backward, inner_tensors, modes_off
from ..sketches import digest, leaves
from .base import Line, RankWatch, here

_WRAPPERS = re.compile(r"^(module\.)+|_(fsdp_wrapped|checkpoint_wrapped)_module\.|_orig_mod\.")
_SCALING = ("mul_", "__imul__", "_foreach_mul_", "div_", "__itruediv__", "_foreach_div_")
_IN_PLACE = ("__setitem__", "__iadd__", "__isub__", *_SCALING)


def _is(value: Any, module: str, kind: str) -> bool:
    """Without importing a part of torch that the script has not."""
    return isinstance(value, getattr(sys.modules.get(f"torch.distributed.{module}"), kind, ()))


def _address(value: Any) -> int:
    return next((tensor.untyped_storage().data_ptr() for tensor in inner_tensors(value)), 0)


@dataclass
class _Wrapping:
    """One DistributedDataParallel."""

    at: Line | None
    layers: set[int]
    trainable: set[int]  # as it was built
    frozen: set[int]
    arrived: Counter[int] = field(default_factory=Counter)  # gradients since its last forward
    expects: bool = False  # whether that forward asked for them to be averaged


class Models:
    def __init__(self, watch: RankWatch) -> None:
        self.watch = watch
        self.called: WeakIdKeyDictionary = WeakIdKeyDictionary()  # the outermost, with weights
        self.wrappers: WeakIdKeyDictionary = WeakIdKeyDictionary()  # to a _Wrapping, or None
        self.history: WeakIdKeyDictionary = WeakIdKeyDictionary()  # a weight's {what: line}
        self.forwards, self.rows = 0, 0
        self._running: list[nn.Module] = []
        self._names: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._owners: dict[int, tuple[weakref.ref[Tensor], str]] | None = None
        self._reported: set[str] = set()
        hooks.register_module_parameter_registration_hook(self._on_parameter)
        hooks.register_module_module_registration_hook(self._on_layer)
        hooks.register_module_forward_pre_hook(self._before_forward)
        hooks.register_module_forward_hook(self._after_forward, with_kwargs=True, always_call=True)
        watch.after(lambda name: name == "backward", self._after_backward)
        watch.after(("requires_grad_", "set requires_grad").__contains__, self._after_thaw)
        watch.after(("set data", "set grad").__contains__, self._after_assignment)
        watch.after(
            lambda name: name in _IN_PLACE or re.search("[^_]_$", name) is not None,
            self._after_write,
        )

    def _on_parameter(self, module: nn.Module, name: str, weight: Tensor | None) -> None:
        if weight is not None and not self._running and not in_backward():
            self.history.setdefault(weight, {}).setdefault("made", here())

    def _on_layer(self, module: nn.Module, name: str, layer: nn.Module | None) -> None:
        if isinstance(module, DistributedDataParallel) and name == "module" and layer is not None:
            weights = list(layer.parameters())
            trainable = {id(weight) for weight in weights if weight.requires_grad}
            frozen = set(map(id, weights)) - trainable
            wrapping = _Wrapping(here(), set(map(id, layer.modules())), trainable, frozen)
            self.wrappers[module] = wrapping
            for weight in weights:
                self._note(weight, "moved", None)
                self._note(weight, "changed", None)  # what came before is the start
                if weight.requires_grad and not nn.parameter.is_lazy(weight):
                    weight.register_post_accumulate_grad_hook(
                        lambda w: wrapping.arrived.update([id(w)])
                    )
        elif _is(module, "fsdp", "FullyShardedDataParallel"):
            self.wrappers[module] = None

    def _note(self, weight: Tensor, what: str, line: Line | None) -> None:
        self.history.setdefault(weight, {})[what] = line

    def _before_forward(self, module: nn.Module, args: Any) -> None:
        if (
            not self._running
            and module not in self.called
            and next(module.parameters(), None) is not None
        ):
            self.called[module] = None
            self._owners = None
        if isinstance(module, DistributedDataParallel) and torch.is_grad_enabled():
            if wrapping := self.wrappers.get(module):
                wrapping.arrived.clear()
                wrapping.expects = module.require_backward_grad_sync
            self.watch.since_step["no_sync"] = None if module.require_backward_grad_sync else here()
        self._running.append(module)

    def _after_forward(self, module: nn.Module, args: Any, *rest: Any) -> None:
        if self._running[-1:] == [module]:
            self._running.pop()
        if self._running or module not in self.called or in_backward() or not self.watch.is_on:
            return
        inputs, noted = (args, rest[:-1]), self.watch.since_step
        with modes_off():
            rows = next((len(x) for x in leaves(inputs) if isinstance(x, Tensor) and x.dim()), 0)
            self.forwards, self.rows = self.forwards + 1, self.rows + rows
            if not torch.is_grad_enabled():
                return
            if "inputs" not in noted:
                noted |= {"inputs": digest(inputs), "rows": rows, "forward": here()}
            else:
                noted["later_inputs"] = digest(inputs, noted.get("later_inputs", 0))
        if any(each and id(module) in each.layers for each in self.wrappers.values()):
            noted["bypass"] = here()

    def _after_backward(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        self.watch.backwards += 1
        self.watch.since_step["backward"] = here()
        self._owners = None
        self.report_arrivals()

    def report_arrivals(self) -> None:
        """Log the weights for which DDP got no gradient, or more than one."""
        for wrapper, wrapping in list(self.wrappers.items()):
            if not (wrapping and wrapping.expects and wrapping.arrived):
                continue
            counts = {
                name: (wrapping.arrived[id(weight)], weight)
                for name, weight in wrapper.module.named_parameters()
                if id(weight) in wrapping.trainable and name not in wrapper.parameters_to_ignore
            }
            copes = wrapper.find_unused_parameters or wrapper.static_graph
            odd = {"unused": [name for name, (count, _) in counts.items() if not (count or copes)]}
            odd["twice"] = [name for name, (count, _) in counts.items() if count > 1]
            for event, names in odd.items():
                if names and event not in self._reported:
                    self._reported.add(event)
                    made = self.history.get(counts[names[0]][1], {}).get("made")
                    self.watch.write(event, made or wrapping.at, names=names, backward=here())
            wrapping.expects = False

    def _after_thaw(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        if isinstance(args[0], nn.Parameter) and args[0].requires_grad:
            self._note(args[0], "thawed", here())

    def _after_assignment(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        weight, value = args
        if not isinstance(weight, nn.Parameter) or value is None or self.watch.in_step:
            return
        if name == "set grad":
            self._note(weight, "gradient changed", here())
        elif not (self._running or in_backward()):
            self._note(weight, "changed", here())
            known = self.history[weight]
            if known.get("place", (weight.device, weight.dtype)) != (weight.device, weight.dtype):
                known["moved"] = known.get("moved") or here()
            known["place"] = weight.device, weight.dtype
        self._owners = None

    def _after_write(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        args = args or ((kwargs["tensor"],) if "tensor" in kwargs else ())  # as from nn.init
        if self.watch.in_step or not args or name == "requires_grad_":
            return
        with modes_off():
            targets = args[0] if isinstance(args[0], (list, tuple)) else args[:1]
            found = [hit for target in targets if (hit := self.owner_of(target))]
            line = here() if found else None
            for weight, what in found:
                self._note(weight, what, line)
            if name in _SCALING and len(args) > 1 and any(what != "changed" for _, what in found):
                factor = args[1]
                if isinstance(factor, float) or (type(factor) is Tensor and factor.numel() == 1):
                    self.watch.since_step["scaled"] = float(factor), line

    def owner_of(self, tensor: Any) -> tuple[Tensor, str] | None:
        """The weight whose memory, or whose gradient's, a tensor shares, and what a write does."""
        if self._owners is None:
            self._owners = {
                _address(value): (weakref.ref(weight), what)
                for weight in self.weights()
                for value, what in ((weight, "changed"), (weight.grad, "gradient changed"))
            }
            self._owners.pop(0, None)
        reference, what = self._owners.get(_address(tensor), (lambda: None, ""))
        return None if (weight := reference()) is None else (weight, what)

    def weights(self) -> list[Tensor]:
        """Those of every module that has been called or wrapped."""
        found = (w for module in (*self.called, *self.wrappers) for w in module.parameters())
        return [
            w
            for w in {id(w): w for w in found}.values()
            if w.is_leaf and not nn.parameter.is_lazy(w)
        ]

    def describe(self, weights: list[Tensor]) -> list[tuple[str, str]]:
        """Each weight's name, or "", and a label that is equal on the ranks that hold copies."""
        key = len(self.called), len(self.wrappers)
        if any(self._names.get(weight, (None,))[0] != key for weight in weights):
            self._name_all(weights, key)
        return [self._names[weight][1:] for weight in weights]

    def _name_all(self, weights: list[Tensor], key: tuple[int, int]) -> None:
        names: dict[int, str] = {}
        parts: dict[int, str] = {}
        for module in (*self.called, *self.wrappers):
            for name, weight in module.named_parameters():
                names[id(weight)] = max(names.get(id(weight), ""), _WRAPPERS.sub("", name), key=len)
        for wrapper, wrapping in self.wrappers.items():
            for name, weight in wrapper.module.named_parameters():
                if wrapping is None:
                    parts.setdefault(id(weight), self._fsdp_part(wrapper))
                elif name in wrapper.parameters_to_ignore:
                    parts[id(weight)] = f"own {self.watch.rank}"
                else:
                    parts[id(weight)] = f"ddp {dist.get_process_group_ranks(wrapper.process_group)}"
                    known = self.history.setdefault(weight, {})
                    known.setdefault("place", (weight.device, weight.dtype))
                    known["wrapped"] = wrapping.at
                    known["frozen"] = id(weight) in wrapping.frozen
                    known["added"] = not known["frozen"] and id(weight) not in wrapping.trainable
        for weight in weights:
            part = _mesh_part(weight) if _is(weight, "tensor", "DTensor") else parts.get(id(weight))
            self._names[weight] = key, names.get(id(weight), ""), part or "plain"

    def _fsdp_part(self, wrapper: Any) -> str:
        strategy, group = wrapper.sharding_strategy.name, wrapper.process_group
        if strategy == "NO_SHARD":
            return f"copy {dist.get_process_group_ranks(group)}"
        return f"shard {group.rank() if 'HYBRID' in strategy else self.watch.rank}"

    def shares_out_data(self) -> bool:
        """Whether a wrapper averages gradients, so that ranks are meant to get different data."""
        return bool(self.wrappers) or any(
            _is(layer, "fsdp", "FSDPModule") for module in self.called for layer in module.modules()
        )


def _mesh_part(weight: Any) -> str:
    places = zip(weight.device_mesh.get_coordinate() or (), weight.placements, strict=False)
    held = [at for at, placement in places if not placement.is_replicate()]
    return f"{'shard' if held else 'copy'} {held} of {weight.device_mesh.mesh.tolist()}"
