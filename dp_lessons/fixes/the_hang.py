"""Ways to keep every rank making the same collective calls."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


# %% the-hang/culprit
def culprit(dumps: list[list[dict[str, Any]]]) -> tuple[int, int]:
    """The rank that first departs from the others, and the number of that collective."""
    calls = [
        {e["collective_seq_id"]: (e["profiling_name"], e["input_sizes"]) for e in dump}
        for dump in dumps
    ]
    for number in range(max(map(min, calls)), max(map(max, calls)) + 1):
        made = [own.get(number) for own in calls]
        for rank, call in enumerate(made):
            if made.count(call) == 1:
                return rank, number
    raise ValueError("No single rank departs from the others.")


# %% the-hang/stop
def fit(model: Any, batches: Any, is_done: Callable[[int], bool]) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, (x, y) in enumerate(batches):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        stop = torch.tensor(dist.get_rank() == 0 and is_done(step), device="cuda")
        dist.broadcast(stop, src=0)
        if stop:
            break


# %% the-hang/uneven
def train_all(model: Any, batches: Any) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with model.join():
        for x, y in batches:
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()


# %% the-hang/skip
def safe_step(model: Any, optimizer: Any, x: Tensor, y: Tensor) -> bool:
    """Steps unless some rank's loss is not finite. Returns whether it stepped."""
    loss = F.mse_loss(model(x), y)
    bad_ranks = (~loss.isfinite()).int()
    dist.all_reduce(bad_ranks)
    if bad_ranks:
        return False
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return True


# %% the-hang/ragged
def gather_rows(rows: Tensor) -> Tensor:
    """Every rank's rows, in the order of the ranks. Their numbers may differ. No gradient."""
    count = torch.tensor(len(rows), device=rows.device)
    counts = [torch.empty_like(count) for _ in range(dist.get_world_size())]
    dist.all_gather(counts, count)
    padded = rows.new_zeros(max(map(int, counts)), *rows.shape[1:])
    padded[: len(rows)] = rows.detach()
    parts = [torch.empty_like(padded) for _ in counts]
    dist.all_gather(parts, padded)
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])
