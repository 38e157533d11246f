"""Place one stage on each of two GPUs and pass activations and gradients between them."""

import os

import torch
import torch.distributed as dist
from torch import nn

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
first = dist.get_rank() == 0
torch.manual_seed(dist.get_rank())
stage = (nn.Sequential(nn.Linear(8, 16), nn.ReLU()) if first else nn.Linear(16, 4)).cuda()
optimizer = torch.optim.SGD(stage.parameters(), lr=0.1)
# Both stages draw the same batches: the first needs inputs, the second labels.
rng = torch.Generator().manual_seed(9)

for step in range(4):
    x = torch.randn(6, 8, generator=rng).cuda()
    optimizer.zero_grad()
    if first:
        hidden = stage(x)
        dist.send(hidden.detach(), dst=1)
        grad = torch.empty_like(hidden)
        dist.recv(grad, src=1)
        hidden.backward(grad)
    else:
        hidden = torch.empty(6, 16, device="cuda")
        dist.recv(hidden, src=0)
        loss = nn.functional.cross_entropy(stage(hidden.requires_grad_()), x[:, :4].argmax(1))
        loss.backward()
        dist.send(hidden.grad, dst=0)
        print(step, loss.item())
    optimizer.step()

torch.save(stage.state_dict(), f"stage_{dist.get_rank()}.pt")
dist.destroy_process_group()
