"""Normalize a padded sequence loss by the number of tokens on all ranks."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils.rnn import pad_sequence


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8, padding_idx=0)
        self.rnn = nn.GRU(8, 12, batch_first=True)
        self.out = nn.Linear(12, 3)

    def forward(self, tokens):
        return self.out(self.rnn(self.embed(tokens))[0])


gpu = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
dist.init_process_group("nccl")
torch.manual_seed(dist.get_rank())
model = DDP(Tagger().cuda(), device_ids=[gpu])
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
criterion = nn.CrossEntropyLoss(reduction="sum")

for _ in range(5):
    sentences = [torch.randint(1, 20, (n,)) for n in torch.randint(2, 10, (4,)).tolist()]
    tokens = pad_sequence(sentences, batch_first=True).cuda()
    tags = (tokens % 3).masked_fill(tokens == 0, -100)
    count = (tags != -100).sum()
    dist.all_reduce(count)
    # DDP divides by the world size, which the global count already covers.
    loss = criterion(model(tokens).flatten(0, 1), tags.flatten()) * dist.get_world_size() / count
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

dist.destroy_process_group()
