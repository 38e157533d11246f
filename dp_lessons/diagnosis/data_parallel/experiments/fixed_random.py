"""Hold randomness still, so that a fault cannot hide behind dropout.

A seed would not do: shards draw other numbers than the whole batch. Here every draw gives one
fixed value, which is the same however the batch is cut. Dropout then keeps everything.
"""

from typing import Any

import torch

from dp_lessons.introspect.torch_internals import DispatchMode, named_operands

MOST_DRAWS = 500  # later draws are free, so that rejection sampling ends
_UNIFORM, _NORMAL = 0.75, 0.5  # the first passes both `rand > p_drop` and `rand < p_keep`


class FixedRandom(DispatchMode):
    """Fixes the result of each random operator that it knows, and counts the others."""

    def __init__(self) -> None:
        super().__init__()
        self.draws = 0
        self.free_draws = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return result
        given = named_operands(func, args, kwargs or {})
        name = func.overloadpacket.__name__.rstrip("_").removesuffix("_like")
        self.draws += 1
        if self.draws > MOST_DRAWS or not _fix(name, given, result):
            has_rate = any(word in name for word in ("attention", "rnn", "lstm", "gru"))
            if given.get("dropout_p") or given.get("dropout") or not has_rate:
                self.free_draws += 1
        return result


def _fix(name: str, given: dict[str, Any], result: Any) -> bool:
    """Overwrite the result of a random operator, and say whether that could be done."""
    if name == "native_dropout":
        if given["train"] is not False and given["p"] < 1:
            result[0].copy_(given["input"] / (1 - given["p"]))
            result[1].fill_(True)
    elif name in ("bernoulli", "exponential", "geometric", "log_normal", "cauchy", "poisson"):
        result.fill_(1)
    elif name in ("rand", "uniform"):
        low, high = given.get("from", 0.0), given.get("to", 1.0)
        result.fill_(low + _UNIFORM * (high - low))
    elif name in ("randn", "normal"):
        result.zero_().add_(given.get("mean", 0.0)).add_(given.get("std", 1.0), alpha=_NORMAL)
    elif name in ("randint", "random"):
        result.fill_(given.get("low", given.get("from", 0)))
    elif name == "randperm":
        result.copy_(result.sort(descending=True).values)  # not the identity, which mixes nothing
    elif name == "multinomial" and given["num_samples"] <= given["self"].size(-1):
        result.copy_(given["self"].topk(given["num_samples"]).indices)
    else:
        return False
    return True
