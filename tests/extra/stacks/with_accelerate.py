"""Trains a classifier with accelerate, and evaluates 21 samples. Usage: OUT"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator()
torch.manual_seed(0)
x = torch.randn(53, 6)
y = (x[:, 0] > x[:, 1]).long()
model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
size = 8 // accelerator.num_processes
train = DataLoader(TensorDataset(x[:32], y[:32]), size)
test = DataLoader(TensorDataset(x[32:], y[32:]), size)
model, optimizer, train, test = accelerator.prepare(model, optimizer, train, test)
for features, labels in train:
    optimizer.zero_grad()
    accelerator.backward(nn.functional.cross_entropy(model(features), labels))
    accelerator.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
model.eval()
with torch.no_grad():
    logits = torch.cat([accelerator.gather_for_metrics(model(features)) for features, _ in test])
if accelerator.is_main_process:
    values = {"logits": logits, **accelerator.unwrap_model(model).state_dict()}
    result = {"values": values, "gpus": accelerator.num_processes, "device": logits.device.type}
    torch.save(result, Path(sys.argv[1], "result.pt"))
accelerator.end_training()
