"""Drawing a tar caption batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lit_data.arrays import Array, evenly_spaced
from lit_data.families.tar_captions.batch import LAYOUT
from lit_data.modules.plotting import Panel, draw_arrows, plot_fields, show_rows, wrap_rows

_FRAMES_SHOWN = 4
_HEADING_INCHES = 0.3


def plot_batch(batch: Mapping[str, Any], max_samples: int) -> Figure:
    """Draw images side by side, and clips as strips of frames above their edits and conditions."""
    if "image" not in batch:
        return plot_fields(batch, LAYOUT, max_samples)
    count = min(max_samples, len(batch["sample_id"]))
    views = [("image", "caption"), ("edited_image", "edit_instruction")]
    shown = [(LAYOUT.to_levels(batch, name), batch[text]) for name, text in views if name in batch]
    if "condition" in batch:
        titles = batch.get("force_caption", ["camera rays, by direction"] * count)
        shown.append((_condition_colors(batch["condition"][:count].float().cpu().numpy()), titles))

    if "frame_index" in batch:
        rows = [
            _strip(batch, sample, clips[sample], titles[sample])
            for sample in range(count)
            for clips, titles in shown
        ]
    else:
        rows = wrap_rows(
            [[(images[n], titles[n]) for n in range(count)] for images, titles in shown]
        )
    height, width = batch["image"].shape[-2:]
    figure, panels = show_rows(rows, height / width)
    figure.set_figheight(figure.get_figheight() + _HEADING_INCHES)
    if "force_caption" in batch:
        for sample, row_panels in enumerate(panels[len(shown) - 1 :: len(shown)]):
            _draw_wind(row_panels[0], batch["condition"][sample, 0].float().cpu().numpy())
    heading = f"bucket {batch['bucket']}, {width} x {height}"
    figure.suptitle(f"{heading}, {count} of {len(batch['sample_id'])} samples", fontsize=10)
    return figure


def _strip(batch: Mapping[str, Any], sample: int, frames: Array, title: str) -> Sequence[Panel]:
    numbers, rate = batch["frame_index"][sample].tolist(), float(batch["fps"][sample])
    first = f"{title} (frame {numbers[0]}, {rate:.3g} a second)"
    return [
        (frames[place], f"frame {numbers[place]}" if place else first)
        for place in evenly_spaced(len(frames), _FRAMES_SHOWN)
    ]


def _condition_colors(condition: Array) -> Array:
    """Show the last three channels as RGB: a ray's direction, a wind, or a point in grey."""
    channels = condition[..., -3:]
    return np.asarray((channels if _is_point(channels) else (channels + 1) / 2).clip(0, 1))


def _draw_wind(panel: Axes, force: Array) -> None:
    """Add arrows to a wind's frame, which is otherwise one flat colour."""
    if not _is_point(force):
        draw_arrows(panel, np.stack([force[..., 1], -force[..., 2]]))  # Its y points up.


def _is_point(channels: Array) -> bool:
    return bool((channels == channels[..., :1]).all())
