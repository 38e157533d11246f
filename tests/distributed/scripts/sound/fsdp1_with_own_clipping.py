"""Clip with FSDP's own method and gather a full state dict for rank 0."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullStateDictConfig, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

gpu = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
dist.init_process_group("nccl")
torch.manual_seed(dist.get_rank())
model = FSDP(
    nn.Sequential(nn.Linear(10, 24), nn.LayerNorm(24), nn.ReLU(), nn.Linear(24, 5)),
    auto_wrap_policy=ModuleWrapPolicy({nn.Linear}),
    device_id=gpu,
    sync_module_states=True,
    use_orig_params=True,
)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

for _ in range(5):
    x = torch.randn(8, 10, device=gpu)
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), x[:, :5].argmax(1)).backward()
    model.clip_grad_norm_(0.5)
    optimizer.step()

config = FullStateDictConfig(offload_to_cpu=True, rank0_only=True)
with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, config):
    state = model.state_dict()
if dist.get_rank() == 0:
    torch.save(state, "model.pt")
dist.barrier()
dist.destroy_process_group()
