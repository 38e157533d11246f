"""Lesson 15: which rank sees which item, with which random numbers, and after a restart."""

import copy
import io
import itertools
import math
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from dp_lessons.exercises import Lesson, Mistake
from dp_lessons.exercises.ranks import RANK_ERRORS, on_ranks, rank_exercise, require_on_all
from dp_lessons.exercises.trial import Trial, is_close
from dp_lessons.gpus import CollectiveError
from dp_lessons.lessons._jobs import small_net


class Training:
    """A model with dropout, an optimizer with momentum, and a new order in each epoch."""

    def __init__(self, model: nn.Module, data: TensorDataset) -> None:
        self.model = DistributedDataParallel(model.cuda())
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        self.batches = self.all_batches(data)
        self.steps_done = 0

    def all_batches(self, data: TensorDataset) -> Iterator[list[Tensor]]:
        sampler: DistributedSampler = DistributedSampler(data)
        for epoch in itertools.count():
            sampler.set_epoch(epoch)
            yield from DataLoader(data, batch_size=2, sampler=sampler)

    def step(self) -> float:
        x, y = next(self.batches)
        self.optimizer.zero_grad()
        loss = nn.functional.mse_loss(self.model(x.cuda()), y.cuda())
        loss.backward()
        self.optimizer.step()
        self.steps_done += 1
        return loss.item()


def dropout_net(width: int = 3) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 1))


def _run_score(score: Callable[..., Any], model: nn.Module, datasets: list[Any]) -> Any:
    rows: list[int] = []
    model.cuda().eval().register_forward_pre_hook(lambda module, args: rows.append(len(args[0])))
    results = []
    for dataset in datasets:
        rows.clear()
        results.append((float(score(model, dataset)), sum(rows)))
    return results


def _test_score(score: Any, t: Trial) -> None:
    model, datasets = nn.Linear(t.width, 3), []
    for size in (t.rows * t.gpus + 1, 2):
        x = t.batch(size, t.width)
        is_right = torch.arange(size) % 3 == 0
        datasets.append(TensorDataset(x, (model(x).argmax(1) + ~is_right) % 3))
    for rank, results in enumerate(on_ranks(t, _run_score, score, model, datasets)):
        for dataset, (found, rows) in zip(datasets, results, strict=True):
            t.now(**{"len(dataset)": (size := len(dataset))})
            wrong = Mistake("miscounts", "Score each item once, and add up counts, not accuracies.")
            expected = torch.tensor(math.ceil(size / 3) / size)
            t.close(f"rank {rank}'s result", torch.tensor(found), expected, otherwise=wrong)
            advice = "The score is right, but the ranks have to share the work."
            shared = rows <= math.ceil(size / t.gpus)
            t.require(shared, f"rank {rank} scored too many items", Mistake("no sharding", advice))


def _run_stream(make: Callable[..., Any], size: int) -> list[list[str]]:
    dataset = make(lambda: (f"item {at:02}" for at in range(size)))
    return [list(DataLoader(dataset, batch_size=None, num_workers=count)) for count in (0, 2)]


def _test_stream(make: Any, t: Trial) -> None:
    size = 3 * t.rows + 1
    for workers, ranks in zip(
        (0, 2), zip(*on_ranks(t, _run_stream, make, size), strict=True), strict=True
    ):
        t.now(items=size, num_workers=workers)
        times = Counter(item for own in ranks for item in own)
        who = "worker" if workers else "rank"
        repeats = Mistake(
            f"{who}s repeat items",
            f"Every {who} has a copy of the data set, and runs its `__iter__`.",
        )
        t.require(max(times.values(), default=0) <= 1, "an item came more than once", repeats)
        lost = Mistake("loses items", "Each `__iter__` must call `read()`, and lose nothing.")
        t.equal("the number of different items", len(times), size, lost)
        sizes = list(map(len, ranks))
        t.require(max(sizes) - min(sizes) <= max(workers, 1), "the ranks' shares were uneven")


def _run_seeds(seeded: Callable[..., Any], width: int, seeds: list[int]) -> Any:
    results = []
    for seed in seeds:
        weights = torch.cat(
            [w.flatten() for w in seeded(lambda: small_net(width), seed).parameters()]
        )
        results.append((weights.detach(), torch.rand(9), torch.rand(9, device="cuda")))
    return results


def _test_seeds(seeded: Any, t: Trial) -> None:
    ranks = on_ranks(t, _run_seeds, seeded, t.width, [t.rows, t.rows, t.rows + 100])
    for first, again, other in ranks:
        advice = "Everything must follow from `seed` and the rank."
        repeats = all(map(is_close, first, again)) and not any(map(is_close, first, other))
        t.require(
            repeats,
            "the weights or the noise did not follow the seed",
            Mistake("ignores the seed", advice),
        )
    for (one, *_), (other, *_) in itertools.combinations(ranks, 2):
        advice = "Build the model from the seed that all ranks share."
        t.require(
            is_close(one[0], other[0]),
            "the ranks' weights differed",
            Mistake("different weights", advice),
        )
        for place, at in (("CPU", 1), ("GPU", 2)):
            advice = "After building the model, seed again, with a number that depends on the rank."
            differ = not is_close(one[at], other[at])
            t.require(
                differ,
                f"two ranks drew the same noise on the {place}",
                Mistake("same noise", advice),
            )


