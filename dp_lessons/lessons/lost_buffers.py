"""Lesson 02: what a replica writes to `self` is thrown away with it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dp_lessons.exercises import Exercise, Lesson, Mistake, Question, predictions
from dp_lessons.exercises.trial import Trial, is_close
from dp_lessons.introspect.values import tensors_in


class ForumRenorm(nn.Module):
    """Batch renormalisation for inputs of shape (rows, features, ...)."""

    running_mean: Tensor
    running_std: Tensor

    def __init__(self, features: int, momentum: float = 0.1, rate: float = 0.01) -> None:
        super().__init__()
        self.momentum, self.rate = momentum, rate
        self.weight = nn.Parameter(torch.ones(features))
        self.bias = nn.Parameter(torch.zeros(features))
        self.register_buffer("running_mean", torch.zeros(features))
        self.register_buffer("running_std", torch.ones(features))
        self.r_max = 1.0  # how far the correction may go; relaxed as training goes on
        self.d_max = 0.0

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(1, -1)
        if self.training:
            rows = x.flatten(0, -2)
            mean, std = rows.mean(0), (rows.var(0, correction=0) + 1e-5).sqrt()
            with torch.no_grad():
                r = (std / self.running_std).clamp(1 / self.r_max, self.r_max)
                d = ((mean - self.running_mean) / self.running_std).clamp(-self.d_max, self.d_max)
                self.running_mean = self.running_mean + self.momentum * (mean - self.running_mean)
                self.running_std = self.running_std + self.momentum * (std - self.running_std)
                self.r_max = min(self.r_max + self.rate * len(x), 3.0)
                self.d_max = min(self.d_max + self.rate * len(x), 5.0)
            x = (x - mean) / std * r + d
        else:
            x = (x - self.running_mean) / self.running_std
        return (x * self.weight + self.bias).movedim(-1, 1)


class Writer(nn.Module):
    """Tries six ways of remembering that forward ran."""

    a: Tensor
    b: Tensor
    c: Tensor
    d: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in "abcd":
            self.register_buffer(name, torch.zeros(1))
        self.count = 0
        self.log: list[int] = []

    def forward(self, x: Tensor) -> Tensor:
        self.a = self.a + 1
        self.b += 1
        self.c = self.c.lerp(torch.ones_like(self.c), 0.5)
        self.d.data = self.d + 1
        self.count += 1
        self.log.append(1)
        return x


LOST = Mistake(
    "update is lost",
    "Replica 0 may well have computed a new value. What happens to a replica when forward "
    "returns, and what does it share with your module?",
)
UNDETACHED = Mistake(
    "update is not detached",
    "A buffer that is updated from tensors with gradients joins this step's graph and drags it "
    "into the next step. Keep autograd out of the update.",
)
IN_EVAL = Mistake("updates in eval mode", "Evaluation data must not leak into the layer's state.")
BY_SHARD = Mistake(
    "advances by shard size",
    "Inside a replica `len(x)` is the size of one shard, so the pace depends on the GPU count.",
)
UNWEIGHTED = Mistake(
    "unweighted mean of shards", "The shards differ in size. Should each get the same say?"
)
WITHIN_SHARDS = Mistake(
    "averages the shards' spreads",
    "This is the spread within the shards. If each shard were constant but they differed from "
    "one another, what would you get, and what should you get?",
)
UNGATHERABLE = Mistake(
    "summary cannot be gathered",
    "Gather takes only tensors on the replica's GPU, not plain numbers or CPU tensors.",
)
GRAPH_ERRORS = {"second time|inplace operation|in-place|modified inplace": UNDETACHED}


def _survives(name: str) -> bool:
    writer = Writer().cuda()
    nn.DataParallel(writer)(torch.ones(4, 1).cuda())
    return bool(getattr(writer, name))


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    rows = x.detach().movedim(1, -1).flatten(0, -2)
    return rows.mean(0), (rows.var(0, correction=0) + 1e-5).sqrt()


def _statistics(layer: Any) -> tuple[Tensor, Tensor]:
    return layer.running_mean.detach().cpu().clone(), layer.running_std.detach().cpu().clone()


def _require_detached(layer: Any, t: Trial) -> None:
    for name in ("running_mean", "running_std"):
        t.require(not getattr(layer, name).requires_grad, f"{name} required grad", UNDETACHED)


def _require_frozen_in_eval(layer: Any, t: Trial, call: Callable[[Tensor], Tensor]) -> None:
    x = t.batch()
    t.now("in eval mode", x=x)
    mean, std = _statistics(layer.eval())
    out = call(x)
    t.close("running_mean", layer.running_mean, mean, otherwise=IN_EVAL)
    t.close("running_std", layer.running_std, std, otherwise=IN_EVAL)
    t.close("the output", out, (x - mean) / std)


def _test_in_place(layer_class: Any, t: Trial) -> None:
    momentum = 0.1 * t.gpus  # it varies, to catch a hard-coded 0.1
    layer = layer_class(t.width, momentum)
    for step in (1, 2, 3):
        x = t.batch().requires_grad_()
        t.now(f"after training step {step}", x=x, momentum=round(momentum, 1))
        before = _statistics(layer)
        out = t.call(layer, x)
        _require_detached(layer, t)
        shards = x.chunk(t.gpus)
        for name, old, of_batch, of_first_shard in zip(
            ("running_mean", "running_std"), before, _moments(x), _moments(shards[0]), strict=True
        ):
            actual = getattr(layer, name)
            # Whole-batch statistics are more than this exercise asks for, but not wrong.
            if not is_close(actual, old.lerp(of_batch, momentum)):
                t.close(name, actual, old.lerp(of_first_shard, momentum), known={LOST: old})
        expected = torch.cat(
            [(s - s.mean(0)) / (s.var(0, correction=0) + 1e-5).sqrt() for s in shards]
        )
        t.close("the output", out, expected)
        t.gradients(out, sources={"x": x}, expected=expected, twins={"x": x})
    _require_frozen_in_eval(layer, t, partial(t.call, layer))


def _test_schedule(make: Any, t: Trial) -> None:
    rate = 0.5 * t.width  # large enough to reach both ceilings
    layer = make(t.width, 0.1, rate)

    def require_limits(owner: Any, steps: int, why: Mistake | None = None) -> None:
        for name, start, ceiling in (("r_max", 1.0, 3.0), ("d_max", 0.0, 5.0)):
            by_shard = start + steps * rate * len(x.chunk(t.gpus)[0])
            known = {LOST: start, BY_SHARD: min(by_shard, ceiling)}
            t.close(
                name,
                torch.tensor(float(getattr(owner, name))),
                torch.tensor(min(start + steps * rate, ceiling)),
                None if why else {mistake: torch.tensor(v) for mistake, v in known.items()},
                otherwise=why,
            )

    for step in range(1, 7):
        x = t.batch()
        t.now(f"after training step {step}", x=x, rate=rate)
        mean, std = _statistics(layer)
        r_max, d_max = float(layer.r_max), float(layer.d_max)
        out = t.call(layer, x)
        require_limits(layer, step)
        expected = []
        for shard in x.chunk(t.gpus):
            m, s = _moments(shard)
            r, d = (s / std).clamp(1 / r_max, r_max), ((m - mean) / std).clamp(-d_max, d_max)
            expected.append((shard - m) / s * r + d)
        t.close("the output", out, torch.cat(expected))
        first = mean.lerp(_moments(x.chunk(t.gpus)[0])[0], 0.1)
        t.close("running_mean", layer.running_mean, first, {LOST: mean})
        out.square().sum().backward()
        if step == 1:
            _require_frozen_in_eval(layer, t, partial(t.call, layer))
            require_limits(layer.train(), 1, IN_EVAL)
            t.now("in a new layer loaded from state_dict()")
            resumed = make(t.width, 0.1, rate)
            resumed.load_state_dict(layer.state_dict())
            advice = "A resumed run would start the schedule again. What does state_dict() hold?"
            require_limits(resumed, 1, Mistake("schedule is not saved", advice))


def _test_whole_batch(make: Any, t: Trial) -> None:
    layer = make(t.width, 0.25)

    def step(x: Tensor) -> tuple[Tensor, int]:
        out, summary = t.call(layer, x)
        layer.update(summary)
        return out, sum(part.numel() for part in tensors_in(summary))

    sizes = []
    for number, rows in enumerate([t.rows, t.rows + 1, 4 * t.gpus, 12 * t.gpus], 1):
        x = t.batch(rows, t.width)
        if number == 2:
            x[:, 0] = 0  # a dead feature, whose spread is the 1e-5 alone
        x.requires_grad_()
        t.now(f"after training step {number}", x=x)
        mean, std = _statistics(layer)
        out, size = step(x)
        sizes.append(size)
        _require_detached(layer, t)
        shards = x.detach().chunk(t.gpus)
        means, stds = map(torch.stack, zip(*map(_moments, shards), strict=True))
        share = torch.tensor([len(shard) / rows for shard in shards])
        wrong_means = {LOST: mean, UNWEIGHTED: mean.lerp(means.mean(0), 0.25)}
        t.close("running_mean", layer.running_mean, mean.lerp(_moments(x)[0], 0.25), wrong_means)
        within = [stds.mean(0), share @ stds, (share @ stds.square()).sqrt()]
        averaged = any(is_close(layer.running_std, std.lerp(s, 0.25)) for s in within)
        t.close(
            "running_std",
            layer.running_std,
            std.lerp(_moments(x)[1], 0.25),
            {LOST: std},
            otherwise=WITHIN_SHARDS if averaged else None,
        )
        expected = torch.cat([(s - m) / d for s, m, d in zip(shards, means, stds, strict=True)])
        t.close("the output", out, expected)
    advice = "Sending every row to GPU 0 gives the right numbers, but at the cost of its memory."
    t.require(
        sizes[-1] == sizes[-2], "the summary grew with the batch", Mistake("gathers rows", advice)
    )
    _require_frozen_in_eval(layer, t, lambda x: step(x)[0])


_REBINDS = "The right-hand side is a new tensor. On which object is the name then set?"
_SURVIVORS = {
    "self.a = self.a + 1": ("a", _REBINDS),
    "self.b += 1": ("b", "For a tensor, `+=` writes into the memory that is already there."),
    "self.c = self.c.lerp(...)": ("c", f"`lerp` has no trailing underscore. {_REBINDS}"),
    "self.d.data = self.d + 1": ("d", "Replica 0's buffer is the very same tensor object."),
    "self.count += 1": ("count", "An int cannot change in place, so `+=` rebinds the name."),
    "self.log.append(1)": ("log", "Replicas are shallow copies. How many lists are there?"),
}

LESSON = Lesson(
    "02_lost_buffers",
    "Lost buffers",
    "Running statistics never move, and nothing raises",
    (
        Exercise(
            "lost-buffers/survivors",
            "Predict what survives",
            answer="survives",
            kind="predict",
            points=1,
            minutes=4,
            test=predictions(
                {k: Question(partial(_survives, n), why) for k, (n, why) in _SURVIVORS.items()},
                choices=(True, False),
            ),
            hints=(
                "For each line ask which object it changes: the replica, or something that it "
                "holds?",
                "The replica is thrown away. Only objects that your module also holds live on.",
            ),
        ),
        Exercise(
            "lost-buffers/in-place",
            "Update in place",
            answer="RunningNorm",
            points=2,
            minutes=5,
            test=_test_in_place,
            errors=GRAPH_ERRORS,
            hints=(
                "Which of the six lines in exercise 1 reached the original module?",
                "Torch's in-place methods end in an underscore, and need no `self.x =` in front.",
            ),
        ),
        Exercise(
            "lost-buffers/schedule",
            "The half that the thread missed",
            answer="BatchRenorm",
            points=3,
            minutes=10,
            test=_test_schedule,
            errors=GRAPH_ERRORS,
            hints=(
                "A float cannot be changed in place. What can, and is saved in checkpoints too?",
                "`clamp` takes 0-dim tensors as bounds, and `clamp_(max=...)` works in place.",
                "What is `len(x)` inside a replica? A step should count the same everywhere.",
            ),
        ),
        Exercise(
            "lost-buffers/whole-batch",
            "Statistics of the whole batch",
            answer="WholeBatchNorm",
            points=4,
            minutes=12,
            test=_test_whole_batch,
            errors={**GRAPH_ERRORS, "not iterable|CPU tensors": UNGATHERABLE},
            hints=(
                "Means and standard deviations of shards do not add up. Which quantities do?",
                "`update` needs to know how many rows each replica had. Only tensors on the "
                "replica's GPU can be gathered: `x.new_tensor([len(x)])` is one.",
                "The variance is the mean of the squares less the square of the mean.",
            ),
        ),
    ),
)
