"""The base of results that draw themselves."""

import base64
from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Pictured:
    def figure(self) -> "Figure":
        """The picture as a matplotlib figure, for instance to `savefig`."""
        raise NotImplementedError

    def _repr_png_(self) -> tuple[bytes, dict[str, int | str]]:
        from . import style  # matplotlib takes a while to import, and many runs draw nothing
        from .canvas import as_png

        figure = self.figure()
        fills = [style.PAPER, style.LANE, style.PINK, style.SKY]
        image = as_png(figure, fills, [style.INK, style.BLUE, style.RED])
        return image, {
            "width": round(figure.bbox.width),
            "alt": str(figure.get_label()),
            "unconfined": True,  # a narrow Jupyter window scrolls, where it would shrink the text
        }

    def as_html(self) -> str:
        image, about = self._repr_png_()
        return (
            f'<img src="data:image/png;base64,{base64.b64encode(image).decode()}" '
            f'alt="{escape(str(about["alt"]))}" width="{about["width"]}" style="max-width:100%">'
        )
