"""Where a collective comes from: the user's lines, and what torch is doing on their behalf."""

import os
import sys
from functools import cache
from types import FrameType

import torch

from dp_lessons.introspect.source_lines import script_stack
from .calls import Collective

_TORCH = os.path.dirname(torch.__file__) + os.sep
_DDP = "nn/parallel/distributed.py"
_FSDP = "distributed/fsdp/"
# A part of one of torch's files, a function or "" for any, and what a collective there is for.
# The innermost frame that is listed decides.
_PURPOSES = (
    ("", "_verify_param_shape_across_processes", "DDP's constructor is comparing the models"),
    (_DDP, "_sync_module_buffers", "DDP's forward is broadcasting {buffers}"),
    (_DDP, "_sync_final_model", "join is copying the last rank's weights"),
    (_DDP, "__init__", "DDP's constructor is copying rank 0's weights"),
    (_DDP, "_pre_forward", "DDP's forward is agreeing with the others on the next backward"),
    ("algorithms/join.py", "__exit__", "join is standing in for a rank that has run out of data"),
    ("ddp_comm_hooks/", "", "DDP's backward is averaging gradients in a hook"),
    ("nn/modules/_functions.py", "", "SyncBatchNorm is sharing its statistics"),
    ("zero_redundancy_optimizer.py", "", "ZeRO is sharing updated weights or its state"),
    ("distributed/checkpoint/", "", "a distributed checkpoint is being saved or loaded"),
    (_FSDP, "clip_grad_norm_", "FSDP is adding up the norm of the gradient"),
    (_FSDP, "_check_order", "FSDP is comparing the ranks' order of layers"),
    (_FSDP, "", "FSDP is {fsdp}"),
    ("distributed/tensor/", "", "a DTensor is being gathered or reduced"),
    ("distributed/nn/functional.py", "backward", "a differentiable collective is in its backward"),
    ("autograd/graph.py", "_engine_run_backward", "{backward}"),
)
_IN_FSDP = {
    "all_gather": "gathering a layer's weights",
    "broadcast": "copying rank 0's weights",
    "barrier": "waiting for the others",
}


@cache
def _purpose(file: str, function: str) -> str:
    path = file.replace(os.sep, "/")
    listed = (text for part, name, text in _PURPOSES if part in path and name in ("", function))
    return next(listed, "") if file.startswith(_TORCH) else ""


def note_origin(call: Collective, from_python: bool) -> None:
    call.stack = script_stack()
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not call.purpose:
        code = frame.f_code
        if code.co_filename.endswith("distributed_c10d.py") and code.co_name[0] != "_":
            call.function = code.co_name
        elif text := _purpose(code.co_filename, code.co_name):
            buffers = len(frame.f_locals["self"].modules_buffers) if "{buffers}" in text else 0
            call.purpose = text.format(
                buffers=f"{buffers} buffer{'s' * (buffers != 1)}",
                fsdp=_IN_FSDP.get(call.kind, "averaging gradients"),
                backward="" if from_python else "DDP's backward is averaging gradients",
            )
            break
        frame = frame.f_back
