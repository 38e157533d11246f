"""What torch.cuda says of memory, and the limit."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dp_lessons import watch_memory
from tests.conformance.helpers import Calls, ones, raises

MIB = 2**20


def test_the_peak_outlasts_the_tensor_until_it_is_reset():
    torch.cuda.reset_peak_memory_stats(1)
    before, free = torch.cuda.memory_allocated(1), torch.cuda.mem_get_info(1)
    x = ones(1, MIB).exp()[1:]
    assert torch.cuda.memory_reserved(1) >= torch.cuda.memory_allocated(1) == before + 4 * MIB
    assert (
        torch.cuda.mem_get_info(1)[1] == free[1] == torch.cuda.get_device_properties(1).total_memory
    )
    del x
    assert torch.cuda.max_memory_allocated(1) == before + 8 * MIB
    assert torch.accelerator.max_memory_allocated(1) == before + 8 * MIB
    assert "Allocated memory" in torch.cuda.memory_summary(1)
    torch.cuda.reset_peak_memory_stats(1)
    assert torch.cuda.max_memory_allocated(1) == torch.cuda.memory_allocated(1) == before


def test_past_its_share_a_gpu_is_out_of_memory_and_then_goes_on():
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(1).total_memory
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved(1) + 100 * MIB) / total, 1
    )
    try:
        x = ones(1, 15 * MIB)
        for too_much in (
            lambda: x + 1,
            lambda: ones(1, 2**40),
            lambda: ones("cpu", 15 * MIB).to(1),
        ):
            with raises(torch.OutOfMemoryError, "CUDA out of memory. Tried to allocate", "GPU 1"):
                too_much()
        assert x.to(0).add(1)[:2].to(1).tolist() == [2, 2]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, 1)


@pytest.mark.parametrize("inside", [False, True])
def test_the_gathered_logits_and_their_loss_fill_the_first_gpu(inside):
    def forward(self, x, y):
        return F.cross_entropy(self.out(x), y, reduction="none") if inside else self.out(x)

    model = nn.DataParallel(Calls(forward, out=nn.Linear(16, 4096)).cuda())
    x, y = torch.randn(1024, 16).cuda(), torch.randint(4096, (1024,)).cuda()

    def step():
        (model(x, y).mean() if inside else F.cross_entropy(model(x, y), y)).backward()

    step()  # real GPUs allocate their workspaces
    with watch_memory() as memory:
        before = memory.live
        step()
    rise = [(peak - start) / MIB for peak, start in zip(memory.peak, before, strict=True)]
    # The logits take 16 MiB. Their log-softmax, its gradient and theirs are alive at one time.
    assert rise == pytest.approx([24, 24] if inside else [48, 8], abs=1.5)
