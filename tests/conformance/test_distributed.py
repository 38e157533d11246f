"""DistributedDataParallel and NCCL's collectives, in real processes."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from dp_lessons.gpus import RankError, launch
from tests.conformance.helpers import BINDS_GROUPS, assert_same, join, raises


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for x in batches:
        optimizer.zero_grad()
        model(x).sin().mean().backward()
        optimizer.step()


@pytest.mark.parametrize(
    "options", [{}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}, "hook"]
)
def test_ddp_with_sync_batch_norm_trains_like_one_device(options):
    def worker(model, batches):
        rank = join()
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model).cuda()
        hook = options == "hook"
        wrapped = DistributedDataParallel(model, device_ids=[rank], **({} if hook else options))
        if hook:
            wrapped.register_comm_hook(None, allreduce_hook)
        train(wrapped, [x.chunk(2)[rank] for x in batches])  # DDP moves its inputs
        assert {p.grad.device for p in model.parameters()} == {torch.device("cuda", rank)}
        return model.state_dict()

    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 2))
    batches = torch.randn(3, 8, 2, 4) + torch.arange(8.0).view(8, 1, 1)
    states = launch(worker, 2, model, batches)
    train(model, batches)
    for state in states:
        assert_same(state, model.state_dict(), tol=1e-4)


def test_collectives():
    def worker():
        rank = join()

        def mine(*shape):
            return torch.full(shape, rank + 1.0, device="cuda")

        got = {"backend": dist.get_backend()}
        for name in ("SUM", "AVG", "MAX"):
            dist.all_reduce(x := mine(1), getattr(dist.ReduceOp, name))
            got[name] = x.item()
        dist.broadcast(x := mine(1), src=1)
        got["broadcast"] = x.item()
        dist.all_gather(parts := [mine(1), mine(1)], mine(1))
        got["all_gather"] = torch.cat(parts).tolist()
        dist.all_gather_into_tensor(x := mine(2), mine(1))
        got["into_tensor"] = x.tolist()
        dist.reduce_scatter(x := mine(1), [mine(1), mine(1)])
        got["reduce_scatter"] = x.item()
        dist.all_to_all(parts := [mine(1), mine(1)], [mine(1), mine(1)])
        got["all_to_all"] = torch.cat(parts).tolist()
        dist.all_gather_object(objects := [None, None], {"rank": rank})
        got["objects"] = objects
        (dist.recv if rank else dist.send)(x := mine(1), 1 - rank)
        got["send"] = x.item()
        dist.all_reduce(x := mine(1), group=dist.new_group([0, 1]), async_op=True).wait()
        got["new_group"] = x.item()
        assert x.device == torch.device("cuda", rank)
        dist.barrier(device_ids=[rank])
        dist.barrier()
        dist.destroy_process_group()
        return got

    expected = {"backend": "nccl", "SUM": 3, "AVG": 1.5, "MAX": 2, "broadcast": 2, "send": 1}
    expected |= {"all_gather": [1, 2], "into_tensor": [1, 2], "all_to_all": [1, 2]}
    expected |= {"reduce_scatter": 3, "new_group": 3, "objects": [{"rank": 0}, {"rank": 1}]}
    assert launch(worker, 2) == [expected, expected]


def test_differentiable_all_gather_sums_every_ranks_gradient():
    def worker():
        rank = join(device_id=int(os.environ["LOCAL_RANK"]))
        x = torch.ones(2, device="cuda", requires_grad=True)
        (differentiable.all_gather(x)[1] * (rank + 1)).sum().backward()
        return x.grad.tolist(), str(x.grad.device)

    assert launch(worker, 2) == [([0, 0], "cuda:0"), ([3, 3], "cuda:1")]


def test_the_sampler_deals_out_the_data_and_the_backend_may_be_left_out():
    def worker():
        join(None)
        loader = DataLoader(range(6), sampler=DistributedSampler(range(6)), pin_memory=True)
        dist.barrier()
        return [int(batch) for batch in loader]

    first, second = launch(worker, 2)
    assert sorted(first + second) == list(range(6))


@pytest.mark.parametrize(
    "use",
    [lambda: dist.all_reduce(torch.ones(1)), lambda: DistributedDataParallel(nn.Linear(1, 1))],
)
def test_nccl_refuses_cpu_tensors(use):
    with raises(RankError, "No backend type associated with device type cpu"):
        launch(lambda: (join(), use()), 2)


@pytest.mark.parametrize("backend", ["gloo", "cpu:gloo,cuda:nccl"])
def test_gloo_takes_tensors_from_both_sides(backend):
    def worker():
        join(backend)
        tensors = torch.ones(1), torch.ones(1).cuda()
        for tensor in tensors:
            dist.all_reduce(tensor)
        return [(tensor.item(), tensor.is_cuda) for tensor in tensors]

    assert launch(worker, 2) == [[(2, False), (2, True)]] * 2


def test_nccl_refuses_two_ranks_on_one_gpu():
    def forgets_set_device():
        dist.init_process_group("nccl")
        DistributedDataParallel(nn.Linear(1, 1).cuda())

    off_device = "Expected tensor on cuda:1 but found tensor on cuda:0"
    with raises(RankError, off_device if BINDS_GROUPS else "Duplicate GPU detected"):
        launch(forgets_set_device, 2)

    with raises(RankError, "Duplicate GPU detected"):
        launch(lambda: dist.init_process_group("nccl", device_id=0), 2)


@pytest.mark.skipif(not BINDS_GROUPS, reason="This torch has one NCCL backend.")
@pytest.mark.parametrize("backend", ["nccl", "nccl2", "nccl-lazy"])
def test_a_group_is_bound_to_the_local_ranks_gpu(backend):
    def worker():
        dist.init_process_group(backend)
        dist.barrier()
        group, x = dist.new_group(), torch.ones(1, device=dist.get_rank())
        dist.all_reduce(x, group=group)
        return x.item(), group.bound_device_id.index

    assert launch(worker, 2) == [(2, 0), (2, 1)]


def test_ddps_backward_can_make_the_first_collective():
    def worker():
        rank = join()
        model = DistributedDataParallel(nn.Linear(1, 1).cuda(), init_sync=False)
        model(torch.full((1, 1), float(rank)).cuda()).sum().backward()
        return model.module.weight.grad.item()

    assert launch(worker, 2) == [0.5, 0.5]
