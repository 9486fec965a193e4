"""What the families' plots share."""

import io
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from lit_data.arrays import Array
from lit_data.errors import LitDataError, printable

_PANEL_INCHES = 3.2


class _NotebookFigure(Figure):
    """A figure that a notebook shows as a picture, although pyplot does not know of it."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()


def panel_grid(rows: int, columns: int) -> tuple[Figure, Sequence[Sequence[Axes]]]:
    """Return a figure and its rows of blank panels. It needs no display and no closing."""
    if rows < 1:
        raise LitDataError("There is nothing to plot: `max_samples` must be at least 1.")
    size = (columns * _PANEL_INCHES, rows * (_PANEL_INCHES + 0.3))
    figure = _NotebookFigure(figsize=size, layout="constrained")
    panels: Any = figure.subplots(rows, columns, squeeze=False)
    for panel in panels.flat:
        panel.set_axis_off()
    return figure, panels


def show(panel: Axes, picture: Array, title: str) -> None:
    """Draw a picture under a title, which is wrapped and never read as mathematics."""
    panel.imshow(picture, interpolation="antialiased")
    lines = textwrap.wrap(printable(title), width=44, max_lines=4, placeholder=" ...")
    panel.set_title("\n".join(lines), fontsize=9, parse_math=False)


def slot_color(slot: int) -> tuple[float, float, float]:
    """Return the colour that marks a numbered box or mask."""
    red, green, blue, _ = colormaps["tab10"](slot % 10)
    return red, green, blue


def tag(panel: Axes, x: float, y: float, text: str, slot: int) -> None:
    """Write a small label in a slot's colour, with its top left corner at a pixel."""
    background = {"facecolor": slot_color(slot), "edgecolor": "none", "pad": 1, "alpha": 0.85}
    style: dict[str, Any] = {"color": "white", "fontsize": 6, "va": "top", "clip_on": True}
    panel.text(x, y, printable(text), bbox=background, parse_math=False, **style)


def draw_box(panel: Axes, box: Array, text: str, slot: int) -> None:
    """Outline and label an xyxy box, given in pixels."""
    x0, y0, x1, y1 = box - 0.5  # matplotlib puts pixel centres on whole numbers.
    panel.add_patch(Rectangle((x0, y0), x1 - x0, y1 - y0, fill=False, edgecolor=slot_color(slot)))
    tag(panel, x0, y0, text, slot)
