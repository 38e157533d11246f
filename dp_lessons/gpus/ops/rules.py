"""CUDA's rules for an operator whose tensors are on several devices, in CUDA's words."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from dp_lessons.gpus.machine import CPU, device_name
from dp_lessons.gpus.ops import metadata
from dp_lessons.gpus.tags import tag_of, tensors_in

_SAME_DEVICE = "Expected all tensors to be on the same device, but "


class Operand(NamedTuple):
    name: str
    tensor: Tensor
    device: int
    written: bool

    @property
    def is_cpu_scalar(self) -> bool:
        return self.device == CPU and self.tensor.dim() == 0 and not self.written


def result_device(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    """Raise if CUDA would, and otherwise say where the result goes.

    None means that the operator only calls others, and that they decide.
    """
    name = op._schema.name.removeprefix("aten::")
    rule = _SPECIAL.get(name) or _SPECIAL.get(name.removesuffix("_"))
    if rule is None and op.is_view:
        rule = _anywhere
    if rule is None:
        if metadata.is_composite(op):
            return None
        kernel = metadata.kernel(op)
        rule = _one_device if kernel and kernel.checks_devices else _elementwise
    return rule(op, _operands(op, args, kwargs))


def _operands(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Operand]:
    """The tensors with a known device, in the order CUDA checks them: `out` first."""
    arguments = op._schema.arguments
    values = {argument.name: value for argument, value in zip(arguments, args, strict=False)}
    values.update(kwargs)
    return [
        Operand(argument.name, tensor, device, argument.is_write)
        for argument in sorted(arguments, key=lambda argument: not argument.is_out)
        for tensor in tensors_in([values.get(argument.name)])
        if (device := tag_of(tensor)) is not None
    ]


def _wrapper_name(op: Any) -> str:
    name, overload = op._schema.name.removeprefix("aten::"), op._schema.overload_name
    if any(argument.is_out for argument in op._schema.arguments):
        name += "_out"
    kernel = metadata.kernel(op)
    if kernel and kernel.structured:
        return f"wrapper_CUDA_{name}_{overload}" if overload else f"wrapper_CUDA_{name}"
    return f"wrapper_CUDA_{overload}_{name}"


def _one_device(op: Any, operands: list[Operand], wrapper: str | None = None) -> int:
    """The check in the generated wrapper of most kernels. Scalars get no exemption."""
    first = operands[0].device
    for operand in operands:
        if operand.device != first:
            raise RuntimeError(
                f"{_SAME_DEVICE}got {operand.name} is on {device_name(operand.device)}, "
                f"different from other tensors on {device_name(first)} "
                f"(when checking argument in method {wrapper or _wrapper_name(op)})"
            )
    return first


def _elementwise(op: Any, operands: list[Operand], cpu_scalars: int = 1) -> int:
    """TensorIterator's check."""
    common = next((operand.device for operand in operands if operand.device != CPU), CPU)
    strays = [operand for operand in operands if operand.device != common]
    for position, operand in enumerate(strays):
        if not (cpu_scalars and operand.is_cpu_scalar):
            raise RuntimeError(
                f"{_SAME_DEVICE}found at least two devices, "
                f"{device_name(common)} and {device_name(operand.device)}!"
            )
        if position >= cpu_scalars:
            raise RuntimeError("Trying to pass too many CPU scalars to non-CPU kernel!")
    return common


def _anywhere(op: Any, operands: list[Operand]) -> int:
    """Copies, and operators that only read the other tensors' shape or single value."""
    return operands[0].device


def _where(op: Any, operands: list[Operand]) -> int:
    return _elementwise(op, operands, cpu_scalars=3)


def check_index(device: int, home: int) -> None:
    if device not in (CPU, home):
        raise RuntimeError(
            "indices should be either on cpu or on the same device as the indexed tensor "
            f"({device_name(home)})"
        )


def _indexing(op: Any, operands: list[Operand]) -> int:
    home = operands[0].device
    for operand in operands:
        if operand.name == "indices":
            check_index(operand.device, home)
    return _filling(op, [operand for operand in operands if operand.name != "indices"])


def _filling(op: Any, operands: list[Operand]) -> int:
    """A single value is fetched from any device."""
    kept = [o for o in operands if o.name not in ("value", "values") or o.tensor.dim() > 0]
    return _elementwise(op, kept or operands, cpu_scalars=0)


def _masked_fill(op: Any, operands: list[Operand]) -> int:
    home = operands[0].device
    for operand in operands:
        if operand.name == "mask" and operand.device != home:
            raise RuntimeError(
                "expected self and mask to be on the same device, but got mask on "
                f"{device_name(operand.device)} and self on {device_name(home)}"
            )
    return home


def _convolution(op: Any, operands: list[Operand]) -> int:
    def legacy_type(operand: Operand) -> str:
        name = operand.tensor.type()
        return name if operand.device == CPU else name.replace("torch.", "torch.cuda.")

    first = operands[0]
    for operand in operands[1:]:
        if (operand.device == CPU) != (first.device == CPU):
            message = (
                f"Input type ({legacy_type(first)}) and {operand.name} type "
                f"({legacy_type(operand)}) should be the same"
            )
            if first.device == CPU:
                message += (
                    f" or input should be a MKLDNN tensor and {operand.name} is a dense tensor"
                )
            raise RuntimeError(message)
    return _one_device(op, operands, "wrapper_CUDA__cudnn_convolution")


def _batch_norm(op: Any, operands: list[Operand]) -> int:
    first = operands[0]
    affine = {"weight", "bias"} <= {operand.name for operand in operands}
    cudnn = first.device != CPU and first.tensor.dim() > 2 and affine
    return _one_device(op, operands, "wrapper_CUDA__cudnn_batch_norm" if cudnn else None)


def _fused_step(op: Any, operands: list[Operand]) -> int:
    kept = [operand for operand in operands if not (operand.name == "lr" and operand.is_cpu_scalar)]
    return _one_device(op, kept)


# Kernels that do their own checking, in code that no metadata describes. An entry also covers
# the operator's in-place form.
_SPECIAL: dict[str, Callable[[Any, list[Operand]], int]] = {
    **dict.fromkeys(("copy", "fill", "bernoulli", "set", "is_set_to"), _anywhere),
    **dict.fromkeys(("index", "index_put", "_index_put_impl"), _indexing),
    **dict.fromkeys(("_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad"), _fused_step),
    "where": _where,
    "index_fill": _filling,
    "masked_fill": _masked_fill,
    "convolution": _convolution,
    "native_batch_norm": _batch_norm,
}
