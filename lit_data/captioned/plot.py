"""Drawing a batch of captioned images or clips."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lit_data.arrays import Array, evenly_spaced
from lit_data.captioned.batch import LAYOUT
from lit_data.modules.plotting import Panel, show_rows, wrap_rows

_TITLE_FIELDS = {"image": "caption", "edited_image": "edit_instruction"}
"""The image fields that are drawn, each with the field that gives its title."""

_FRAMES_SHOWN = 4
_HEADING_INCHES = 0.3


def plot_samples(
    batch: Mapping[str, Any], max_samples: int, more: Sequence[tuple[Array, Sequence[str]]] = ()
) -> tuple[Figure, list[Axes]]:
    """Draw images side by side, or clips as strips of frames, each above any edit of it.

    `more` has further pictures of the samples, with their titles, to go below those. Beside the
    figure it returns, for clips, the first panel of each sample's last strip.
    """
    count = min(max_samples, len(batch["sample_id"]))
    present = [name for name in _TITLE_FIELDS if name in batch]
    shown = [(LAYOUT.to_levels(batch, name), batch[_TITLE_FIELDS[name]]) for name in present]
    shown += more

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
    heading = f"bucket {batch['bucket']}, {width} x {height}"
    figure.suptitle(f"{heading}, {count} of {len(batch['sample_id'])} samples", fontsize=10)
    return figure, [row[0] for row in panels[len(shown) - 1 :: len(shown)]]


def _strip(batch: Mapping[str, Any], sample: int, frames: Array, title: str) -> Sequence[Panel]:
    numbers, rate = batch["frame_index"][sample].tolist(), float(batch["fps"][sample])
    first = f"{title} (frame {numbers[0]}, {rate:.3g} a second)"
    return [
        (frames[place], f"frame {numbers[place]}" if place else first)
        for place in evenly_spaced(len(frames), _FRAMES_SHOWN)
    ]
