"""What `watch_memory` saw."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from dp_lessons.render.pictured import Pictured
from dp_lessons.render.wording import amount
from .memory_records import MemoryRecord

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(repr=False)
class MemoryTrace(MemoryRecord, Pictured):
    """Each GPU's bytes over time. It draws itself in Jupyter, and is plain data."""

    def __repr__(self) -> str:
        return "\n".join(
            f"cuda:{gpu}  peak {amount(peak):>11}   at the end {amount(live):>11}"
            for gpu, (peak, live) in enumerate(zip(self.peak, self.live, strict=True))
        )

    def figure(self) -> "Figure":
        from .memory_picture import draw

        return draw(self)
