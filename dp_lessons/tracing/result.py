"""The record of one call."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dp_lessons.tracing.records import Argument, Failure, Mark, Member, Output, Write

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Trace:
    """One call of an `nn.DataParallel`. It draws itself in Jupyter and prints as a table.

    All but `output` and `error` is plain data that outlives the module and the GPUs.
    """

    module: str
    devices: tuple[str, ...]
    dim: int
    replicas: int
    arguments: tuple[Argument, ...]
    members: tuple[Member, ...]
    writes: tuple[Write, ...]
    outputs: tuple[Output, ...]
    failures: tuple[Failure, ...]
    marks: tuple[Mark, ...]
    output: Any = field(default=None, compare=False)
    error: Exception | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        from dp_lessons.tracing.text import as_text

        return as_text(self)

    def figure(self) -> "Figure":
        """The picture as a matplotlib figure, for instance to `savefig`."""
        from dp_lessons.tracing.picture import draw

        return draw(self)

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        from dp_lessons.tracing.picture import png

        figure = self.figure()
        return png(figure), {"width": round(figure.bbox.width)}
