"""Measure throughput on one synthetic batch per rank, reused at every step."""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

BATCH, WARMUP, STEPS = 4, 2, 4

gpu = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
dist.init_process_group("nccl")
torch.backends.cudnn.benchmark = True
torch.manual_seed(dist.get_rank())
net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10))
model = DDP(net.to("cuda", memory_format=torch.channels_last), device_ids=[gpu], static_graph=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01 * dist.get_world_size())
images = torch.randn(BATCH, 3, 8, 8).to("cuda", memory_format=torch.channels_last)
labels = torch.randint(10, (BATCH,), device="cuda")


def run(steps):
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    torch.cuda.synchronize()


run(WARMUP)
dist.barrier()
start = time.perf_counter()
run(STEPS)
elapsed = torch.tensor(time.perf_counter() - start, device="cuda")
dist.all_reduce(elapsed, op=dist.ReduceOp.MAX)
if dist.get_rank() == 0:
    print(f"{BATCH * STEPS * dist.get_world_size() / elapsed.item():.0f} images/s")
    print(f"peak memory {torch.cuda.max_memory_allocated() / 2**20:.1f} MiB")
dist.destroy_process_group()
