"""Lesson 17: no rank has the whole model."""

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from dp_lessons.exercises import Lesson, Mistake
from dp_lessons.exercises.ranks import (
    RANK_ERRORS,
    collectives_made,
    mine,
    on_ranks,
    rank_exercise,
    require_on_all,
    sgd_step,
)
from dp_lessons.exercises.trial import Trial
from dp_lessons.lessons._jobs import Batch, batches_by_rank, concatenated, mse, on_gpu


def deep_net(width: int = 3) -> nn.Sequential:
    blocks = [nn.Sequential(nn.Linear(size, 24), nn.Tanh()) for size in (width, 24, 24)]
    return nn.Sequential(*blocks, nn.Linear(24, 1))


class TiedModel(nn.Module):
    """A language model whose first and last layers are one matrix."""

    def __init__(self, words: int = 12) -> None:
        super().__init__()
        self.embed = nn.Embedding(words, 24)
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(24, 24), nn.Tanh()) for _ in range(2))
        )
        self.head = nn.Linear(24, words, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.embed(tokens)))


def _whole(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: getattr(v, "full_tensor", lambda v=v: v)() for name, v in model.state_dict().items()
    }


def _train(model: nn.Module, optimizer: Any, batches: list[list[Batch]]) -> Any:
    is_sharded = all(hasattr(weight, "full_tensor") for weight in model.parameters())
    with collectives_made() as made:
        for batch in on_gpu(mine(batches)):
            optimizer.zero_grad()
            mse(model, batch).backward()
            optimizer.step()
    gathered = [call.numbers * len(call.members) for call in made if call.kind == "all_gather"]
    return _whole(model), is_sharded, max(gathered, default=0)


def _require_sharded_training(
    t: Trial, results: list[Any], twin: nn.Module, batches: list[list[Batch]]
) -> None:
    states, sharded, largest = zip(*results, strict=True)
    t.now("after two steps")
    advice = "Call `fully_shard` on the whole model last, so that nothing is left out."
    t.require(all(sharded), "a parameter was not sharded", Mistake("not sharded", advice))
    advice = "A unit is gathered all at once. Call `fully_shard` on each layer or block by itself."
    t.require(
        max(largest) <= 24 * 25,
        "one call gathered more than the largest layer",
        Mistake("one unit", advice),
    )
    still = Mistake(
        "the step changes nothing", "The optimizer holds parameters that sharding has replaced."
    )
    start = copy.deepcopy(twin.state_dict())
    for step in zip(*batches, strict=True):
        sgd_step(twin, mse(twin, concatenated(step)))
    require_on_all(t, list(states), twin.state_dict(), {still: start})


def _run_prepare(prepare: Callable[..., Any], model: nn.Module, batches: list[list[Batch]]) -> Any:
    return _train(model, prepare(model), batches)


def _test_order(prepare: Any, t: Trial) -> None:
    model, batches = deep_net(t.width), batches_by_rank(t, 2)
    _require_sharded_training(t, on_ranks(t, _run_prepare, prepare, model, batches), model, batches)


def _run_tied(shard: Callable[..., Any], model: Any, batches: list[list[Batch]]) -> Any:
    shard(model)
    return _train(model, torch.optim.SGD(model.parameters(), lr=0.1), batches)


def _test_tied(shard: Any, t: Trial) -> None:
    model = TiedModel(words := 4 * t.width)
    batches = [
        [(torch.randint(words, (3,)), torch.randn(3, words)) for _ in range(2)]
        for _ in range(t.gpus)
    ]
    results = on_ranks(t, _run_tied, shard, model, batches)
    state = results[0][0]
    t.require(
        torch.equal(state["embed.weight"], state["head.weight"]),
        "the tied weights came apart",
        _UNTIED,
    )
    _require_sharded_training(t, results, model, batches)


def _run_clip(clip: Callable[..., Any], shards: list[list[Tensor]], limits: list[float]) -> Any:
    results = []
    for limit in limits:
        own = [shard.cuda() for shard in mine(shards)]
        results.append((float(clip(own, limit)), torch.cat([shard.flatten() for shard in own])))
    return results


def _test_norm(clip: Any, t: Trial) -> None:
    shards = [
        [torch.randn(t.rows, 2) * (1 + rank), torch.randn(rank % 2)] for rank in range(t.gpus)
    ]
    flat, limits = [torch.cat([each.flatten() for each in own]) for own in shards], [0.5, 1000.0]
    norm = torch.cat(flat).norm()
    for rank, results in enumerate(on_ranks(t, _run_clip, clip, shards, limits)):
        for limit, (found, clipped) in zip(limits, results, strict=True):
            t.now(max_norm=limit)
            known = {
                Mistake("local norm", "That is the norm of this rank's shards."): flat[rank].norm(),
                Mistake("adds the norms", "Squares add up. Norms do not."): sum(
                    f.norm() for f in flat
                ),
            }
            t.close(f"the norm on rank {rank}", torch.tensor(found), norm, known)
            known = {
                Mistake("scales up", "A small gradient stays as it is."): flat[rank] * limit / norm
            }
            t.close(
                f"rank {rank}'s part of the gradient",
                clipped,
                flat[rank] * min(limit / norm, 1),
                known,
            )


def _run_save(save: Callable[..., Any], model: nn.Sequential, path: Path) -> Any:
    from torch.distributed.fsdp import fully_shard  # it takes a while to import

    for module in (*model, model):
        fully_shard(module)
    saves, original = [], torch.save

    def save_and_note(*args: Any, **kwargs: Any) -> None:
        saves.append(dist.get_rank())
        original(*args, **kwargs)

    torch.save = save_and_note
    try:
        save(model, path)
    finally:
        torch.save = original
    dist.barrier()
    state = torch.load(path, weights_only=False) if path.exists() else {}
    kinds = set(map(type, state.values())) if isinstance(state, dict) else {type(state)}
    if not kinds <= {Tensor, nn.Parameter}:
        return bool(saves), None, False
    return bool(saves), state, all(value.is_cpu for value in state.values())


