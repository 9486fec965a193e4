"""Drawing a batch of captioned images or clips, with their fields."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lit_data.arrays import Array, evenly_spaced
from lit_data.datasets.layout import BatchLayout
from lit_data.modules.plotting import Panel, show_rows, wrap_rows

Pictures = tuple[Array, Sequence[str]]
"""One image or clip for each sample, and their titles."""

_FRAMES_SHOWN = 4
_HEADING_INCHES = 0.3
_OPACITY, _MASK_COLOR = 0.65, (255, 0, 255)
_LEAST_SIDE = 8  # Of an image that a transform has added.


def plot_samples(
    batch: Mapping[str, Any],
    layout: BatchLayout,
    max_samples: int,
    kinds: Mapping[str, str] = {},
    titles: Mapping[str, str] = {},
    more: Sequence[Pictures] = (),
) -> tuple[Figure, list[Axes]]:
    """Draw each image beside its fields, or each clip as a strip of frames above theirs.

    Args:
        batch: A batch with images.
        layout: Its layout.
        max_samples: How many samples to draw.
        kinds: The kind of each of the user's fields.
        titles: For an image field, the text field that gives its titles.
        more: Further pictures of the samples, which come last.

    Returns:
        The figure and, for clips, the first panel of each sample's last strip.
    """
    count = min(max_samples, len(batch["sample_id"]))
    images = layout.to_levels(batch, "image")[:count]
    shown = [
        (images, batch["caption"]),
        *field_pictures(batch, layout, images, kinds, titles),
        *more,
    ]
    rows: Sequence[Sequence[Panel]]
    if "frame_index" in batch:
        rows = [_strip(batch, n, own[n], texts[n]) for n in range(count) for own, texts in shown]
    else:
        rows = side_by_side(shown, count)
    height, width = batch["image"].shape[-2:]
    figure, panels = show_rows(rows, height / width)
    figure.set_figheight(figure.get_figheight() + _HEADING_INCHES)
    heading = f"bucket {batch['bucket']}, {width} x {height}"
    figure.suptitle(f"{heading}, {count} of {len(batch['sample_id'])} samples", fontsize=10)
    return figure, [row[0] for row in panels[len(shown) - 1 :: len(shown)]]


def side_by_side(shown: Sequence[Pictures], count: int) -> Sequence[Sequence[Panel]]:
    """Give each sample a row of its pictures. If each has only one, they share rows."""
    rows = [[(pictures[n], titles[n]) for pictures, titles in shown] for n in range(count)]
    return rows if len(shown) > 1 else wrap_rows([[row[0] for row in rows]])


def field_pictures(
    batch: Mapping[str, Any],
    layout: BatchLayout,
    images: Array,
    kinds: Mapping[str, str],
    titles: Mapping[str, str],
) -> Iterator[Pictures]:
    """Yield a batch's other images, with masks and ids laid over its first `images`."""
    count = len(images)
    for name, value in batch.items():
        if name != "image" and name in layout.pixels:
            pictures = layout.to_levels(batch, name)[:count]
        elif kinds.get(name) == "ids":
            pictures = value[:count].cpu().numpy()[..., None]
        elif name != "image" and _is_image(value, images):
            pictures = _levels_of(value[:count], images)
        else:
            continue
        if pictures.shape[-1] == 1:
            pictures = _overlaid(images, pictures, kinds.get(name))
        is_there = batch.get(layout.valid.get(name, ""), [True] * count)
        texts = [name if is_there[n] else f"{name} (missing)" for n in range(count)]
        yield pictures, batch.get(titles.get(name, ""), texts)


def _is_image(value: Any, images: Array) -> bool:
    """Tell whether a field has one or three channels, or none and the shape of the images."""
    if not torch.is_tensor(value) or value.ndim < 3 or min(value.shape[-2:]) < _LEAST_SIDE:
        return False
    has_channels = value.ndim in (4, images.ndim) and value.shape[-3] in (1, 3)
    return has_channels or value.shape[1:] == images.shape[1:-1]


def _levels_of(value: torch.Tensor, images: Array) -> Array:
    """Show a field of unknown range. Values within 0..1 or -1..1 are taken to be in those."""
    levels = value.detach().cpu().float().nan_to_num(0, 0, 0).numpy()
    is_map = levels.shape[1:] == images.shape[1:-1]
    levels = levels[..., None] if is_map else np.moveaxis(levels, -3, -1)
    low, high = levels.min(), levels.max()
    if value.dtype != torch.uint8 or high <= 1:
        low, high = min(low, -1) if low < 0 else 0, max(high, 1)
        levels = (levels - low) * (255 / (high - low))
    return np.asarray(levels.round(), np.uint8)


def _overlaid(images: Array, maps: Array, kind: str | None) -> Array:
    """Tint the images by their masks or ids. Other maps, or those of another size, stand alone."""
    if kind == "ids":
        colors = colormaps["tab20"](maps[..., 0] % 20, bytes=True)[..., :3]
        shares = (maps != 0) * _OPACITY
    else:
        colors, shares = maps.repeat(3, axis=-1), maps * (_OPACITY / 255)
    if kind not in ("ids", "mask") or maps.shape[:-1] != images.shape[:-1]:
        return np.asarray(colors)
    colors = colors if kind == "ids" else np.array(_MASK_COLOR)
    grey = images.mean(axis=-1, keepdims=True)  # So that no colour of theirs passes for a tint.
    return np.asarray(grey * (1 - shares) + colors * shares, np.uint8)


def _strip(batch: Mapping[str, Any], sample: int, frames: Array, title: str) -> Sequence[Panel]:
    if frames.ndim == 3:  # A reference is one image.
        return [(frames, title)]
    numbers, rate = batch["frame_index"][sample].tolist(), float(batch["fps"][sample])
    first = f"{title} (frame {numbers[0]}, {rate:.3g} a second)"
    return [
        (frames[place], f"frame {numbers[place]}" if place else first)
        for place in evenly_spaced(len(frames), _FRAMES_SHOWN)
    ]
