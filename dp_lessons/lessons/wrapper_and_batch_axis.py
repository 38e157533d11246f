"""Lesson 08: bugs in the code around a sound model."""

import copy
import itertools
import random
from collections import OrderedDict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dp_lessons.exercises import Exercise, Lesson, Mistake, raises
from dp_lessons.exercises.trial import Trial, layers


class Embedder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.encoder = nn.Linear(width, 5)
        self.head = nn.Linear(5, 2)

    def embed(self, x: Tensor) -> Tensor:
        return self.encoder(x).tanh()

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.embed(x))


class Speaker(nn.Module):
    """Time comes first: x is (steps, rows, width), and state is (layers, rows, 4)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gru = nn.GRU(width, 4, num_layers=2)

    def forward(self, x: Tensor, state: Tensor, volume: Tensor) -> tuple[Tensor, Tensor]:
        out, state = self.gru(x, state)
        return out * volume.reshape(1, -1, 1), state  # one volume for each row


class Multilingual(nn.Module):
    """Sends each row through the layer for its language."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = nn.ModuleDict({name: nn.Linear(width, 2) for name in ("de", "fr", "ja")})

    def forward(self, x: Tensor, languages: list[str]) -> Tensor:
        return torch.stack([self.heads[languages[i]](row) for i, row in enumerate(x)])


