"""Start each gradient's all-reduce from a hook and wait for all before the step."""

import os

import torch
import torch.distributed as dist
from torch import nn

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
torch.manual_seed(dist.get_rank())
model = nn.Sequential(nn.Linear(9, 18), nn.ELU(), nn.Linear(18, 1)).cuda()
pending = []


def start_reduction(param):
    pending.append(dist.all_reduce(param.grad, op=dist.ReduceOp.AVG, async_op=True))


for param in model.parameters():
    dist.broadcast(param.data, src=0)
    param.register_post_accumulate_grad_hook(start_reduction)
optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)

for step in range(5):
    x = torch.randn(8, 9).cuda()
    loss = nn.functional.mse_loss(model(x), x.norm(dim=1, keepdim=True))
    mean_loss = loss.detach().clone()
    logging = dist.all_reduce(mean_loss, op=dist.ReduceOp.AVG, async_op=True)
    loss.backward()
    while pending:
        pending.pop().wait()
    optimizer.step()
    optimizer.zero_grad()
    logging.wait()
    if dist.get_rank() == 0:
        print(step, mean_loss.item())

dist.destroy_process_group()
