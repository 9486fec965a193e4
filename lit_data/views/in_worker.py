"""The default executor: it renders a sample's fields with the CPU's fastest calls.

It takes two steps, so that no canvas is written twice. `resized` leaves of each view just the
pixels that it shows, and `write` puts those straight into the batch.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from lit_data.arrays import Array, Rect, pixels_of
from lit_data.transforms.degradation import degrade
from lit_data.transforms.geometry import mirror
from lit_data.transforms.masks import fill_outside, mask_distances
from lit_data.transforms.pixels import Normalization, write_levels
from lit_data.transforms.resizing import resize_all
from lit_data.views.description import (
    OUTSIDE_LEVEL,
    Degraded,
    MaskDistances,
    View,
    Views,
    distinct_views,
)

Fields = Mapping[str, Any]

_MOST_STACKED_PIXELS = 2**19


def resized(sample: Fields) -> dict[str, Any]:
    """Do a sample's pixel work, but for what `write` does."""
    fields = distinct_views(sample.values())
    # All together, as several fields may have views of one size.
    views = iter(finished([view for field in fields for view in field.views]))
    now = {field: field.showing(list(islice(views, len(field.views)))) for field in fields}
    done = dict(sample)
    for name, field in sample.items():
        if isinstance(field, Views):
            done[name] = now[field]
        elif isinstance(field, Degraded):
            image = as_array(now[field.image])
            done[name] = degrade(image, field.drawn, field.noise, field.enlarge)
    return done


def rendered(sample: Fields) -> dict[str, Any]:
    """Do all of a sample's pixel work, and return arrays."""
    done = resized(sample)
    for name, field in done.items():
        if isinstance(field, Views):
            done[name] = as_array(field)
        elif isinstance(field, MaskDistances):
            done[name] = mask_distances(field.masks)
    return done


def finished(views: Sequence[View]) -> list[View]:
    """Return views that show the same, and whose sources are just the pixels to show."""
    alike = defaultdict(list)
    for number, view in enumerate(views):
        height, width = window_size = view.window.size
        # Small images take half as long to resize together as one by one.
        is_stacked = window_size != view.size and height * width <= _MOST_STACKED_PIXELS
        apart = None if is_stacked else number
        alike[window_size, view.size, view.method, view.kept, apart].append(number)

    done = list(views)
    for (window_size, size, method, kept, _), numbers in alike.items():
        windows = _windows([views[number] for number in numbers])
        if window_size == size:
            parts: Iterable[Array] = map(kept.cut, windows)
        else:
            parts = resize_all(windows, size, method, planar=True, kept=kept)
        whole = Rect(0, 0, kept.height, kept.width)
        for number, part in zip(numbers, parts, strict=True):
            shown, corner = mirror(part) if views[number].flip else part, views[number].corner
            done[number] = View(shown, None, whole, whole.size, method, whole, False, corner)
    return done


def as_array(field: Views) -> Array:
    """Render a field as `[..., H, W, 3]` uint8."""
    field = field.showing(finished(field.views))
    if field.slots is None and field.views[0].size == field.canvas:
        return pixels_of(field.views[0].source)
    planes = np.empty(field.shape, np.uint8)
    write(field, None, planes)
    return np.moveaxis(planes, -3, -1)


def write(field: Views | MaskDistances, normalization: Normalization | None, out: Array) -> None:
    """Write a `resized` field into an array of its `shape`. Views may be normalised on the way."""
    if isinstance(field, MaskDistances):
        mask_distances(field.masks, out)
        return
    canvases = out[None] if field.slots is None else out
    for view, canvas in zip(field.views, canvases, strict=False):
        levels = pixels_of(view.source).transpose(2, 0, 1)
        if view.size != field.canvas:  # Padding bytes is faster than filling margins of floats.
            (top, left), (height, width), shown = view.corner, view.size, levels
            levels = np.zeros(canvas.shape, np.uint8)
            write_levels(None, shown, levels[:, top : top + height, left : left + width])
        write_levels(normalization, levels, canvas)
    canvases[len(field.views) :].view(np.uint8).fill(0)


def _windows(views: list[View]) -> Array:
    """Stack some views' windows, which have one size."""
    windows = [view.window.cut(pixels_of(view.source)) for view in views]
    if len(views) == 1 and not views[0].segment:
        return windows[0][None]
    stack = np.empty((len(views), *windows[0].shape), np.uint8)
    for view, window, out in zip(views, windows, stack, strict=True):
        if view.segment:
            inside = view.window.cut(view.segment.ids) == view.segment.own
            fill_outside(window, inside, OUTSIDE_LEVEL, out)
        else:
            out[:] = window
    return stack
