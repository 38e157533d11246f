"""Each pass over a DataLoader: which samples it gave, and what became of an evaluation's."""

import itertools
from collections import deque
from collections.abc import Sized
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset
from torch.utils.weak import WeakIdKeyDictionary

from dp_lessons.gpus.collectives.calls import Collective
from dp_lessons.gpus.collectives.exchanges import Exchange
from dp_lessons.gpus.collectives.job import job
from dp_lessons.introspect.torch_internals import LOADER_ITERATOR, NEXT_INDICES, modes_off
from ..sketches import row_digests
from .base import RankWatch, here
from .models import Models
from .noise import Noise

_FEW = 16  # a reduced tensor with more numbers than this holds no tally
_MOST_OPEN = 8


@dataclass(eq=False)
class _Pass:
    about: dict[str, Any]  # goes into its event
    batches: int | None
    start: tuple[int, int, int]  # forwards, rows and backwards before it
    subsets: list[Any]  # the indices of each Subset around the data, from the outermost
    given: int = 0
    is_over: bool = False
    tallies: dict[str, list[float]] = field(default_factory=dict)  # sent to all_reduce, by line
    lengths: set[int] = field(default_factory=set)  # of tensors that were summed or averaged
    is_gathered: bool = False


class Loaders:
    def __init__(self, watch: RankWatch, models: Models, noise: Noise) -> None:
        self.watch, self.models, self.noise = watch, models, noise
        self._made: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._passes: WeakIdKeyDictionary = WeakIdKeyDictionary()  # by iterator
        self._asked: WeakIdKeyDictionary = WeakIdKeyDictionary()  # indices that are not yet given
        self._open: list[_Pass] = []  # until the next backward after their end
        self._numbers = itertools.count()
        for kind in (DataLoader, DistributedSampler):
            watch.after_method(kind, "__init__", self._after_making)
        watch.after_method(LOADER_ITERATOR, NEXT_INDICES, self._after_indices)
        start, advance = DataLoader.__iter__, LOADER_ITERATOR.__next__
        watch.patches.replace(DataLoader, __iter__=lambda loader: self._start(loader, start))
        watch.patches.replace(LOADER_ITERATOR, __next__=lambda it: self._next(it, advance))
        watch.after(("sum", "mean").__contains__, self._after_sum)
        watch.after("backward".__eq__, self._after_backward)
        job.listeners.append(self._on_call)

    def _after_making(self, result: Any, made: Any, *args: Any, **kwargs: Any) -> None:
        self._made[made] = here()

    def _after_indices(self, indices: Any, iterator: Any) -> None:
        self._asked.setdefault(iterator, deque()).append(indices)
        self.noise.fetching = True

    def _start(self, loader: Any, original: Any) -> Any:
        shuffles = self.noise.shuffles
        if (ended := self._passes.pop(vars(loader).get("_iterator") or self, None)) is not None:
            self._end(ended)  # persistent workers use one iterator again
            self._asked.pop(loader._iterator, None)
        iterator, self.noise.fetching = original(loader), False
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        is_indexed = not isinstance(loader.dataset, IterableDataset)
        about = {
            "number": next(self._numbers),
            "at": here(),
            "began": self.watch.written,
            "loader": self._made.get(loader),
            "sampler": self._made.get(sampler) if isinstance(sampler, DistributedSampler) else None,
            "dataset": id(loader.dataset),
            "size": len(loader.dataset)
            if is_indexed and isinstance(loader.dataset, Sized)
            else None,
            "shuffled": shuffles,
            "workers": loader.num_workers,
        }
        source = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        batches = (
            len(source)
            if is_indexed and isinstance(sampler, Sized) and isinstance(source, Sized)
            else None
        )
        self._passes[iterator] = new = _Pass(
            about, batches, self._counts(), _subsets(loader.dataset)
        )
        self._open.append(new)
        if len(self._open) > _MOST_OPEN:
            self._close(next((each for each in self._open if each.is_over), self._open[0]))
        return iterator

    def _counts(self) -> tuple[int, int, int]:
        return self.models.forwards, self.models.rows, self.watch.backwards

    def _next(self, iterator: Any, original: Any) -> Any:
        current = self._passes.get(iterator)
        try:
            batch = original(iterator)
        except StopIteration:
            if current:
                current.batches = current.given
                self._end(current)
            raise
        finally:
            self.noise.fetching = False
        if current and self.watch.is_on:
            if not current.given:
                current.about["shuffled"] = self.noise.shuffles > current.about["shuffled"]
            current.given += 1
            asked = self._asked[iterator].popleft() if self._asked.get(iterator) else None
            with modes_off():
                rows = row_digests(batch)
                indices = _as_numbers(asked) if current.about["size"] is not None else None
                places = indices
                for subset in current.subsets:
                    places = places and _as_numbers([subset[at] for at in places])
            number = current.about["number"]
            self.watch.write(
                "batch", None, number=number, indices=indices, places=places, rows=rows
            )
        return batch

    def _end(self, ended: _Pass) -> None:
        if ended.is_over or not ended.given:
            return
        forwards, rows, backwards = (
            now - then for now, then in zip(self._counts(), ended.start, strict=True)
        )
        use = "training" if backwards else "evaluation" if forwards else ""
        ended.is_over = True
        is_whole = ended.given == ended.batches
        self.watch.write(
            "pass", use=use, rows=rows, batches=ended.given, is_whole=is_whole, **ended.about
        )

    def _close(self, ended: _Pass) -> None:
        self._end(ended)
        self._open.remove(ended)
        self.watch.write(
            "combined",
            None,
            number=ended.about["number"],
            tallies=ended.tallies,
            lengths=sorted(ended.lengths),
            is_gathered=ended.is_gathered,
        )

    def finish(self) -> None:
        for each in list(self._open):
            self._close(each)

    def _after_backward(self, *call: Any) -> None:
        for each in [each for each in self._open if each.is_over]:
            self._close(each)

    def _unused_for_training(self) -> list[_Pass]:
        return [each for each in self._open if each.start[2] == self.watch.backwards]

    def _after_sum(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        for each in self._unused_for_training():
            if each.is_over and args and isinstance(args[0], Tensor) and len(each.lengths) < 100:
                each.lengths.update(args[0].shape[:1])

    def _on_call(self, call: Collective, exchange: Exchange | None) -> None:
        if exchange is None or call.purpose or call.kind in ("barrier", "broadcast"):
            return
        sent = next(filter(None, exchange.sends), [])
        for each in self._unused_for_training():
            each.is_gathered |= not call.reduction
            if call.reduction and sent and len(each.tallies) < 100:
                values = sent[0].detach().flatten()[:_FEW].real.tolist()
                key = f"{call.stack} {len(values)}"
                totals = each.tallies.get(key, [0] * len(values))
                each.tallies[key] = [a + b for a, b in zip(totals, values, strict=True)]


def _subsets(dataset: Any) -> list[Any]:
    return [dataset.indices, *_subsets(dataset.dataset)] if isinstance(dataset, Subset) else []


def _as_numbers(indices: Any) -> list[int] | None:
    indices = indices.tolist() if hasattr(indices, "tolist") else indices
    indices = indices if isinstance(indices, (list, tuple)) else [indices]
    return list(map(int, indices)) if all(hasattr(at, "__index__") for at in indices) else None
