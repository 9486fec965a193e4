"""Drawing a quadruped batch."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import hsv_to_rgb
from matplotlib.figure import Figure

from lit_data.arrays import Array
from lit_data.datasets.layout import BatchLayout
from lit_data.families.quadruped.dataset import IMAGES
from lit_data.modules.plotting import draw_arrows, panel_grid, show

_INVALID_COLOR = (220, 50, 47)
_FLOW_TITLE = "flow to the next frame"


def plot_batch(
    batch: Mapping[str, Any], layout: BatchLayout, max_samples: int, max_frames: int
) -> Figure:
    """Draw a row for each frame of the first samples, with a panel for each of its maps."""
    levels = {name: layout.to_levels(batch, name) for name in IMAGES if name in batch}
    places = [
        (sample, frame)
        for sample in range(min(max_samples, len(batch["image"])))
        for frame in range(min(max_frames, batch["image"].shape[1]))
    ]
    rows = [list(_panels(batch, levels, *place)) for place in places]
    figure, grid = panel_grid(len(rows), max(map(len, rows), default=1))
    for (sample, frame), row, panels in zip(places, rows, grid, strict=True):
        for (title, image), panel in zip(row, panels, strict=False):
            show(panel, image, title)
            if title == _FLOW_TITLE:
                draw_arrows(panel, batch["flow"][sample, frame].detach().float().cpu().numpy())
    return figure


def flow_image(flow: Array) -> Array:
    """Show `[2, H, W]` motion: hue is its direction, and saturation its share of the fastest."""
    speed = np.hypot(flow[0], flow[1])
    hue = np.arctan2(flow[1], flow[0]) / (2 * np.pi) % 1
    return hsv_to_rgb(np.dstack([hue, speed / (speed.max() or 1), np.ones_like(hue)]))


def feature_image(features: Array) -> Array:
    """Show the first three principal components of `[..., C]` features as red, green and blue."""
    vectors = features.reshape(-1, features.shape[-1]).astype(np.float64)
    vectors -= vectors.mean(axis=0)
    components = vectors @ np.linalg.svd(vectors, full_matrices=False).Vh[:3].T
    colors = np.zeros((len(vectors), 3))
    spread = np.maximum(np.ptp(components, axis=0), 1)  # Less than a level is only rounding.
    colors[:, : components.shape[1]] = (components - components.min(axis=0)) / spread
    return colors.reshape(*features.shape[:-1], 3)


def _panels(
    batch: Mapping[str, Any], levels: Mapping[str, Array], sample: int, frame: int
) -> Iterator[tuple[str, Array]]:
    def values(name: str) -> Array:
        return np.asarray(batch[name][sample, frame].detach().float().cpu().numpy())

    images = {name: field[sample, frame] for name, field in levels.items()}
    title = f"{batch['category'][sample]}: {batch['sample_id'][sample]}"
    yield title if frame == 0 else f"frame {frame + 1} of the window", images["image"]
    yield "mask, red where not valid", _mask_image(images["mask"], values("mask_valid"))
    yield "distances: red inside, blue outside", _distance_image(values("mask_distance"))
    if "background" in images:
        yield "background", images["background"]
    if "features" in images:
        window = feature_image(levels["features"][sample])  # So that its frames share colours.
        yield "features, first principal components", window[frame]
    if "clusters" in images:
        yield "clusters", images["clusters"]
    if "flow" in batch and frame < batch["flow"].shape[1]:
        yield _FLOW_TITLE, flow_image(values("flow"))


def _mask_image(mask: Array, valid: Array) -> Array:
    tinted = (mask + np.array(_INVALID_COLOR)) // 2
    return np.where(valid[..., None] > 0, mask, tinted).astype(np.uint8)


def _distance_image(distances: Array) -> Array:
    inside, outside = distances / np.maximum(distances.max(axis=(1, 2), keepdims=True), 1)
    return np.asarray(colormaps["RdBu"]((1 + np.sqrt(outside) - np.sqrt(inside)) / 2))
