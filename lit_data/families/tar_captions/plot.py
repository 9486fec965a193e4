"""Drawing a tar caption batch with its conditions."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from lit_data.arrays import Array
from lit_data.captioned.plot import plot_samples
from lit_data.datasets.layout import BatchLayout
from lit_data.modules.plotting import draw_arrows

_TITLES = {"edited_image": "edit_instruction"}


def plot_batch(batch: Mapping[str, Any], layout: BatchLayout, max_samples: int) -> Figure:
    """Draw the samples with their edits, and below each clip its condition."""
    draw = partial(plot_samples, batch, layout, max_samples, titles=_TITLES)
    if "condition" not in batch:
        return draw()[0]
    conditions = batch["condition"][:max_samples].float().cpu().numpy()
    titles = batch.get("force_caption", ["camera rays, by direction"] * len(conditions))
    figure, panels = draw(more=[(_condition_colors(conditions), titles)])
    for panel, force in zip(panels, conditions[:, 0], strict=False):
        if "force_caption" in batch and not _is_point(force):  # A wind is one flat colour.
            draw_arrows(panel, np.stack([force[..., 1], -force[..., 2]]))  # Its y points up.
    return figure


def _condition_colors(condition: Array) -> Array:
    """Show the last three channels as RGB: a ray's direction, a wind, or a point in grey."""
    channels = condition[..., -3:]
    return np.asarray((channels if _is_point(channels) else (channels + 1) / 2).clip(0, 1))


def _is_point(channels: Array) -> bool:
    return bool((channels == channels[..., :1]).all())
