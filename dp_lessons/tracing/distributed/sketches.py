"""A few numbers that stand for a tensor, so that ranks can be compared without a collective."""

import math
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dp_lessons.introspect.torch_internals import inner_tensors, tree_leaves

Sketch = list[float]  # the norm, then the products with fixed random vectors
_PRODUCTS, _SHIFT = 3, 16
_probes: dict[torch.device, Tensor] = {}


def _probe(size: int, device: torch.device) -> Tensor:
    """Random signs. The same ones come first whatever the size, and on every rank."""
    if device not in _probes or len(_probes[device]) < size:
        signs = np.random.default_rng(0).random(size, dtype=np.float32) - 0.5
        _probes[device] = torch.from_numpy(np.sign(signs)).to(device)
    return _probes[device]


def sketch(value: Any) -> Sketch | None:
    """Of this rank's part of a tensor. Call it with torch's function modes off."""
    if isinstance(value, Tensor) and value.is_sparse:
        value = value.to_dense()
    parts = inner_tensors(value)
    if not parts or parts[0].is_meta or (parts[0].numel() and not _has_memory(parts[0])):
        return None
    flat = parts[0].detach()
    flat = (torch.view_as_real(flat) if flat.is_complex() else flat).reshape(-1).float()
    size = len(flat)
    probe = _probe(size + _PRODUCTS * _SHIFT, flat.device)
    products = (flat.dot(probe[at * _SHIFT :][:size]) for at in range(_PRODUCTS))
    return torch.stack([flat.dot(flat).sqrt(), *products]).tolist()


def _has_memory(tensor: Tensor) -> bool:
    return tensor.untyped_storage().nbytes() > 0  # FSDP frees it under a living tensor


def gap(sketches: Iterable[Sketch | None]) -> float:
    """An estimate of the largest distance from the first tensor, as a share of their size."""
    first, *others = (each or [0.0] * (_PRODUCTS + 1) for each in sketches)
    worst = 0.0
    for other in others:
        if not (math.isfinite(first[0]) and math.isfinite(other[0])):
            worst = max(worst, float(math.isfinite(first[0]) != math.isfinite(other[0])))
        elif size := max(first[0], other[0]):
            apart = math.dist(first[1:], other[1:]) / math.sqrt(_PRODUCTS)
            worst = max(worst, max(apart, abs(first[0] - other[0])) / size)
    return worst


def _as_array(tensor: Tensor) -> np.ndarray:
    plain = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous().reshape(-1)
    return plain.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()


def digest(value: Any, start: int = 0) -> int:
    """Equal for equal numbers in nested lists, tuples and dicts."""
    for leaf in leaves(value):
        for tensor in inner_tensors(leaf):
            start = zlib.crc32(_as_array(tensor).data, start) if not tensor.is_meta else start
        if isinstance(leaf, (np.ndarray, np.generic, int, float, str)):
            start = zlib.crc32(np.asarray(leaf).tobytes(), start)
    return start


def leaves(value: Any) -> list[Any]:
    """Also opens a mapping that is no dict, such as a tokenizer's batch."""
    found = []
    for leaf in tree_leaves(value):
        found += leaves(dict(leaf)) if isinstance(leaf, Mapping) else [leaf]
    return found


def row_digests(batch: Any) -> list[int]:
    """One for each sample, from the tensors that have as many rows as the first."""
    tensors = [t for leaf in leaves(batch) for t in inner_tensors(leaf) if t.dim() and t.numel()]
    digests = [0] * len(tensors[0]) if tensors else []
    for tensor in (tensor for tensor in tensors if len(tensor) == len(digests)):
        rows = _as_array(tensor).reshape(len(digests), -1)
        digests = [zlib.crc32(row.data, so_far) for row, so_far in zip(rows, digests, strict=True)]
    return digests
