"""Each optimizer step: the weights around it, their gradients, and its state and settings."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from dp_lessons.introspect.torch_internals import TOTAL_NORM, modes_off
from ..sketches import Sketch, sketch
from .base import Line, RankWatch, here
from .models import Models

_UNTIL_NEXT_STEP = ("changed", "gradient changed")


@dataclass
class _Known:
    key: str  # the same on every rank
    made: Line | None
    steps: int = 0
    scheduled: Line | None = None
    loaded: Line | None = None


def _settings(optimizer: Optimizer) -> dict[str, Any]:
    several = len(optimizer.param_groups) > 1
    return {
        f"{name} of group {number}" if several else name: value.item()
        if torch.is_tensor(value)
        else value
        for number, group in enumerate(optimizer.param_groups)
        for name, value in group.items()
        if isinstance(value, (int, float))
        or (isinstance(value, Tensor) and value.numel() == 1)
        or (name == "betas" and not torch.is_tensor(value[0]))
    }


class Steps:
    """`on_step` gets how many steps an optimizer has made."""

    def __init__(self, watch: RankWatch, models: Models, on_step: Callable[[int], None]) -> None:
        self.watch, self.models, self._on_step = watch, models, on_step
        self._known: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._made: Counter[Line | None] = Counter()
        self._before: dict[int, Sketch | None] = {}
        self._depth = 0
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        watch.after_method(Optimizer, "__init__", lambda _, made, *a, **k: self._know(made))
        watch.after_method(Optimizer, "load_state_dict", self._after_load)
        watch.after_method(*TOTAL_NORM, self._after_norm)
        for kind in vars(lr_scheduler).values():
            if isinstance(kind, type) and "step" in vars(kind) and kind is not Optimizer:
                watch.after_method(kind, "step", self._after_schedule)

    def _know(self, optimizer: Optimizer) -> Any:
        if optimizer not in self._known:
            line = here()
            self._made[line] += 1
            self._known[optimizer] = _Known(f"{line} {self._made[line]}", line)
        return self._known[optimizer]

    def _after_load(self, result: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        self._know(optimizer).loaded = here()

    def _after_schedule(self, result: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        self._know(scheduler.optimizer).scheduled = here()

    def _after_norm(self, norm: Tensor, *args: Any, **kwargs: Any) -> None:
        if type(norm) is Tensor:  # a DTensor's is of all shards
            self.watch.since_step.setdefault("clipped", []).append((norm.item(), here()))

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._depth += 1
        if self._depth == 1:  # ZeRO, for one, steps another optimizer inside its own step
            has_closure = any(map(callable, (*args[1:], *kwargs.values())))
            self.watch.in_step = not has_closure  # which runs the script's forward and backward
            with modes_off():
                self._before = {id(weight): sketch(weight) for weight in _weights(optimizer)}

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._depth -= 1
        if self._depth or not self.watch.is_on:
            return
        watch, known, weights = self.watch, self._know(optimizer), _weights(optimizer)
        known.steps += 1
        noted, watch.since_step, watch.in_step = watch.since_step, {}, False
        described = self.models.describe(weights)
        with modes_off():
            seen: Counter[str] = Counter()
            entries = {}
            for place, (weight, (name, part)) in enumerate(zip(weights, described, strict=True)):
                name = name or f"parameter {place}"
                seen[name] += 1
                name += f" ({seen[name]})" if seen[name] > 1 else ""
                entries[name] = self._entry(optimizer, weight, part)
            if not any(entry["gradient"] for entry in entries.values()) or not all(
                n for n, _ in described
            ):
                noted |= self._strays(weights, list(entries))
            settings = _settings(optimizer)
        noted["draws"] = [
            d for d in noted.get("draws", {}).values() if d["backwards"] < watch.backwards
        ]
        noted["averaged_last"] = noted.pop("averaged_in", None) == watch.backwards
        watch.write(
            "step",
            here(),
            optimizer=known.key,
            number=known.steps,
            made=known.made,
            scheduled=known.scheduled,
            loaded=known.loaded,
            settings=settings,
            weights=entries,
            shared_calls=watch.shared_calls,
            shares_out_data=self.models.shares_out_data(),
            **noted,
        )
        self._on_step(known.steps)

    def _entry(self, optimizer: Optimizer, weight: Tensor, part: str) -> dict[str, Any]:
        history = self.models.history.get(weight, {})
        state = optimizer.state.get(weight, {})
        entry = {
            "part": part,
            "shape": list(weight.shape),
            "before": self._before.get(id(weight)),
            "gradient": sketch(weight.grad),
            "after": sketch(weight),
            "state": {str(k): sketch(v) for k, v in state.items() if isinstance(v, Tensor)},
            "history": {
                what: list(fact) if isinstance(fact, tuple) else fact  # as a line is in JSON
                for what, fact in history.items()
                if fact and what != "place"
            },
        }
        for what in _UNTIL_NEXT_STEP:
            history.pop(what, None)
        return entry

    def _strays(self, weights: list[Tensor], names: list[str]) -> dict[str, list[str]]:
        """The optimizer's weights that no model has, and the models' that no optimizer has."""
        used = self.models.weights()
        held = {id(weight) for optimizer in self._known for weight in _weights(optimizer)}
        left_out = [w for w in used if id(w) not in held and w.grad is not None]
        in_use = set(map(id, used))
        pairs = zip(names, weights, strict=True)
        return {
            "stale": [name for name, w in pairs if id(w) not in in_use and w.grad is None],
            "left_out": [name for name, _ in self.models.describe(left_out)],
        }


def _weights(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]
