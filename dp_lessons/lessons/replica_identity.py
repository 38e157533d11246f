"""Lesson 07: only what is reached through `self` at call time belongs to the replica."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dp_lessons.exercises import Exercise, Lesson, Mistake, Question, predictions
from dp_lessons.exercises.trial import Trial, layers


class Routes(nn.Module):
    """Five routes to one layer."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(3, 3)
        self.method = self.find
        self.closure = lambda: self.layer
        self.function = Routes.find
        self.listed = [self.layer]

    def find(self) -> nn.Module:
        return self.layer


class Stages(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(width, 5), nn.Tanh())
        self.head = nn.Linear(5, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.trunk(x))


ORIGINAL = Mistake(
    "reaches the original",
    "Replica 1 is using the weights on GPU 0. Whatever captured `self` or a layer in `__init__` "
    "captured the original's.",
)


def _owner(route: Any) -> str:
    original = Routes().cuda()
    replica = nn.parallel.replicate(original, [0, 1])[1]
    return "original" if route(replica) is original.layer else "replica"


def _test_parameters(make: Any, t: Trial) -> None:
    model = make(t.width)
    pixels = torch.randint(256, (t.rows, t.width), dtype=torch.uint8)
    for dtype in (torch.float32, torch.float64):
        t.now(f"for a {dtype} model", pixels=pixels)
        expected = model.to("cpu", dtype).linear(pixels.to(dtype) / 255)
        t.close("the output", t.call(model, pixels), expected, tolerance=1e-5)


def _test_bound_method(make: Any, t: Trial) -> None:
    for mode, model in {mode: make(t.width, mode) for mode in ("add", "gate")}.items():
        x = t.batch()
        t.now(x=x, mode=mode)
        twin = copy.deepcopy(model.linear)
        expected = x + twin(x) if mode == "add" else x * twin(x).sigmoid()
        start = len(t.watch.runs)
        out = t.call(model, x)
        borrowed = any(run.module is model.linear for run in t.watch.runs[start:])
        t.require(not borrowed, "the replicas ran the original's layer", ORIGINAL)
        t.close("the output", out, expected)
        t.gradients(out, {"the weight": model.linear.weight}, expected, {"": twin.weight})


def _test_plain_list(make: Any, t: Trial) -> None:
    depth = t.width - 1
    model, x = make(t.width, depth), t.batch()
    t.now(x=x, depth=depth)
    advice = (
        "Torch must see `depth` different layers. Those in a plain list are never trained or saved."
    )
    mistake = Mistake("layers not registered", advice)
    t.equal("the number of parameters", len(list(model.parameters())), 2 * depth, mistake)
    twins = [copy.deepcopy(m).cpu() for m in model.modules() if isinstance(m, nn.Linear)]
    expected = x
    for twin in twins:
        expected = expected + twin(expected).tanh()
    out = t.call(model, x)
    t.close("the output", out, expected)
    t.gradients(
        out, {"the first weight": next(model.parameters())}, expected, {"": twins[0].weight}
    )


def _test_hooks(features_of: Any, t: Trial) -> None:
    twin = Stages(t.width)
    model = copy.deepcopy(twin).cuda()
    in_order = list(range(t.gpus))
    shuffled = [0, *in_order[:0:-1]]
    for name, rows, ids in [("trunk", t.rows, in_order), ("trunk.0", t.gpus + 1, shuffled)]:
        wrapped = nn.DataParallel(model, ids)
        x = t.batch(rows, t.width)
        t.now(x=x, device_ids=ids)
        expected = twin.get_submodule(name)(x)
        layer = model.get_submodule(name)
        with t.parallel(layers(Stages)):
            features = features_of(wrapped, layer, x.cuda())
        advice = "The rows are in the order in which the threads happened to finish."
        known = {Mistake("order of arrival", advice): torch.cat(expected.chunk(t.gpus)[::-1])}
        advice = "The hook fires once in each replica, and each call sees one shard."
        t.close("the result", features, expected, known, wrong_shape=Mistake("one shard", advice))
        t.equal("the result's device", str(features.device), "cuda:0")
        t.gradients(
            features,
            {"the first weight": next(model.parameters())},
            expected,
            {"": next(twin.parameters())},
        )
        # A handle is the public way to see the hooks that a module has.
        with layer.register_forward_hook(lambda *_: None) as handle:
            hooks = len(handle.hooks_dict_ref() or ())
        advice = "A forgotten hook fires on every later call, and keeps its tensors alive."
        t.require(hooks == 1, "the hook was still registered", Mistake("hook left behind", advice))


_CAPTURED = "This was made in `__init__`. Which object was `self` then?"
_LOOKED_UP = "Nothing is captured here: the layer is looked up on the replica, at call time."

LESSON = Lesson(
    "07_replica_identity",
    "Replica identity",
    "`StopIteration`; replica 1 uses GPU 0's weights; hooks see half a batch",
    (
        Exercise(
            "replica-identity/whose",
            "Whose layer?",
            answer="reaches",
            kind="predict",
            points=1,
            minutes=4,
            test=predictions(
                {
                    key: Question(partial(_owner, route), nudge)
                    for key, route, nudge in [
                        ("self.find()", lambda r: r.find(), _LOOKED_UP),
                        ("self.method()", lambda r: r.method(), _CAPTURED),
                        ("self.closure()", lambda r: r.closure(), _CAPTURED),
                        ("self.function(self)", lambda r: r.function(r), _LOOKED_UP),
                        ("self.listed[0]", lambda r: r.listed[0], "The list is shared as it is."),
                    ]
                },
                choices=("replica", "original"),
            ),
            hints=(
                "A replica gets the original's attributes as they are. Only registered ones are "
                "replaced.",
                "A bound method is a function together with the object that it was taken from.",
            ),
        ),
        Exercise(
            "replica-identity/parameters",
            "Ask a replica for its dtype",
            answer="PixelNet",
            points=2,
            minutes=4,
            test=_test_parameters,
            errors={
                "StopIteration": Mistake(
                    "asks parameters()", "A replica's `parameters()` is empty."
                ),
                "same dtype": Mistake(
                    "stale dtype", "That dtype was right until someone called `.double()`."
                ),
            },
            hints=(
                "The replica's weights exist. They are just not listed.",
                "Name a weight directly, inside `forward`.",
            ),
        ),
        Exercise(
            "replica-identity/bound-method",
            "Choose a method without binding it",
            answer="Mixer",
            points=2,
            minutes=5,
            test=_test_bound_method,
            errors={"same device": ORIGINAL},
            hints=(
                "Which routes in exercise 1 reached the replica?",
                "Store something that does not contain `self`: a name, or a plain function.",
            ),
        ),
        Exercise(
            "replica-identity/plain-list",
            "Layers in a list",
            answer="Stack",
            points=2,
            minutes=4,
            test=_test_plain_list,
            errors={"same device": ORIGINAL},
            hints=(
                "How many parameters does `Stack(3, 2)` have, according to torch?",
                "`torch.nn` has a list that is itself a module.",
            ),
        ),
        Exercise(
            "replica-identity/hooks",
            "Features of the whole batch",
            answer="features_of",
            points=4,
            minutes=12,
            test=_test_hooks,
            errors={
                "same device": Mistake(
                    "shards on different GPUs", "Each shard is on its own GPU. Bring them together."
                )
            },
            hints=(
                "The hook fires once in each replica, in any order. What tells you which replica "
                "it is in?",
                "Save each output under `output.device.index`, then move and join them in the "
                "order of `wrapped.device_ids`.",
            ),
        ),
    ),
)
