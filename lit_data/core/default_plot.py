"""A plot of any family's batch, and the caption that says which batch a plot shows."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from lit_data.arrays import Array
from lit_data.core.plotting import panel_grid, show
from lit_data.datasets.layout import BatchLayout
from lit_data.errors import printable

_MAX_SLOTS = 4
_MAX_NUMBERS = 4
_MAX_CAPTION_LINES = 8
_CHARACTERS_PER_INCH = 13
_LINE_INCHES = 0.17


def plot_fields(batch: Mapping[str, Any], layout: BatchLayout, max_samples: int) -> Figure:
    """Draw a row for each sample: its pictures, then the values or shapes of its other fields."""
    pictures = [
        (label, levels)
        for name in batch
        if name in layout.pixels
        for label, levels in _slots(name, layout.to_levels(batch, name))
    ]
    others = [name for name in batch if name not in layout.pixels]
    figure, rows = panel_grid(min(max_samples, len(batch["sample_id"])), len(pictures) + 1)
    for sample, panels in enumerate(rows):
        for panel, (label, levels) in zip(panels, pictures, strict=False):
            show(panel, _as_rgb(levels[sample]), label)
        facts = [
            f"{name}: {batch[name] if name in layout.shared else _describe(batch[name], sample)}"
            for name in others
        ]
        lines = [line for fact in facts for line in textwrap.wrap(printable(fact), 42, max_lines=4)]
        panels[-1].text(0, 0.5, "\n".join(lines), va="center", fontsize=9, parse_math=False)
    return figure


def add_caption(figure: Figure, place: str, sample_ids: Sequence[str]) -> Figure:
    """Write a batch's place in the run, and its samples, below a figure."""
    width, height = figure.get_size_inches()
    lines = textwrap.wrap(
        printable(f"{place}: {', '.join(sample_ids)}"),
        int(width * _CHARACTERS_PER_INCH),
        max_lines=_MAX_CAPTION_LINES,
        break_on_hyphens=False,
    )
    figure.set_size_inches(width, height + len(lines) * _LINE_INCHES)
    figure.supxlabel("\n".join(lines), fontsize=9, parse_math=False)
    return figure


def _slots(name: str, levels: Array) -> list[tuple[str, Array]]:
    """Split a field with frames or slots into the first few of them."""
    if levels.ndim == 4:
        return [(name, levels)]
    flat = levels.reshape(len(levels), -1, *levels.shape[-3:])
    return [(f"{name}[{slot}]", flat[:, slot]) for slot in range(flat.shape[1])[:_MAX_SLOTS]]


def _as_rgb(picture: Array) -> Array:
    return picture[..., :3] if picture.shape[-1] >= 3 else np.repeat(picture[..., :1], 3, axis=-1)


def _describe(field: Any, sample: int) -> str:
    if isinstance(field, Mapping):
        return ", ".join(f"{key} {_describe(item, sample)}" for key, item in field.items())
    if not isinstance(field, Tensor):
        # A list of tensors has one for each item of a tuple, not for each sample.
        of_tensors = any(isinstance(item, Tensor) for item in field)
        return f"{len(field)} tensors" if of_tensors else str(field[sample])
    if field[sample].numel() > _MAX_NUMBERS:
        return f"{str(field.dtype).removeprefix('torch.')} {list(field.shape[1:])}"
    numbers = field[sample].flatten().tolist()
    return ", ".join(f"{n:.4g}" if isinstance(n, float) else str(n) for n in numbers)
