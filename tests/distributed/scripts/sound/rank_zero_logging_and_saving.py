"""Log and save on rank 0, then load the saved weights everywhere after a barrier."""

import json
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def main():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    is_main = dist.get_rank() == 0
    x = torch.randn(32, 6, generator=torch.Generator().manual_seed(1))
    dataset = TensorDataset(x, x.sum(1, keepdim=True))
    loader = DataLoader(dataset, batch_size=8, sampler=DistributedSampler(dataset))
    net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1)).to(device)
    model = nn.parallel.DistributedDataParallel(net, device_ids=[device.index])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        running = torch.zeros((), device=device)
        for inputs, targets in loader:
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(inputs.to(device)), targets.to(device))
            loss.backward()
            optimizer.step()
            running += loss.detach()
        dist.reduce(running, dst=0)
        if is_main:
            mean = running.item() / (len(loader) * dist.get_world_size())
            with open("log.jsonl", "a") as log:
                log.write(json.dumps({"epoch": epoch, "loss": mean}) + "\n")
            torch.save(model.module.state_dict(), "last.pt")
        dist.barrier()

    net.load_state_dict(torch.load("last.pt", map_location=device))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
