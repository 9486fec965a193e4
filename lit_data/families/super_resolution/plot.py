"""Drawing a text-to-image or super-resolution batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from lit_data.arrays import Array
from lit_data.captioned.plot import Pictures, field_pictures, side_by_side
from lit_data.datasets.layout import BatchLayout
from lit_data.modules.plotting import show_rows


def plot_batch(
    batch: Mapping[str, Any], layout: BatchLayout, max_samples: int, kinds: Mapping[str, str]
) -> Figure:
    """Draw each image under its caption, beside its degraded copy and its fields."""
    count = min(max_samples, len(batch["sample_id"]))
    images = (layout.to_levels(batch, "image") if "image" in batch else _finest_tokens(batch))[
        :count
    ]
    pairs = zip(batch["sample_id"], batch["caption"], strict=True)
    shown: list[Pictures] = [
        (images, [f"{name}: {' '.join(text.split())}" for name, text in pairs])
    ]
    if "image" in batch:
        done = [_describe(batch.get("degradation", {}), n) for n in range(count)]
        titles = {"low_quality": "degradation"}
        shown += field_pictures({**batch, "degradation": done}, layout, images, kinds, titles)
    return show_rows(side_by_side(shown, count), images.shape[1] / images.shape[2])[0]


def _describe(degradation: Mapping[str, Any], sample: int) -> str:
    values = (f"{name}={float(column[sample]):.3g}" for name, column in degradation.items())
    return ", ".join(values) or "low quality"


def _finest_tokens(batch: Mapping[str, Any]) -> Array:
    """Return the last scale as `[B, h, w]` maps, each token as the mean of its values."""
    tokens = batch["latents"][-1].cpu().float().numpy()
    grid = batch["scale_schedule"][-1][1:] if "scale_schedule" in batch else tokens.shape[1:3]
    return np.asarray(tokens.reshape(len(tokens), *(*grid, 1, 1)[:2], -1).mean(axis=-1))
