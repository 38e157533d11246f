"""The record of one call."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dp_lessons.render.pictured import Pictured
from .call_records import CallRecord
from .text import as_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Trace(CallRecord, Pictured):
    """One call of an `nn.DataParallel`. It draws itself in Jupyter and prints as a table.

    All but `output` and `error` is plain data that outlives the module and the GPUs.
    """

    output: Any = field(default=None, compare=False)
    error: Exception | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return as_text(self)

    def figure(self) -> "Figure":
        from .call_picture import draw

        return draw(self)
