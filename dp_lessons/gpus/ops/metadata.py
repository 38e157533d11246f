"""What torch's own operator metadata says about CUDA, read from the installed package."""

import functools
import re
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import torch


@dataclass(frozen=True)
class KernelInfo:
    """An operator's entry in native_functions.yaml."""

    checks_devices: bool  # its generated CUDA wrapper demands one device for all arguments
    structured: bool


@functools.cache
def _native_functions() -> dict[str, str]:
    # A YAML parser takes seconds over this file, and we need two fields.
    path = files("torchgen") / "packaged" / "ATen" / "native" / "native_functions.yaml"
    entries = path.read_text(encoding="utf-8").split("\n- func: ")[1:]
    return {entry.partition("(")[0]: entry for entry in entries}


@functools.cache
def kernel(op: Any) -> KernelInfo | None:
    """The entry for an operator overload, or None if it is not one of torch's own."""
    entry = _native_functions().get(op.name().removeprefix("aten::"))
    if entry is None:
        return None
    return KernelInfo(
        checks_devices=not re.search(r"^  device_check: NoCheck", entry, re.MULTILINE),
        structured=bool(re.search(r"^  structured(_delegate:|: True)", entry, re.MULTILINE)),
    )


def is_composite(op: Any) -> bool:
    """Whether an operator has no kernel of its own below autograd, and calls others."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return op.namespace == "aten" and has_kernel("CompositeExplicitAutograd") > has_kernel("CPU")


def is_random(name: str) -> bool:
    """Whether the operator of this name may draw from the default generator."""
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return False
    overloads = (getattr(packet, overload) for overload in packet.overloads())
    return any(torch.Tag.nondeterministic_seeded in op.tags for op in overloads)


@functools.cache
def autocast_policies() -> dict[str, str]:
    """Operator name to CUDA autocast policy, from the lists that torch compiles in."""
    header = (files("torch") / "include" / "ATen" / "autocast_mode.h").read_text(encoding="utf-8")
    macros = re.findall(r"#define AT_FORALL_(\w+)\(_\)(.*)", header.replace("\\\n", " "))
    return {
        name: policy
        for policy, body in macros
        if policy in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE")
        for name in re.findall(r" _\((\w+)", body)
    }
