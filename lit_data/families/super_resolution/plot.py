"""Drawing a text-to-image or super-resolution batch."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from lit_data.arrays import Array
from lit_data.datasets.layout import BatchLayout
from lit_data.modules.plotting import panel_grid, show

_COLUMNS = 4


def plot_batch(batch: Mapping[str, Any], layout: BatchLayout, max_samples: int) -> Figure:
    """Draw each image under its caption, and below it its degraded copy under what was done."""
    count = min(max_samples, len(batch["sample_id"]))
    images = layout.to_levels(batch, "image") if "image" in batch else _finest_tokens(batch)
    degraded = layout.to_levels(batch, "low_quality") if "low_quality" in batch else None
    rows_each = 1 if degraded is None else 2
    shape = rows_each * math.ceil(count / _COLUMNS), min(count, _COLUMNS)
    figure, rows = panel_grid(*shape, ratio=images.shape[1] / images.shape[2])
    for sample in range(count):
        row, column = rows_each * (sample // _COLUMNS), sample % _COLUMNS
        caption = " ".join(batch["caption"][sample].split())
        show(rows[row][column], images[sample], f"{batch['sample_id'][sample]}: {caption}")
        if degraded is not None:
            show(rows[row + 1][column], degraded[sample], _describe(batch["degradation"], sample))
    return figure


def _describe(degradation: Mapping[str, Any], sample: int) -> str:
    values = (f"{name}={float(column[sample]):.3g}" for name, column in degradation.items())
    return ", ".join(values) or "low quality"


def _finest_tokens(batch: Mapping[str, Any]) -> Array:
    """Return the last scale as `[B, h, w]` maps, each token as the mean of its values."""
    tokens = batch["latents"][-1].cpu().float().numpy()
    grid = batch["scale_schedule"][-1][1:] if "scale_schedule" in batch else tokens.shape[1:3]
    return np.asarray(tokens.reshape(len(tokens), *(*grid, 1, 1)[:2], -1).mean(axis=-1))
