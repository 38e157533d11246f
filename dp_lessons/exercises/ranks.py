"""For checks that run an answer in several processes: what runs there, and how it is judged."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dp_lessons.exercises.trial import Trial, is_close
from dp_lessons.exercises.verdict import Mistake

WRONG_GPU = Mistake(
    "ranks share a GPU", "Each rank needs its own GPU: `torch.cuda.set_device(local_rank)`."
)
RANK_ERRORS = {
    "process group has not been initialized": Mistake(
        "no process group", "Call `dist.init_process_group` before anything that needs the others."
    ),
    "No backend type associated": Mistake("CPU tensor with NCCL", "NCCL carries GPU tensors only."),
    "Duplicate GPU|changed GPU": WRONG_GPU,
    "RankTimeout|CollectiveError": Mistake(
        "a rank waits for ever",
        "Every rank must make the same collective calls, in the same order.",
    ),
    "same device": WRONG_GPU,
}


@dataclass(frozen=True)
class Training:
    """What one rank did with a model: its final state, and the (GPU, rows) of each forward."""

    state: dict[str, Tensor]
    calls: list[tuple[int, int]]


def in_group(function: Callable[..., Any], *args: Any) -> Any:
    """In a rank: call `function` with the GPU chosen and the process group joined."""
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    try:
        return function(*args)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def trained(train: Callable[..., Any], model: nn.Module, *args: Any) -> Training:
    """In a rank: let `train` train the model in place, and note what it was given."""
    calls = []

    def note(module: nn.Module, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = (*inputs, *kwargs.values())[0]
        calls.append((x.get_device(), len(x)))

    model.register_forward_pre_hook(note, with_kwargs=True)
    train(model, *args)
    return Training({name: value.cpu() for name, value in model.state_dict().items()}, calls)


def require_trained_alike(
    t: Trial, ranks: list[Training], twin: nn.Module, rows: int, otherwise: Mistake | None = None
) -> None:
    """Each rank took its share on its own GPU, and all ended where `twin` did on one device."""
    whole = Mistake("no sharding", "DDP does not cut the batch. Each rank must take its own part.")
    for rank, training in enumerate(ranks):
        t.require(training.calls, f"rank {rank} never called the model")
        gpu, count = training.calls[0]
        t.equal(
            f"rank {rank}'s device", "cpu" if gpu < 0 else f"cuda:{gpu}", f"cuda:{rank}", WRONG_GPU
        )
        t.equal(f"the number of rows on rank {rank}", count, rows // t.gpus, whole)
    advice = "Gradients are averaged only when the forward pass goes through the DDP wrapper."
    for name, expected in twin.state_dict().items():
        agree = all(is_close(rank.state[name], ranks[0].state[name]) for rank in ranks)
        t.require(agree, f"the ranks disagreed about {name}", Mistake("ranks drift apart", advice))
        t.close(name, ranks[0].state[name], expected, otherwise=otherwise)
