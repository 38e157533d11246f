"""Collect rollouts per rank, normalize advantages globally and reuse them for clipped updates."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributions import Categorical
from torch.nn.parallel import DistributedDataParallel as DDP

gpu = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
dist.init_process_group("nccl")
torch.manual_seed(dist.get_rank())
policy = DDP(nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 4)).cuda(), device_ids=[gpu])
optimizer = torch.optim.Adam(policy.parameters(), lr=3e-3, eps=1e-5)

for iteration in range(3):
    optimizer.param_groups[0]["lr"] = 3e-3 * (1 - iteration / 3)
    states = torch.randn(16, 4, device="cuda")
    with torch.no_grad():
        behaviour = Categorical(logits=policy.module(states))
        actions = behaviour.sample()
        old_log_probs = behaviour.log_prob(actions)
    rewards = states.gather(1, actions[:, None]).squeeze(1)
    everyone = rewards.new_empty(len(rewards) * dist.get_world_size())
    dist.all_gather_into_tensor(everyone, rewards)
    advantages = (rewards - everyone.mean()) / (everyone.std() + 1e-8)

    for _ in range(2):
        ratio = (Categorical(logits=policy(states)).log_prob(actions) - old_log_probs).exp()
        loss = -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    returns = [None] * dist.get_world_size()
    dist.all_gather_object(returns, rewards.mean().item())
    if dist.get_rank() == 0:
        print(iteration, sum(returns) / len(returns))

dist.destroy_process_group()
