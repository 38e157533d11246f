"""Save a sharded model and optimizer, load them into fresh ones and train on."""

import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)).cuda()
    fully_shard(model[0])
    fully_shard(model)
    return model, torch.optim.Adam(model.parameters(), lr=0.01)


def train(model, optimizer, steps):
    for step in steps:
        seed = 1 + step * dist.get_world_size() + dist.get_rank()
        x = torch.randn(4, 8, generator=torch.Generator().manual_seed(seed)).cuda()
        nn.functional.mse_loss(model(x), x).backward()
        optimizer.step()
        optimizer.zero_grad()


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
model, optimizer = build()
train(model, optimizer, range(3))
weights, moments = get_state_dict(model, optimizer)
dcp.save({"model": weights, "optim": moments, "step": 3}, checkpoint_id="checkpoint")

model, optimizer = build()
weights, moments = get_state_dict(model, optimizer)
state = {"model": weights, "optim": moments, "step": 0}
dcp.load(state, checkpoint_id="checkpoint")
set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])
train(model, optimizer, range(state["step"], 6))
dist.destroy_process_group()