class _Visits(TorchFunctionMode):
    """Notes every GPU on which the calling thread makes a tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.gpus: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.is_cuda:
            self.gpus.add(result.get_device())
        return result


def _test_checkpoints(load_weights: Any, t: Trial) -> None:
    def build(*names: str) -> nn.Module:
        names = names or ("stem", "se_module", "decoder")
        return nn.Sequential(OrderedDict((name, nn.Linear(t.width, t.width)) for name in names))

    x = t.batch()
    for saved_wrapped, is_wrapped in itertools.product([True, False], [False, True]):
        source, model = build(), build().cuda()
        prefix = "module." if saved_wrapped else ""
        checkpoint = {prefix + key: value for key, value in source.state_dict().items()}
        keys = list(checkpoint)
        t.now(f"for a {'wrapped' if is_wrapped else 'bare'} model", keys=keys[::2])
        load_weights(nn.DataParallel(model) if is_wrapped else model, checkpoint)
        t.require(list(checkpoint) == keys, "the caller's checkpoint was changed")
        advice = "Nothing raised, but not everything was loaded. `strict=False` only hides that."
        t.close(
            "the output", t.call(model, x), source(x), otherwise=Mistake("loads nothing", advice)
        )
    advice = "A checkpoint that really does not fit must still be an error."
    for names in [("stem", "decoder"), ("stem", "neck", "decoder")]:
        other = build(*names).state_dict()
        t.now("for another model's checkpoint", keys=list(other)[::2])
        refused = raises(partial(load_weights, build(), other))
        t.require(refused, "nothing was raised", Mistake("not strict", advice))


def _test_custom_method(embed_all: Any, t: Trial) -> None:
    twin, x = Embedder(t.width), t.batch()
    model = copy.deepcopy(twin).cuda()
    wrapped = nn.DataParallel(model)
    t.now(x=x)
    with t.parallel(layers(nn.Linear)):
        out = embed_all(wrapped, x.cuda())
    expected = twin.embed(x)
    t.close("the result", out, expected)
    t.gradients(
        out, {"the encoder's weight": model.encoder.weight}, expected, {"": twin.encoder.weight}
    )
    t.now("afterwards")
    advice = "Other code still calls the model. Put something around it rather than changing it."
    changed = Mistake("changes the model", advice)
    t.close("wrapped(x)", wrapped(x.cuda()), twin(x), wrong_shape=changed)


def _test_first_device(run_on: Any, t: Trial) -> None:
    free = list(range(1 if t.gpus > 2 else 0, t.gpus))
    for device_ids in (free, free[::-1]):
        model, x = Embedder(t.width), t.batch()
        expected = model(x)
        t.now(x=x, device_ids=device_ids)
        start = len(t.watch.runs)
        visits = _Visits()
        with t.parallel(layers(Embedder)), visits:
            out = run_on(model, x, list(device_ids))
        t.close("the output", out, expected)
        advice = "Use the GPUs that you were given, in the order given."
        mistake = Mistake("other GPUs", advice)
        strayed = {run.gpu for run in t.watch.runs[start:]} - set(device_ids)
        t.require(not strayed, "a replica ran on a GPU outside device_ids", mistake)
        t.equal("the output's device", str(out.device), f"cuda:{device_ids[0]}", mistake)
        advice = "A bare `.cuda()` goes to GPU 0, and even a short visit takes memory there."
        clear = visits.gpus <= set(device_ids)
        t.require(clear, "a tensor passed through another GPU", Mistake("visits GPU 0", advice))


def _test_time_first(speak: Any, t: Trial) -> None:
    twin = Speaker(t.width)
    given = t.batch(t.width + 3, t.rows, t.width), torch.randn(2, t.rows, 4), 1 + torch.rand(t.rows)
    t.now(x=given[0], state=given[1], volume=given[2])
    with t.parallel(layers(nn.GRU)):
        out, state = speak(copy.deepcopy(twin).cuda(), *(part.cuda() for part in given))
    for name, actual, expected in zip(["out", "state"], [out, state], twin(*given), strict=True):
        t.close(name, actual, expected, tolerance=5e-3)  # cuDNN may use TF32


def _test_lists(translate: Any, t: Trial) -> None:
    twin = Multilingual(t.width)
    for rows in (t.rows, t.gpus + 1):
        x = t.batch(rows, t.width)
        # No language repeats at once, so that an offset of one row shows.
        languages = [random.choice(list(twin.heads))]
        while len(languages) < rows:
            languages.append(random.choice([name for name in twin.heads if name != languages[-1]]))
        t.now(x=x, languages=languages)
        with t.parallel(layers(nn.Linear)):
            out = translate(copy.deepcopy(twin).cuda(), x.cuda(), list(languages))
        advice = "Every replica got the whole list, and read it from the start."
        from_start = torch.cat([twin(shard, languages) for shard in x.chunk(t.gpus)])
        t.close(
            "the output", out, twin(x, languages), {Mistake("list not split", advice): from_start}
        )


LESSON = Lesson(
    "08_wrapper_and_batch_axis",
    "The wrapper and the batch axis",
    "`module.` in checkpoints, missing methods, `device_ids[0]`, time-first data",
    (
        Exercise(
            "wrapper-and-batch-axis/checkpoints",
            "Load any checkpoint",
            answer="load_weights",
            points=2,
            minutes=7,
            test=_test_checkpoints,
            errors={
                '"(se_weight|stem_|tem\\.|coder)|"se_bias': Mistake(
                    "mangles names",
                    "Look at the keys: more than the prefix was removed. `replace` acts anywhere "
                    "in a name, and `lstrip` removes letters rather than a word.",
                )
            },
            hints=(
                "Bring both sides to one form: a bare model, and keys without the prefix.",
                "`str.removeprefix` touches only the start of a string, and only if it matches.",
            ),
        ),
        Exercise(
            "wrapper-and-batch-axis/custom-method",
            "Run another method in parallel",
            answer="embed_all",
            points=2,
            minutes=6,
            test=_test_custom_method,
            errors={
                "same device": Mistake(
                    "bound to the original",
                    "A bound method belongs to the original module, as in lesson 07.",
                )
            },
            hints=(
                "DataParallel runs `forward` and nothing else. Whose `forward`, though?",
                "Write a small module that holds the model as a submodule, and wrap that.",
            ),
        ),
        Exercise(
            "wrapper-and-batch-axis/first-device",
            "Stay off GPU 0",
            answer="run_on",
            points=2,
            minutes=4,
            test=_test_first_device,
            errors={
                "must have its parameters": Mistake(
                    "model on the wrong GPU", "Replicas are copied from the first GPU of the list."
                )
            },
            hints=("Where does a bare `.cuda()` put things?", "`.cuda()` takes a GPU's number."),
        ),
        Exercise(
            "wrapper-and-batch-axis/time-first",
            "Time comes first",
            answer="speak",
            points=3,
            minutes=8,
            test=_test_time_first,
            errors={
                "Expected hidden size": Mistake(
                    "cuts the wrong axis", "The state was cut by layer, and `x` by time."
                ),
                "Dimension out of range": Mistake(
                    "one axis for all", "`dim` applies to every argument, and one has no such axis."
                ),
            },
            hints=(
                "DataParallel has a `dim` argument, used for both scatter and gather.",
                "`forward` reshapes `volume` anyway, so you can give it another axis first.",
            ),
        ),
        Exercise(
            "wrapper-and-batch-axis/lists",
            "A list with an entry for each row",
            answer="translate",
            points=3,
            minutes=10,
            test=_test_lists,
            hints=(
                "Only tensors are cut. Is there a tensor that would tell a replica which rows "
                "it has?",
                "Send `torch.arange(len(x))` along, to a small module that picks those entries "
                "from the list and calls the model.",
            ),
        ),
    ),
)
