"""A quick proof that the simulator and the installed torch still fit together."""

from typing import Any

import torch

from dp_lessons.gpus.hardware import asked_for
from dp_lessons.gpus.simulation import Simulation
from dp_lessons.gpus.simulator_errors import UnsupportedTorchError


def _expect(holds: bool, what: str) -> None:
    if not holds:
        raise AssertionError(what)


def _exercise() -> None:
    layer = torch.nn.Linear(1, 1, device="meta", dtype=torch.float32)  # draws no random numbers
    layer.weight = torch.nn.Parameter(torch.full((1, 1), 2.0, device="cuda", dtype=torch.float32))
    layer.bias = None  # type: ignore[assignment]
    x = torch.ones(4, 1, device="cpu", dtype=torch.float32)
    _expect(x.cuda(1).exp().device == torch.device("cuda:1"), "a result lost its device")

    y = torch.nn.DataParallel(layer)(x)
    _expect(y.get_device() == 0 and y.tolist() == [[2]] * 4, "DataParallel's output is wrong")
    (gradient,) = torch.autograd.grad(y.sum(), layer.weight)
    _expect(gradient.get_device() == 0 and gradient.item() == 4, "a gradient is wrong")
    try:
        x.cuda(0) + x.cuda(1)
    except RuntimeError as error:
        _expect("cuda:0 and cuda:1" in str(error), str(error))
    else:
        _expect(False, "tensors on two GPUs were added")


def exercise_rank() -> None:
    """Each of two ranks runs this. Their inputs are 0 and 1, so the mean gradient is a half."""
    from torch.distributed.fsdp import fully_shard  # slow to import, and seldom needed

    torch.distributed.init_process_group("nccl")
    torch.cuda.set_device(rank := torch.distributed.get_rank())
    x = torch.full((1, 1), rank, device="cuda", dtype=torch.float32)
    for wrap in (torch.nn.parallel.DistributedDataParallel, fully_shard):
        layer = torch.nn.Linear(1, 2, bias=False, device="cuda", dtype=torch.float32)
        model: Any = wrap(layer)
        model(x).sum().backward()
        gradient: Any = layer.weight.grad
        whole = gradient.full_tensor() if wrap is fully_shard else gradient
        is_right = whole.get_device() == rank and whole.tolist() == [[0.5], [0.5]]
        _expect(is_right, f"the gradient under {wrap.__name__} is wrong")


def self_test() -> None:
    """Raise `UnsupportedTorchError` unless DataParallel works on two simulated GPUs."""
    simulation = Simulation(asked_for(2))
    try:
        simulation.start()
        with torch.inference_mode(False), torch.enable_grad():
            _exercise()
    except Exception as error:
        raise UnsupportedTorchError.caused_by(error) from error
    finally:
        simulation.stop()
