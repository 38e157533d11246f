"""Plain PyTorch assertions about two GPUs. `make test-gpu` runs them, unchanged, on real ones."""

import pytest
import torch


@pytest.fixture(autouse=True)
def two_gpus(gpus):
    torch.manual_seed(0)
    # Comparisons with the CPU need full float32, which cuDNN does not use by default.
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield
