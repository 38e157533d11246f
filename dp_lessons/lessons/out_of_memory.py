"""Lesson 16: what fills a GPU. These checks count bytes, so they always simulate."""

import copy
import functools
import importlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dp_lessons.exercises import Case, Exercise, Lesson, Mistake, Question, predictions
from dp_lessons.exercises.ranks import (
    gradients_of,
    in_group,
    mine,
    on_ranks,
    rank_exercise,
    require_on_all,
)
from dp_lessons.exercises.trial import Trial
from dp_lessons.gpus import launch, simulated_gpus
from dp_lessons.lessons._jobs import Batch, batches_by_rank, concatenated, mse, on_gpu
from dp_lessons.render.wording import amount
from dp_lessons.tracing import watch_memory

_MOMENTS = ("after .cuda()", "after backward", "after Adam's step", "after zero_grad")


def _already_held() -> list[int]:
    """The notebook's own tensors are on the same GPUs, and must not count against an answer."""
    gpus = range(torch.cuda.device_count())
    for gpu in gpus:
        torch.cuda.reset_peak_memory_stats(gpu)
    return [torch.cuda.memory_allocated(gpu) for gpu in gpus]


def _bytes_over_a_step(wrap: Callable[[nn.Module], nn.Module]) -> list[int]:
    before = _already_held()[torch.cuda.current_device()]
    model, held = nn.Linear(1024, 1024, bias=False).cuda(), []
    wrapped, optimizer = wrap(model), torch.optim.Adam(model.parameters())
    for action in (
        int,
        lambda: wrapped(torch.ones(1024).cuda()).sum().backward(),
        optimizer.step,
        optimizer.zero_grad,
    ):
        action()
        held.append(round((torch.cuda.memory_allocated() - before) / 2**20))
    return held


@functools.cache
def _mebibytes() -> dict[str, int]:
    with simulated_gpus(2):
        under_ddp = launch(in_group, 2, _bytes_over_a_step, DistributedDataParallel)[1]
        alone = _bytes_over_a_step(lambda model: model)
    return dict(zip(_MOMENTS, alone, strict=True)) | {
        "after Adam's step, under DDP on 2 ranks": under_ddp[2]
    }


def _require_at_most(t: Trial, name: str, found: int, most: float, mistake: Mistake) -> None:
    if found > most:
        t.over(name, amount(found), amount(most), mistake)


def _test_balance(balanced_loss: Any, t: Trial) -> None:
    rows, classes = 32 * t.rows + 1, 256 * t.width
    model, x, y = nn.Linear(4, classes), t.batch(rows, 4), torch.randint(classes, (rows,))
    twin = copy.deepcopy(model)
    (expected := F.cross_entropy(twin(x), y)).backward()
    t.now(logits=torch.empty(rows, classes, device="meta"))
    with simulated_gpus(t.gpus):
        before = _already_held()
        given = model.cuda(), x.cuda(), y.cuda()
        with watch_memory() as memory:
            t.picture = memory
            (loss := balanced_loss(*given)).sum().backward()
        share = 4 * classes * len(x.chunk(t.gpus)[0])
        crowded = Mistake(
            "logits are gathered",
            "Leave the logits where they are made, and make few tensors of their size.",
        )
        for gpu, peak in enumerate(memory.peak):
            _require_at_most(t, f"the peak on GPU {gpu}", peak - before[gpu], 5.5 * share, crowded)
        t.close(
            "the loss", loss, expected, otherwise=Mistake("mean of means", "The shards are uneven.")
        )
        t.close("the gradient of the weight", model.weight.grad, twin.weight.grad)  # type: ignore[arg-type]


def _run_load(load: Callable[..., Any], model: nn.Module, path: Path) -> Any:
    if dist.get_rank() == 0:
        torch.save(
            {name: value.cuda() for name, value in torch.load(path).items()},
            path.with_suffix(".gpu"),
        )
    dist.barrier()
    model.cuda()
    with watch_memory() as memory:
        load(model, path.with_suffix(".gpu"))
    own = torch.cuda.current_device()
    if any(weight.get_device() != own for weight in model.parameters()):
        raise AssertionError("the model is no longer on this rank's GPU")
    return model.state_dict(), memory, own


def _test_load(load: Any, t: Trial) -> None:
    saved, model = (
        nn.Sequential(*(nn.Linear(32 * t.width, 64) for _ in range(4))) for _ in range(2)
    )
    size = 4 * sum(weight.numel() for weight in model.parameters())
    with tempfile.TemporaryDirectory() as folder:
        torch.save(saved.state_dict(), path := Path(folder, "model.pt"))
        results = on_ranks(t, _run_load, load, model, path)
    for rank, (_, memory, own) in reversed(list(enumerate(results))):
        t.picture = memory
        for gpu in (gpu for gpu in range(len(memory.peak)) if gpu != own):
            stray = Mistake(
                "loads onto GPU 0",
                "`torch.load` puts each tensor on the GPU that it was saved from.",
            )
            _require_at_most(t, f"rank {rank}'s peak on GPU {gpu}", memory.peak[gpu], 0, stray)
        twice = Mistake(
            "a second copy",
            "The model and the loaded tensors are both on the GPU. Load to the CPU.",
        )
        _require_at_most(t, f"rank {rank}'s peak on its GPU", memory.peak[own], 1.5 * size, twice)
    t.picture = None
    missed = Mistake("not loaded", "Every rank needs the saved weights.")
    require_on_all(
        t, [state for state, _, _ in results], saved.state_dict(), apart=missed, otherwise=missed
    )


