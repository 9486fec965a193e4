"""Drawing a text-to-image or super-resolution batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from lit_data.arrays import Array
from lit_data.datasets.layout import BatchLayout
from lit_data.modules.plotting import show_rows, wrap_rows


def plot_batch(batch: Mapping[str, Any], layout: BatchLayout, max_samples: int) -> Figure:
    """Draw each image under its caption, and below it its degraded copy under what was done."""
    samples = range(min(max_samples, len(batch["sample_id"])))
    images = layout.to_levels(batch, "image") if "image" in batch else _finest_tokens(batch)
    captions = [" ".join(caption.split()) for caption in batch["caption"]]
    rows = [[(images[n], f"{batch['sample_id'][n]}: {captions[n]}") for n in samples]]
    if "low_quality" in batch:
        degraded = layout.to_levels(batch, "low_quality")
        rows.append([(degraded[n], _describe(batch["degradation"], n)) for n in samples])
    figure, _ = show_rows(wrap_rows(rows), images.shape[1] / images.shape[2])
    return figure


def _describe(degradation: Mapping[str, Any], sample: int) -> str:
    values = (f"{name}={float(column[sample]):.3g}" for name, column in degradation.items())
    return ", ".join(values) or "low quality"


def _finest_tokens(batch: Mapping[str, Any]) -> Array:
    """Return the last scale as `[B, h, w]` maps, each token as the mean of its values."""
    tokens = batch["latents"][-1].cpu().float().numpy()
    grid = batch["scale_schedule"][-1][1:] if "scale_schedule" in batch else tokens.shape[1:3]
    return np.asarray(tokens.reshape(len(tokens), *(*grid, 1, 1)[:2], -1).mean(axis=-1))