class _Killed(BaseException):
    pass


def _save_half(value: Any, file: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(file, io.BytesIO):  # as when a tensor is pickled
        return torch.serialization.save(value, file, *args, **kwargs)
    torch.serialization.save(value, whole := io.BytesIO())
    half = whole.getvalue()[: whole.tell() // 2]
    if isinstance(file, (str, os.PathLike)):
        Path(file).write_bytes(half)
    else:
        file.write(half)
    raise _Killed


def _until(training: Any, steps: int) -> dict[str, Tensor]:
    for _ in range(steps):
        training.step()
    return training.model.module.state_dict()


def _first_life(
    make: Callable[..., Any], model: nn.Module, data: Any, path: Path, steps: int
) -> Any:
    torch.manual_seed(dist.get_rank())
    expected = _until(Training(copy.deepcopy(model), data), steps + 4)
    torch.manual_seed(dist.get_rank())
    _until(training := make(model, data), steps)
    training.save(path)
    training.step()
    dist.barrier()
    torch.save = _save_half  # type: ignore[assignment]
    try:
        training.save(path)
    except _Killed:
        return expected, True
    except CollectiveError:
        pass  # it waited for the rank that was killed
    finally:
        torch.save = torch.serialization.save
    return expected, False


def _second_life(make: Callable[..., Any], model: nn.Module, data: Any, path: Path) -> Any:
    (training := make(model, data)).load(path)
    return training.steps_done, _until(training, 4)


def _test_resume(make: Any, t: Trial) -> None:
    size, steps = 6 * t.gpus, 3 + t.width % 2 + 1
    data = TensorDataset(t.batch(size, t.width), t.batch(size, 1))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "checkpoint.pt")
        t.now(f"while saving after step {steps}")
        expected, killed = zip(
            *on_ranks(t, _first_life, make, dropout_net(t.width), data, path, steps), strict=True
        )
        t.require(any(killed), "`torch.save` was not given a file")
        t.now(
            f"after a save at step {steps} (an epoch has 3), a kill during the next save, and a "
            "restart,"
        )
        done, states = zip(
            *on_ranks(t, _second_life, make, dropout_net(t.width), data, path), strict=True
        )
    t.equal("`steps_done` on each rank", list(done), [steps] * t.gpus)
    advice = (
        "The next steps depend on the weights, the momentum, the place in the data, and each "
        "rank's own GPU generator."
    )
    lost = Mistake("state is missing", advice)
    require_on_all(t, list(states), expected[0], apart=lost, otherwise=lost)


_TORN = Mistake(
    "overwrites in place", "The kill left half a file. Write under another name, and then rename."
)

LESSON = Lesson(
    "15_data_seeds_and_resume",
    "Data, seeds and resuming",
    "22 items scored of 21, and a loss that jumps on restart",
    (
        rank_exercise(
            "data-seeds-and-resume/score",
            "An exact score",
            answer="score",
            points=2,
            minutes=6,
            test=_test_score,
            hints=(
                "Any list or range of indices can be a DataLoader's `sampler`.",
                "Rank `r` of `n` can take items `r`, `r + n`, `r + 2n` and so on.",
            ),
        ),
        rank_exercise(
            "data-seeds-and-resume/stream",
            "Share out a stream",
            answer="Stream",
            points=3,
            minutes=8,
            test=_test_stream,
            hints=(
                "There are `ranks * workers` readers. Give each its own number.",
                "`itertools.islice(items, reader, None, readers)` takes one reader's part.",
            ),
        ),
        rank_exercise(
            "data-seeds-and-resume/seeds",
            "Equal weights, different noise",
            answer="seeded",
            points=2,
            minutes=4,
            test=_test_seeds,
            hints=(
                "Seed twice.",
                "Once before `make()` and once after it, with the rank in the second.",
            ),
        ),
        rank_exercise(
            "data-seeds-and-resume/resume",
            "Resume exactly",
            answer="Resumable",
            points=5,
            minutes=16,
            test=_test_resume,
            errors={
                "PytorchStreamReader|Invalid argument|EOFError|Unpickling": _TORN,
                **RANK_ERRORS,
            },
            hints=(
                "Go through `Training.step`, and list everything that it reads.",
                "Each rank has its own `torch.cuda.get_rng_state()`. `dist.all_gather_object` "
                "brings "
                "them to rank 0.",
                "To find your place in the data, take `steps_done` batches and throw them away.",
            ),
        ),
    ),
)
