"""`dp-lessons doctor`: versions, devices and the simulator's self-test."""

import argparse
import os
import platform
from importlib import metadata


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    _show("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in ("dp-lessons", "torch", "jupyterlab"):
        try:
            _show(package, metadata.version(package))
        except metadata.PackageNotFoundError:
            _show(package, "not installed")
    try:
        import torch

        from dp_lessons.gpus import self_test
        from dp_lessons.gpus.ranks.launcher import self_test_ranks
    except (ImportError, OSError, RuntimeError) as error:
        _show("Self-test", f"FAILED. {error}")
        return 1

    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    _show("Real GPUs", ", ".join(names) or "none")
    _show("DP_LESSONS_GPUS", os.environ.get("DP_LESSONS_GPUS") or "auto (not set)")
    has_gloo = torch.distributed.is_available() and torch.distributed.is_gloo_available()
    _show("gloo, for DDP", "available" if has_gloo else "missing from this build of torch")
    try:
        self_test()
        if has_gloo:
            self_test_ranks()
    except RuntimeError as error:
        _show("Self-test", f"FAILED. {error}")
        return 1
    working = "DataParallel, DDP and FSDP work" if has_gloo else "DataParallel works"
    _show("Self-test", f"passed: {working} on simulated GPUs")
    return 0


def _show(label: str, value: str) -> None:
    print(f"{label:<17}{value}")
