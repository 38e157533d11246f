"""`torch.autocast("cuda")`: CUDA's casting policies, which differ from the CPU's."""

import functools
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from dp_lessons.gpus.machine import CPU
from dp_lessons.gpus.ops import metadata, moves
from dp_lessons.gpus.tags import gpu_of, tensors_in

_POWERS = ("matrix_power", "linalg_matrix_power")
# Operators that get their policy from one that they call, or from cuDNN.
_LIKE = {
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), "lstm_cell"),
    **dict.fromkeys(("cross_entropy_loss", "nll_loss_nd"), "nll_loss"),
    **dict.fromkeys(("norm", "linalg_norm", "pairwise_distance"), "dist"),
    **dict.fromkeys(("linalg_matmul", *_POWERS), "matmul"),
    **dict.fromkeys(("trapezoid", "trapz", "cumulative_trapezoid"), "sum"),
    "inner": "tensordot",
    "square": "pow",
    "arccos": "acos",
    "arcsin": "asin",
    "arctan2": "atan2",
}
_BINARY_CROSS_ENTROPY = (
    "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.\n"
    "Many models use a sigmoid layer right before the binary cross entropy layer.\n"
    "In this case, combine the two layers using "
    "torch.nn.functional.binary_cross_entropy_with_logits\n"
    "or torch.nn.BCEWithLogitsLoss.  binary_cross_entropy_with_logits and BCEWithLogits are\n"
    "safe to autocast."
)
_CPU_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


def cpu_autocast_off() -> AbstractContextManager[Any]:
    """`torch.autocast("cpu")` leaves tensors on a GPU alone."""
    return torch._C._ExcludeDispatchKeyGuard(_CPU_AUTOCAST)


def _eligible(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64 and gpu_of(tensor) != CPU


def _cast(dtype: torch.dtype, value: Any) -> Any:
    if isinstance(value, Tensor) and _eligible(value):
        return moves.to(None, (value, dtype), {})
    if type(value) in (list, tuple):
        return type(value)(_cast(dtype, item) for item in value)
    return value


def cast_arguments(name: str, args: Any, kwargs: moves.Kwargs) -> tuple[Any, moves.Kwargs]:
    """The arguments as the operator gets them under the thread's CUDA autocast setting."""
    if not torch.is_autocast_enabled("cuda") or kwargs.get("out") is not None:
        return args, kwargs
    if name == "binary_cross_entropy":
        raise RuntimeError(_BINARY_CROSS_ENTROPY)
    name = name.strip("_") if name.startswith("__") else name.removeprefix("special_")
    policy = metadata.autocast_policies().get(_LIKE.get(name, name))
    values = (*args, *kwargs.values())
    dtype = torch.get_autocast_dtype("cuda")
    if policy is None or (name in _POWERS and kwargs.get("n", values[-1]) < 2):  # no product yet
        return args, kwargs
    if policy == "FP32_SET_OPT_DTYPE" and any(isinstance(value, torch.dtype) for value in values):
        return args, kwargs
    if policy == "PROMOTE":
        if any(t.dtype == torch.float32 and _eligible(t) for t in tensors_in(values)):
            dtype = torch.float32
    elif policy != "LOWER_PRECISION_FP":
        dtype = torch.float32
    cast = functools.partial(_cast, dtype)
    return cast(args), {key: cast(value) for key, value in kwargs.items()}
