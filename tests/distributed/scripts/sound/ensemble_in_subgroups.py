"""Train two independent ensemble members in subgroups and average their predictions."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

gpu = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
size = world // 2
groups = [dist.new_group(list(range(i * size, (i + 1) * size))) for i in range(2)]
member = rank // size
cpu_group = dist.new_group(backend="gloo")

torch.manual_seed(rank)
net = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 3)).cuda()
model = DDP(net, device_ids=[gpu], process_group=groups[member])
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for _ in range(4):
    x = torch.randn(8, 6, device="cuda")
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), x[:, :3].argmax(1)).backward()
    optimizer.step()

model.eval()
with torch.no_grad():
    probabilities = net(torch.eye(6, device="cuda")).softmax(1).cpu()
dist.all_reduce(probabilities, group=cpu_group)
if rank == 0:
    print((probabilities / world).argmax(1).tolist())
if dist.get_rank(groups[member]) == 0:
    torch.save(net.state_dict(), f"member_{member}.pt")
dist.destroy_process_group()
