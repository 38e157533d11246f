"""DataParallel's four steps, called by hand."""

from torch import Tensor, nn
from torch.nn.parallel import gather, parallel_apply, replicate, scatter

# %% how-dataparallel-works/shards
shards = {
    "7 rows on 2 GPUs": [4, 3],
    "8 rows on 3 GPUs": [3, 3, 2],
    "5 rows on 4 GPUs": [2, 2, 1],  # 5 / 4 rounds up to 2, and the rows run out early
    "9 rows on 4 GPUs": [3, 3, 3],
}

# %% how-dataparallel-works/replicas
replica_has = {
    "weight on replica 0": "shared",  # already on the right GPU
    "weight on replica 1": "copied",
    "buffer on replica 0": "shared",
    "buffer on replica 1": "copied",
    "plain_tensor on replica 1": "shared",  # torch does not know that it exists
    "plain_list on replica 1": "shared",
}


# %% how-dataparallel-works/by-hand
def my_data_parallel(module: nn.Module, x: Tensor, device_ids: list[int]) -> Tensor:
    """One DataParallel call with a single input."""
    shards = scatter(x, device_ids)
    busy = device_ids[: len(shards)]
    replicas = replicate(module, busy)
    outputs = parallel_apply(replicas, shards, devices=busy)
    return gather(outputs, device_ids[0])
