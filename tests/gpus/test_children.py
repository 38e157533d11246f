"""What a child process sees, and what is left afterwards."""

import os
import subprocess
import sys

import pytest
import torch

from dp_lessons import launch, simulated_gpus


def python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("first", ["torch", "dp_lessons.gpus"])
@pytest.mark.slow
def test_a_child_sees_the_gpus_and_their_limit(first):
    code = f"import {first}, torch; print(torch.ones(1).cuda(2).device, torch.cuda.mem_get_info())"
    with simulated_gpus(3, memory=4096):
        assert python(code) == "cuda:2 (4096, 4096)"


def test_a_child_without_torch_loads_nothing_and_keeps_its_own_sitecustomize(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    code, before = "import sys; print(sorted(sys.modules), sys.path)", dict(os.environ)
    with simulated_gpus(2):
        inside = python(code)
    assert dict(os.environ) == before
    assert inside == python(code) and inside.startswith("mine")


@pytest.mark.parametrize(
    ("mask", "seen"), [("3,1", [3, 1]), ("2,9,0", [2]), ("", []), ("-1", []), ("1,1", [])]
)
def test_the_mask_counts_until_cuda_is_first_used(mask, seen, monkeypatch):
    with simulated_gpus(4):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
        assert not torch.cuda.is_initialized() and torch.cuda.is_available() == bool(seen)
        gpus = range(torch.cuda.device_count())
        assert [torch.cuda.get_device_properties(gpu).pci_bus_id for gpu in gpus] == seen
        with pytest.raises(RuntimeError, match=r"invalid device ordinal|No CUDA GPUs"):
            torch.ones(1).cuda(len(seen))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
        assert torch.cuda.device_count() == (len(seen) or 3)


def test_ranks_on_two_nodes():
    def worker():
        numbers = [int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "GROUP_RANK")]
        torch.cuda.set_device(numbers[1])
        torch.distributed.init_process_group("nccl")
        torch.distributed.all_reduce(total := torch.ones(1).cuda())
        return *numbers, torch.cuda.device_count(), total.item()

    assert launch(worker, 4, nodes=2) == [(rank, rank % 2, rank // 2, 2, 4) for rank in range(4)]
