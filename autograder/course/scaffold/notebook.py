# %% [markdown]
# # 50 · My lesson
#
# This module counts its calls. On two GPUs, the count stays at 0.

# %% role="setup"
import dp_lessons

# %% role="setup"
import torch
from torch import nn

dp_lessons.use_gpus(2)

# %% [markdown] task="my-lesson/count"
# Make `int(counter.calls)` the number of calls so far, on any number of GPUs.


# %% answer="my-lesson/count"
class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x


# %% reference="my-lesson/count"
class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls.add_(1)
        return x


# %% wrong="my-lesson/count" about="a new tensor each time" mistake="count is lost"
class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls = self.calls + 1
        return x


# %% right="my-lesson/count" about="with an operator" edits="reference"
{"self.calls.add_(1)": "self.calls += 1"}
