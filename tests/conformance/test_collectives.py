"""What NCCL takes and refuses, where that is not what gloo does."""

import os
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dp_lessons.gpus import RankError, RankTimeout, launch
from tests.conformance.helpers import BINDS_GROUPS, join, ones, raises


def test_what_only_nccl_takes():
    def worker():
        rank = join()
        mine = torch.full((3,), rank + 1.0, device="cuda")
        dist.all_gather_into_tensor(stacked := ones("cuda", 2, 3), mine)
        dist.all_gather_into_tensor(flat := ones("cuda", 6), mine.view(1, 3))
        dist.all_gather_into_tensor(scalars := ones("cuda", 2), mine[0])
        dist.all_gather(uneven := [ones("cuda", 1), ones("cuda", 2)], mine[: rank + 1])
        dist.all_reduce(halved := mine.clone(), dist._make_nccl_premul_sum(0.5))
        got = [stacked, flat, scalars, torch.cat(uneven), halved]
        got.append(functional.all_reduce(mine, "sum", dist.group.WORLD) + 0)
        assert {tensor.device.index for tensor in got} == {rank}
        return [tensor.tolist() for tensor in got]

    expected = [[[1] * 3, [2] * 3], [1] * 3 + [2] * 3, [1, 2], [1, 2, 2], [1.5] * 3, [3] * 3]
    assert launch(worker, 2) == [expected] * 2


def sparse_gradients():
    model = DistributedDataParallel(nn.Embedding(3, 2, sparse=True).cuda())
    model(torch.tensor([1]).cuda()).sum().backward()


REFUSED = {
    "Cannot use ReduceOp.BAND": lambda: dist.all_reduce(ones("cuda", 2).int(), dist.ReduceOp.BAND),
    "Tensors must be contiguous": lambda: dist.all_reduce(ones("cuda", 2, 3).T),
    "recvAnysource": lambda: dist.recv(ones("cuda", 1)),
    "monitored_barrier": dist.monitored_barrier,
    "device type cpu": lambda: functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD) + 0,
    "sparse": sparse_gradients,
    "world_size times": lambda: dist.all_gather_into_tensor(ones("cuda", 3), ones("cuda", 2)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_only_nccl_refuses(message):
    with pytest.raises(RankError) as caught:
        launch(lambda: (join(), REFUSED[message]()), 2)
    assert message in str(caught.value).rpartition("Error: ")[2]


def test_a_group_keeps_its_device_id():
    def worker():
        rank = join(device_id=int(os.environ["LOCAL_RANK"]))
        assert dist.group.WORLD.bound_device_id == torch.device("cuda", rank)
        dist.all_reduce(ones(1 - rank, 1))

    with raises(RankError, "Expected tensor on" if BINDS_GROUPS else "backend constrained to"):
        launch(worker, 2)


def sizes_differ():
    dist.all_reduce(ones("cuda", 4 + 4 * join()))
    torch.cuda.synchronize()


def set_device_is_forgotten():
    dist.init_process_group("nccl")
    DistributedDataParallel(nn.Linear(2, 2).to(dist.get_rank()))
    dist.all_gather_object([None, None], 1)


@pytest.mark.parametrize("worker", [sizes_differ, set_device_is_forgotten])
def test_a_job_that_cannot_go_on_gives_the_users_line(worker):
    with raises((RankError, RankTimeout), worker.__name__):
        launch(worker, 2, timeout=20)


def test_a_futures_callback_sees_the_gpu():
    def worker():
        rank, seen = join(), []

        def finish(future):
            seen.append((future.value()[0].device.index, torch.cuda.current_device()))
            return future.value()[0]

        def hook(state, bucket):
            time.sleep(0.1 * rank)
            return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(finish)

        model = DistributedDataParallel(nn.Linear(2, 2).cuda())
        model.register_comm_hook(None, hook)
        model(ones("cuda", 1, 2)).sum().backward()
        return seen

    assert launch(worker, 2) == [[(0, 0)], [(1, 1)]]


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_the_detailed_debug_level_leaves_a_sound_job_alone(backend):
    def worker():
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        rank = join(backend)
        model = DistributedDataParallel(nn.Linear(1, 1).cuda())
        for _ in range(12):
            model.zero_grad()
            model(ones("cuda", 1) * rank).backward()
        return model.module.weight.grad.item()

    assert launch(worker, 2) == [0.5, 0.5]


def test_a_model_that_moves_away_and_back_loses_ddps_hooks():
    def worker():
        rank = join()
        model = DistributedDataParallel(nn.Linear(1, 1).cuda())
        model.cpu().cuda()
        model(ones("cuda", 1) * rank).backward()
        return model.module.weight.grad.item()

    assert launch(worker, 2) == [0, 1]


def test_a_split_leaves_out_the_other_ranks():
    def worker():
        join(device_id=int(os.environ["LOCAL_RANK"]))
        group = dist.split_group(split_ranks=[[0]])
        return group.size() if dist.get_rank() == 0 else group

    outside = dist.GroupMember.NON_GROUP_MEMBER if torch.__version__ >= "2.14" else None
    assert launch(worker, 2) == [1, outside]