def _run_sharded(make: Callable[..., Any], model: nn.Module, batches: list[list[Batch]]) -> Any:
    torch.cuda.reset_peak_memory_stats()
    wrapped, own = DistributedDataParallel(model.cuda()), on_gpu(mine(batches))
    before, optimizer = torch.cuda.memory_allocated(), make(wrapped)
    for batch in own:
        mse(wrapped, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    state = copy.deepcopy({name: value.cpu() for name, value in model.state_dict().items()})
    model.zero_grad()
    return state, torch.cuda.memory_allocated() - before


def _test_sharded(make: Any, t: Trial) -> None:
    importlib.import_module("torch.distributed.optim")  # slow: once here, not once in each rank
    middle = [layer for _ in range(12) for layer in (nn.Linear(32, 32, bias=False), nn.Tanh())]
    model = nn.Sequential(nn.Linear(t.width, 32), *middle, nn.Linear(32, 1)).double()
    batches = [[(x.double(), y.double()) for x, y in own] for own in batches_by_rank(t, 2)]
    states, held = zip(*on_ranks(t, _run_sharded, make, model, batches), strict=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in zip(*batches, strict=True):
        optimizer.zero_grad()
        mse(model, concatenated(step)).backward()
        optimizer.step()
    t.now("after two steps")
    apart = Mistake(
        "updates are not shared", "A rank that updates a weight must send it to the others."
    )
    expected = {name: value.float() for name, value in model.state_dict().items()}
    require_on_all(t, list(states), expected, apart=apart)
    whole = Mistake("whole state", "Each rank should hold Adam's moments for its own share only.")
    share = 2 * 8 * sum(weight.numel() for weight in model.parameters()) / t.gpus
    _require_at_most(t, "the optimizer's state on a rank", max(held), 1.25 * share, whole)


def _test_budget(backward: Any, t: Trial) -> None:
    model = nn.Sequential(nn.Linear(2, 256 * t.width), nn.Tanh(), nn.Linear(256 * t.width, 1))
    x, y = t.batch(32 * t.rows + 3, 2), t.batch(32 * t.rows + 3, 1)
    twin = copy.deepcopy(model)
    mse(twin, (x, y)).backward()
    t.now(x=x)
    with simulated_gpus(1):
        (before,) = _already_held()
        given = model.cuda(), x.cuda(), y.cuda()
        with watch_memory() as whole:
            mse(model, given[1:]).backward()
        model.zero_grad()
        with watch_memory() as memory:
            t.picture = memory
            backward(*given)
        kept = Mistake(
            "keeps the activations",
            "Only `backward` frees a piece's activations. Call it for each piece, and if you do "
            "already, make the pieces smaller.",
        )
        _require_at_most(t, "the peak", memory.peak[0] - before, (whole.peak[0] - before) / 4, kept)
        weights = Mistake(
            "pieces weighted wrongly", "The last piece may be shorter than the others."
        )
        require_on_all(t, [gradients_of(model)], gradients_of(twin), otherwise=weights)


LESSON = Lesson(
    "16_out_of_memory",
    "Out of memory",
    "GPU 0 is full while the others are nearly empty",
    (
        Exercise(
            "out-of-memory/balance",
            "Balance the GPUs",
            answer="balanced_loss",
            points=2,
            minutes=6,
            test=_test_balance,
            own_cases=(Case(2, 8, 3, 0), Case(3, 9, 2, 1), Case(4, 8, 4, 2)),
            hints=(
                "Wrap a module whose forward ends in the loss, as in lesson 06.",
                'With `reduction="none"` it gives a number for each row. Take the mean outside.',
            ),
        ),
        Exercise(
            "out-of-memory/bytes",
            "Predict the bytes",
            answer="mebibytes",
            kind="predict",
            points=2,
            minutes=5,
            test=predictions(
                {
                    key: Question(functools.partial(lambda at: _mebibytes()[at], key), nudge)
                    for key, nudge in zip(
                        (*_MOMENTS, "after Adam's step, under DDP on 2 ranks"),
                        (
                            "A float32 takes 4 bytes.",
                            "A gradient is as large as its weight.",
                            "Adam keeps two tensors for each weight.",
                            "`zero_grad` frees the gradients, and nothing else.",
                            "Every rank has everything, and DDP's buckets besides.",
                        ),
                        strict=True,
                    )
                }
            ),
            hints=(
                "1024 by 1024 numbers of 4 bytes are 4 MiB.",
                "Count the copies, from the table above.",
            ),
        ),
        rank_exercise(
            "out-of-memory/load",
            "Load without filling GPU 0",
            answer="load",
            points=2,
            minutes=4,
            test=_test_load,
            hints=(
                "Read about `map_location` in `help(torch.load)`.",
                "`load_state_dict` copies from any device.",
            ),
        ),
        rank_exercise(
            "out-of-memory/optimizer",
            "Shard the optimizer's state",
            answer="make_optimizer",
            points=2,
            minutes=6,
            test=_test_sharded,
            hints=(
                "The paragraph above names torch's class for this.",
                "It takes the parameters, `optimizer_class=`, and that class's own arguments.",
            ),
        ),
        Exercise(
            "out-of-memory/budget",
            "Fit a budget",
            answer="backward_in_pieces",
            points=3,
            minutes=8,
            test=_test_budget,
            own_cases=(Case(1, 8, 3, 0), Case(1, 11, 2, 1)),
            hints=(
                "Cut the rows into eight or so pieces, and call `backward` for each.",
                "Weight each piece's mean by its share of the rows.",
            ),
        ),
    ),
)