def _test_save(save: Any, t: Trial) -> None:
    model = deep_net(t.width)
    with tempfile.TemporaryDirectory() as folder:
        results = on_ranks(t, _run_save, save, model, Path(folder, "model.pt"))
    writers, state = sum(wrote for wrote, _, _ in results), results[0][1]
    advice = "Every rank takes part in the gathering, and only one writes."
    t.equal("the number of ranks that wrote", writers, 1, Mistake("not one writer", advice))
    shards = Mistake("saves shards", "A DTensor in a file is one rank's shard. Gather it first.")
    t.require(state is not None, "the file did not hold a dict of plain tensors", shards)
    t.require(state, "there was nothing at `path`")
    t.equal("the file's keys", sorted(state), sorted(model.state_dict()))
    for name, value in model.state_dict().items():
        t.close(name, state[name], value, wrong_shape=shards)
    on_gpu_0 = Mistake("saved from a GPU", "Every rank would load that onto one GPU. Use `.cpu()`.")
    t.require(results[0][2], "the file's tensors were not on the CPU", on_gpu_0)


def _run_mlp(mlp: Callable[..., Any], x: Tensor, up: Tensor, down: Tensor, weights: Tensor) -> Any:
    size = dist.get_world_size()
    given = [
        each.cuda().requires_grad_()
        for each in (x, mine(up.chunk(size)), mine(down.chunk(size, 1)))
    ]
    with collectives_made() as made:
        (out := mlp(*given)).backward(weights.cuda())
    return out.detach(), [each.grad for each in given], [call.kind for call in made]


def _test_mlp(mlp: Any, t: Trial) -> None:
    given = [t.batch(), torch.randn(2 * t.gpus, t.width), torch.randn(3, 2 * t.gpus)]
    results = on_ranks(t, _run_mlp, mlp, *given, weights := torch.randn(t.rows, 3))
    x, up, down = (each.requires_grad_() for each in given)
    slopes = torch.autograd.grad(expected := F.gelu(x @ up.T) @ down.T, given, weights)
    t.now(x=x)
    for rank, (out, found, calls) in enumerate(results):
        part = Mistake("partial output", "Each rank has one term of a sum.")
        t.close(f"the output on rank {rank}", out, expected, otherwise=part)
        own = slopes[1].chunk(t.gpus)[rank], slopes[2].chunk(t.gpus, 1)[rank]
        twice = Mistake(
            "adds equal gradients",
            "All ranks get the same gradient of the output. Do not add those.",
        )
        for name, actual, wanted in zip(("up", "down"), found[1:], own, strict=True):
            t.close(f"the gradient of {name}", actual, wanted, {twice: wanted * t.gpus})
        part = Mistake(
            "partial gradient of x", "Every rank uses x, so its gradient is a sum over them."
        )
        t.close("the gradient of x", found[0], slopes[0], otherwise=part)
        if len(calls) > 2 or set(calls) - {"all_reduce"}:
            t.differs("the list of collectives", calls, ["all_reduce"] * 2)


_UNTIED = Mistake("splits the tie", "Two layers that share a weight must be in the same unit.")
_ERRORS = {
    "is shared with|already managed": _UNTIED,
    "Invariant encountered": Mistake("outermost first", "Shard the layers before the whole model."),
    **RANK_ERRORS,
}

LESSON = Lesson(
    "17_sharding",
    "Sharding",
    "Under FSDP the loss never moves, or the checkpoint is half a model",
    (
        rank_exercise(
            "sharding/order",
            "Repair the order",
            answer="prepare",
            points=2,
            minutes=5,
            test=_test_order,
            errors=_ERRORS,
            hints=(
                "What does the optimizer hold, once the parameters are replaced?",
                "Shard each layer, then the model, and build the optimizer last.",
            ),
        ),
        rank_exercise(
            "sharding/norm",
            "The global norm",
            answer="clip_shards_",
            points=3,
            minutes=7,
            test=_test_norm,
            hints=(
                "All-reduce the sum of squares, and then take the root.",
                "Multiply each shard in place, and never by more than 1.",
            ),
        ),
        rank_exercise(
            "sharding/checkpoint",
            "A whole checkpoint",
            answer="save_whole",
            points=3,
            minutes=7,
            test=_test_save,
            hints=(
                "`full_tensor()` is a collective. Which ranks must call it?",
                "Build the dict on every rank, outside the `if`, and write it inside.",
            ),
        ),
        rank_exercise(
            "sharding/tied",
            "Tied weights",
            answer="shard_tied",
            points=2,
            minutes=5,
            test=_test_tied,
            errors=_ERRORS,
            hints=(
                "A parameter can belong to one unit only.",
                "Whatever you do not shard by itself belongs to the outermost unit.",
            ),
        ),
        rank_exercise(
            "sharding/tensor-parallel",
            "A tensor-parallel MLP",
            answer="split_mlp",
            points=4,
            minutes=14,
            test=_test_mlp,
            hints=(
                "Write two Functions, as in lesson 14. Each all-reduces in one direction only.",
                "Around the input: nothing in forward, a sum in backward. Around the output: a "
                "sum in "
                "forward, nothing in backward.",
                "`all_reduce` works in place, so give it a clone.",
            ),
        ),
    ),
)
