"""Boxes and arrows, for the lessons."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt

from .style import BLUE, INK, PAPER, RED, SKY


def diagram(
    boxes: Mapping[str, tuple[float, float, str]],
    arrows: Sequence[tuple[str, str, str]] = (),
    dashed: Sequence[tuple[str, str, str]] = (),
) -> None:
    """Show boxes, each a name's (x, y, text) in inches, and arrows, each (from, to, label)."""
    xs, ys, _ = zip(*boxes.values(), strict=True)
    left, right, low, top = min(xs) - 0.9, max(xs) + 0.9, min(ys) - 0.45, max(ys) + 0.45
    axes = plt.figure(figsize=(right - left, top - low), facecolor=PAPER).add_axes((0, 0, 1, 1))
    axes.set(xlim=(left, right), ylim=(low, top))
    axes.axis("off")
    frame = {"boxstyle": "round,pad=0.4", "facecolor": SKY, "edgecolor": BLUE}
    drawn = {
        name: axes.text(x, y, text, ha="center", va="center", color=INK, bbox=frame)
        for name, (x, y, text) in boxes.items()
    }
    for links, colour, line in ((arrows, INK, "-"), (dashed, RED, "--")):
        for start, end, label in links:
            (x0, y0, _), (x1, y1, _) = boxes[start], boxes[end]
            look = {"arrowstyle": "-|>", "color": colour, "linestyle": line}
            ends = {"patchA": drawn[start].get_bbox_patch(), "patchB": drawn[end].get_bbox_patch()}
            axes.annotate("", (x1, y1), (x0, y0), arrowprops=look | ends, zorder=4)
            if label:
                ground = {"facecolor": PAPER, "edgecolor": "none", "pad": 1}
                middle = (x0 + x1) / 2, (y0 + y1) / 2
                axes.text(
                    *middle, label, ha="center", va="center", color=colour, bbox=ground, zorder=5
                )
    plt.show()
