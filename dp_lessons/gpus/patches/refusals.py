"""What only real GPUs can do. Each says so, rather than give a wrong answer or crash in C++."""

import functools
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorConverter

from dp_lessons.gpus.errors import not_simulated, refusing
from dp_lessons.gpus.patcher import Patches


def _install_memory(patches: Patches) -> None:
    statistics = refusing("CUDA's memory allocator", "Only memory_allocated() is available.")
    limits = refusing("A GPU's memory limit", "Simulated GPUs share the computer's memory.")
    patches.add(
        torch._C,
        _cuda_memoryStats=statistics,
        _cuda_memorySnapshot=statistics,
        _cuda_setMemoryFraction=limits,
        _accelerator_getDeviceStats=statistics,
        _accelerator_getMemoryInfo=limits,
    )
    for module in (torch.cuda, torch.cuda.memory):
        patches.replace(module, mem_get_info=limits)


def _install_tools(patches: Patches) -> None:
    profile = torch.autograd.profiler.profile
    start_profile, make_fake = profile.__init__, FakeTensorConverter.from_real_tensor
    set_default_type = torch._C._set_default_tensor_type

    @functools.wraps(start_profile)
    def profile_cpu_only(self: Any, *args: Any, **kwargs: Any) -> None:
        start_profile(self, *args, **kwargs)
        if self.use_device == "cuda":
            raise not_simulated("GPU timing", "Profile the CPU activity alone.")

    def fake_cpu_only(self: Any, fake_mode: Any, t: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if t.is_cuda:
            raise not_simulated("Exporting a model from a GPU", "Move it to the CPU first.")
        return make_fake(self, fake_mode, t, *args, **kwargs)

    def default_to_cpu_only(kind: Any) -> None:
        if getattr(kind, "is_cuda", False):
            raise not_simulated(
                "A CUDA default tensor type", 'Use torch.set_default_device("cuda").'
            )
        set_default_type(kind)

    patches.replace(profile, __init__=profile_cpu_only)
    patches.replace(FakeTensorConverter, from_real_tensor=fake_cpu_only)
    patches.replace(torch._C, _set_default_tensor_type=default_to_cpu_only)


def install(patches: Patches) -> None:
    _install_memory(patches)
    _install_tools(patches)
    graphs, kernels = refusing("A CUDA graph"), refusing("A custom CUDA kernel")
    patches.replace(torch.cuda.CUDAGraph, __new__=graphs)
    patches.replace(
        torch.cuda,
        make_graphed_callables=graphs,
        graph_pool_handle=graphs,
        cudart=refusing("The CUDA runtime library"),
        _compile_kernel=kernels,
        _get_pynvml_handler=refusing("A GPU's utilisation, temperature, power or clock"),
    )
    patches.add(
        torch._C,
        _cuda_sleep=refusing("GPU timing"),
        _cuda_set_sync_debug_mode=refusing("Synchronisation with a GPU"),
        _cuda_jiterator_compile_and_launch_kernel=kernels,
        _accelerator_getDeviceCapability=refusing("A GPU's list of supported dtypes"),
    )
