"""The "nccl" backend of torch.distributed, played by gloo, with NCCL's demands kept."""

import atexit
import functools
import inspect
import os
import socket
import time
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from dp_lessons.gpus.errors import hide_own_frames
from dp_lessons.gpus.machine import CPU, device_name, thread
from dp_lessons.gpus.patcher import Patches
from dp_lessons.gpus.tags import gpu_of, tensors_in

_COLLECTIVES = (
    *("allreduce", "allgather", "all_gather", "alltoall", "all_to_all"),
    *("reduce", "broadcast", "gather", "scatter"),
)
_POINT_TO_POINT = ("send", "recv")
_NCCL_VERSION = (2, 27, 0)  # nominal: torch logs it, and enables features by it


@dataclass
class _NcclGroup:
    takes_cpu_tensors: bool  # it also has a CPU backend, as in "cpu:gloo,cuda:nccl"
    connected: bool = False


_groups: weakref.WeakKeyDictionary[Any, _NcclGroup] = weakref.WeakKeyDictionary()


# A gloo thread needs the interpreter's lock to drop finished work, which refers to our mode. If
# DDP, freed with that lock held, were a group's last owner, it would wait for the thread for ever.
_kept_alive: list[Any] = []


@atexit.register
def _release_groups() -> None:
    if _kept_alive:
        _kept_alive.clear()
        time.sleep(0.05)  # let gloo's threads finish before the interpreter goes


def _over_gloo(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the function that makes every process group."""

    @functools.wraps(original)
    def new_group(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        asked = call.arguments["backend"]
        nccl = "nccl" in asked or asked == dist.Backend.UNDEFINED
        call.arguments["device_id"] = None
        if nccl:
            call.arguments.update(backend=dist.Backend.GLOO, backend_options=None)
        group, store = original(*call.args, **call.kwargs)
        _kept_alive.append(group)
        if nccl and store is not None:
            world = dist.distributed_c10d._world
            world.pg_map[group] = (asked, store)
            world.pg_backend_config[group] = str(dist.BackendConfig(asked))
            _groups[group] = _NcclGroup(takes_cpu_tensors="cpu:" in asked)
            _wait_until_connected(store, group.rank(), group.size())
        return group, store

    return new_group


def _wait_until_connected(store: Any, rank: int, size: int) -> None:
    """Gloo connects at once, where NCCL waits for a collective. A rank with little to do could
    be gone, and its sockets closed, while a slower one was still connecting."""
    store.set(f"connected/{rank}", "")
    store.wait([f"connected/{other}" for other in range(size)])
    store.set(f"released/{rank}", "")
    if rank == 0:  # it may host the store, so it leaves last
        store.wait([f"released/{other}" for other in range(size)])


def _connect(group: Any, nccl: _NcclGroup, index: int) -> None:
    """At a group's first collective, NCCL makes sure that no two ranks share a GPU."""
    nccl.connected = True
    node = f"{socket.gethostname()}/{os.environ.get('GROUP_RANK', 0)}"
    rank, mine = group.rank(), torch.tensor([zlib.crc32(node.encode()), index], device="cpu")
    places = [torch.empty_like(mine) for _ in range(group.size())]
    group._get_backend(torch.device("cpu")).allgather([places], [mine]).wait()
    for other, place in enumerate(places):
        if other != rank and torch.equal(place, mine):
            raise dist.DistBackendError(
                "NCCL error: invalid usage\nncclInvalidUsage: This usually reflects invalid usage "
                f"of NCCL library.\nLast error:\nDuplicate GPU detected : rank {rank} and rank "
                f"{other} both on CUDA device {device_name(index)}"
            )


def _as_nccl(original: Callable[..., Any], collective: bool) -> Callable[..., Any]:
    """Wrap a function of a group and some tensors, to refuse what NCCL refuses."""

    def call(group: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            if thread.holds and (nccl := _groups.get(group)) is not None:  # not gloo's own threads
                with torch._C.DisableTorchFunction():
                    devices = [gpu_of(tensor) for tensor in tensors_in((*args, *kwargs.values()))]
                if CPU in devices and not nccl.takes_cpu_tensors:
                    raise RuntimeError("No backend type associated with device type cpu")
                if collective and devices and CPU not in devices and not nccl.connected:
                    _connect(group, nccl, devices[0])
            return original(group, *args, **kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise

    return call


def _on_host(barrier: Callable[..., Any]) -> Callable[..., Any]:
    def call(group: Any, *args: Any, **kwargs: Any) -> Any:
        for options in (*args, *kwargs.values()):
            if hasattr(options, "device_ids"):
                options.device, options.device_ids = torch.device("cpu"), []
        return barrier(group, *args, **kwargs)

    return call


def _install_nccl(patches: Patches) -> None:
    c10d: Any = dist.distributed_c10d
    object_device = c10d._get_object_coll_device

    def device_for_objects(group: Any = None) -> str:
        nccl = _groups.get(group or c10d._get_default_group())
        return "cuda" if nccl and not nccl.takes_cpu_tensors else object_device(group)

    patches.replace(
        c10d,
        _new_process_group_helper=_over_gloo(c10d._new_process_group_helper),
        _get_object_coll_device=device_for_objects,
        default_pg_nccl_timeout=c10d.default_pg_nccl_timeout or c10d.default_pg_timeout,
    )
    patches.replace(
        dist,
        is_nccl_available=dist.is_gloo_available,
        _verify_params_across_processes=_as_nccl(dist._verify_params_across_processes, True),
    )
    patches.replace(torch.cuda.nccl, version=lambda: _NCCL_VERSION)
    patches.replace(dist.ProcessGroup, barrier=_on_host(dist.ProcessGroup.barrier))
    for name in list(vars(dist.ProcessGroup)):
        if name.lstrip("_").startswith(_COLLECTIVES + _POINT_TO_POINT):
            method = _as_nccl(
                getattr(dist.ProcessGroup, name), not name.startswith(_POINT_TO_POINT)
            )
            patches.replace(dist.ProcessGroup, **{name: method})


def install(patches: Patches) -> None:
    if dist.is_available():
        _install_nccl(patches)
