"""The base of results that draw themselves."""

import base64
from typing import TYPE_CHECKING

from .html import render

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Pictured:
    def figure(self) -> "Figure":
        """The picture as a matplotlib figure, for instance to `savefig`."""
        raise NotImplementedError

    def _repr_png_(self) -> tuple[bytes, dict[str, int | str]]:
        from .canvas import as_png  # matplotlib takes a while to import, and many runs draw nothing

        figure = self.figure()
        image = as_png(figure)
        return image, {
            "width": round(figure.bbox.width),
            "alt": str(figure.get_label()),
            "unconfined": True,  # a narrow Jupyter window scrolls, where it would shrink the text
        }

    def as_html(self) -> str:
        image, about = self._repr_png_()
        data = base64.b64encode(image).decode()
        return render("picture.html", data=data, alt=about["alt"], width=about["width"])
