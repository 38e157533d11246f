"""Errors of torch's in a job of several ranks, with advice that checks and diagnoses both give."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KnownError:
    pattern: str  # a regular expression that is found in torch's message
    label: str
    advice: str


COMMON_ERRORS = (
    KnownError(
        "process group has not been initialized",
        "no process group",
        "Call `dist.init_process_group` before anything that needs the other ranks, and "
        "`destroy_process_group` last.",
    ),
    KnownError(
        "No backend type associated",
        "CPU tensor with NCCL",
        "NCCL carries only tensors on a GPU. Move this one there.",
    ),
    KnownError(
        "invalid device ordinal",
        "ranks share a GPU",
        "Choose the GPU by `LOCAL_RANK`, which counts on one node. `RANK` counts over all nodes.",
    ),
    KnownError(
        "same device",
        "mixes devices",
        "Put the model and its data on the rank's own GPU, `LOCAL_RANK`. A tensor that came from "
        "another rank inside a pickled object is still on that rank's GPU.",
    ),
)
