"""Boxes, arrows and measured text on a matplotlib figure, in pixels from the top left."""

import io
import textwrap
import warnings
from dataclasses import dataclass
from typing import Any

from matplotlib.artist import Artist
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch, Polygon
from matplotlib.text import Text
from matplotlib.transforms import Affine2D
from PIL import Image

DPI = 100
SHARPNESS = 2  # image pixels for each screen pixel
_PALETTE_SIZE = 128
_POINTS = 72 / DPI


@dataclass(frozen=True)
class Font:
    """One of the fonts that come with matplotlib, so that the layout is the same everywhere."""

    size: float
    bold: bool = False
    mono: bool = False

    def letters(self, width: float) -> int:
        """How many letters fit in a width: exact for the monospaced font, else on the safe side."""
        if self.mono:
            return int(width / (self.size * 0.603))
        return int(width / (self.size * (0.62 if self.bold else 0.55)))

    def wrap(self, text: str, width: float, most: int) -> list[str]:
        return textwrap.wrap(text, self.letters(width), max_lines=most, placeholder=" …")

    def properties(self) -> FontProperties:
        return FontProperties(
            family="DejaVu Sans Mono" if self.mono else "DejaVu Sans",
            style="normal",
            weight="bold" if self.bold else "normal",
            size=self.size * _POINTS,
        )


class Canvas:
    """Collects shapes, then makes a figure as tall as they turned out to need."""

    def __init__(self, width: float) -> None:
        self.width = width
        self._artists: list[Artist] = []

    def text(
        self, x: float, y: float, text: str, font: Font, colour: str, align: Any = "left"
    ) -> None:
        """Write one line, centred on `y`. The text is never read as mathematics."""
        if text:
            self._artists.append(
                Text(
                    x,
                    y + 0.36 * font.size,
                    text,
                    color=colour,
                    fontproperties=font.properties(),
                    horizontalalignment=align,
                    parse_math=False,
                    usetex=False,
                    zorder=4,
                )
            )

    def box(
        self,
        area: tuple[float, float, float, float],
        fill: str,
        edge: str = "none",
        *,
        weight: float = 1,
        dashed: bool = False,
        radius: float = 5,
        layer: float = 2,
    ) -> None:
        """Draw a rounded box; `area` is left, top, width, height."""
        x, y, width, height = area
        style: Any = (0, (3, 2)) if dashed else "solid"
        self._artists.append(
            FancyBboxPatch(
                (x, y),
                width,
                height,
                boxstyle=f"round,pad=0,rounding_size={radius}" if radius else "square,pad=0",
                facecolor=fill,
                edgecolor=edge,
                linewidth=weight * _POINTS,
                linestyle=style,
                zorder=layer,
            )
        )

    def line(
        self,
        points: list[tuple[float, float]],
        colour: str,
        weight: float = 1,
        *,
        dashed: bool = False,
        layer: float = 1,
    ) -> None:
        xs, ys = zip(*points, strict=True)
        style: Any = (0, (3, 2)) if dashed else "solid"
        self._artists.append(
            Line2D(xs, ys, linewidth=weight * _POINTS, linestyle=style, color=colour, zorder=layer)
        )

    def area(self, corners: list[tuple[float, float]], fill: str, layer: float = 2) -> None:
        self._artists.append(Polygon(corners, facecolor=fill, edgecolor="none", zorder=layer))

    def arrowhead(self, x: float, y: float, colour: str) -> None:
        """Draw the head of an arrow that points down at (x, y)."""
        self.area([(x - 4, y - 7), (x + 4, y - 7), (x, y)], colour, layer=1)

    def figure(self, height: float, background: str, description: str = "") -> Figure:
        """`description` is for those who cannot see the picture."""
        figure = Figure((self.width / DPI, height / DPI), DPI, facecolor=background)
        figure.set_layout_engine("none")
        figure.set_label(description)
        FigureCanvasAgg(figure)
        flip = Affine2D().scale(1 / self.width, -1 / height).translate(0, 1) + figure.transFigure
        for artist in self._artists:
            artist.set_transform(flip)
            figure.add_artist(artist)
        return figure


def as_png(figure: Figure) -> bytes:
    """A sharp image that is small in a notebook: it has a palette of few colours."""
    canvas = FigureCanvasAgg(figure)
    figure.set_dpi(DPI * SHARPNESS)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in another script
        canvas.draw()
    image = Image.frombuffer("RGBA", canvas.get_width_height(), bytes(canvas.buffer_rgba()))
    figure.set_dpi(DPI)
    stream = io.BytesIO()
    few_colours = image.convert("RGB").quantize(_PALETTE_SIZE, Image.Quantize.MAXCOVERAGE)
    few_colours.save(stream, "png")
    return stream.getvalue()
