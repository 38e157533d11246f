"""The random numbers that a step draws, and the lines that seeded them."""

import functools
import random
from typing import Any

import numpy as np
import torch

from dp_lessons.introspect.torch_internals import in_backward, modes_off
from ..sketches import digest
from .base import RankWatch, here

# Draws whose result depends on nothing but the generator, so that equal results mean equal noise.
_TORCH = {
    "rand",
    "randn",
    "randint",
    "rand_like",
    "randn_like",
    "randint_like",
    "normal",
    "bernoulli",
}
_TORCH |= {"normal_", "uniform_", "random_", "exponential_", "bernoulli_"}
_NUMPY = ("rand", "randn", "randint", "random", "normal", "uniform", "standard_normal")
_PYTHON = ("random", "uniform", "gauss", "randint")
_MOST_LINES = 50


class Noise:
    def __init__(self, watch: RankWatch) -> None:
        self.watch = watch
        self.fetching = False  # whether a DataLoader is getting samples
        self.shuffles = 0
        self._seeded: dict[str, Any] = {}
        watch.after(_TORCH.__contains__, self._after_torch)
        watch.after(("randperm", "multinomial").__contains__, self._after_shuffle)
        for source, owner, seeds, draws in (
            ("torch", torch, ("manual_seed", "set_rng_state"), ()),
            ("torch", torch.cuda, ("manual_seed", "set_rng_state"), ()),
            ("numpy", np.random, ("seed", "set_state"), _NUMPY),
            ("python", random, ("seed", "setstate"), _PYTHON),
        ):
            for name in seeds:
                watch.after_method(owner, name, functools.partial(self._after_seed, source))
            for name in draws:
                watch.after_method(owner, name, functools.partial(self._after_draw, source))

    def _after_seed(self, source: str, result: Any, *args: Any, **kwargs: Any) -> None:
        if not in_backward():  # where checkpointing puts a generator back
            self._seeded[source] = here()

    def _after_shuffle(self, *call: Any) -> None:
        self.shuffles += 1

    def _after_torch(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        self._after_draw("torch" if kwargs.get("generator") is None else "generator", result)

    def _after_draw(self, source: str, result: Any, /, *args: Any, **kwargs: Any) -> None:
        shape: Any = getattr(result, "shape", ())
        if (
            self.watch.in_step
            or not (shape or self.fetching)
            or isinstance(result, torch.nn.Parameter)
        ):
            return
        draws, line = self.watch.since_step.setdefault("draws", {}), here()
        if line not in draws and len(draws) < _MOST_LINES:
            with modes_off():
                draws[line] = {
                    "at": line,
                    "digest": digest(result),
                    "rows": None if self.fetching else shape[0],
                    "seeded": self._seeded.get(source),
                    "backwards": self.watch.backwards,
                }
