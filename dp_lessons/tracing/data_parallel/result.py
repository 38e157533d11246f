"""The record of one call."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .records import CallRecord
from .text import as_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Trace(CallRecord):
    """One call of an `nn.DataParallel`. It draws itself in Jupyter and prints as a table.

    All but `output` and `error` is plain data that outlives the module and the GPUs.
    """

    output: Any = field(default=None, compare=False)
    error: Exception | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return as_text(self)

    def figure(self) -> "Figure":
        """The picture as a matplotlib figure, for instance to `savefig`."""
        from .picture import draw

        return draw(self)

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        from .picture import png

        figure = self.figure()
        return png(figure), {"width": round(figure.bbox.width)}
