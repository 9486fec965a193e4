"""What the families' plots share."""

import io
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lit_data.arrays import Array
from lit_data.errors import printable

_PANEL_INCHES = 3.2


class _NotebookFigure(Figure):
    """A figure that a notebook shows as a picture, although pyplot does not know of it."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()


def panel_grid(rows: int, columns: int) -> tuple[Figure, Sequence[Sequence[Axes]]]:
    """Return a figure and its rows of blank panels. It needs no display and no closing."""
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
