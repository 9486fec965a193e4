"""Showing of one image what a view shows of another, which may be stored at another scale."""

from functools import partial

import numpy as np
from PIL import Image

from lit_data.arrays import Array, LazyImage, Rect, Size, SourceImage, pixels_of, size_of
from lit_data.transforms.geometry import pick
from lit_data.views.caching import CachedImage
from lit_data.views.pixel_work import View, is_kept_resized

_Spans = list[tuple[float, float]]
"""Where some rows begin and end, and where some columns do."""


def aligned(view: View, image: SourceImage) -> View:
    """Return the view that shows the same part of an image that has the same shape.

    At another scale that part's edges may fall between pixels, where no window's can. Rounding them
    would shift the image, so it is then resized by Pillow, which is slower but takes any edges.
    """
    if (size := size_of(image)) == size_of(view.source):
        return view._replace(source=image)
    (top, bottom), (left, right) = spans = _spans(view, size)
    edges = top, left, bottom - top, right - left
    if all(abs(edge - round(edge)) < 1e-6 for edge in edges):
        return View.of(image, view.kept.size, view.method, window=Rect(*map(round, edges)))
    resize = partial(_resized, view, spans)
    if isinstance(image, CachedImage) and is_kept_resized(view):
        decode = partial(image.made, resize, spans, view.kept.size, view.method)
        return View.of(LazyImage(view.kept.size, decode))
    return View.of(LazyImage(view.kept.size, lambda: resize(pixels_of(image))))


def nearest(view: View, values: Array) -> Array:
    """Show the same part of an `[H, W, ...]` map, by the value under the middle of each pixel."""
    spans = zip(_spans(view, size_of(values)), view.kept.size, strict=True)
    rows, columns = (
        (start + (np.arange(count) + 0.5) * ((stop - start) / count)).astype(np.intp)
        for (start, stop), count in spans
    )
    return pick(values, rows, columns)


def _spans(view: View, size: Size) -> _Spans:
    """Return the part of an image of some size that a view shows of its own."""
    spans = []
    for axis, own in enumerate(size_of(view.source)):
        step = view.window.size[axis] / view.size[axis]
        start = view.window[axis] + view.kept[axis] * step
        stop, scale = start + view.kept.size[axis] * step, size[axis] / own
        spans.append((start * scale, min(stop * scale, size[axis])))
    return spans


def _resized(view: View, spans: _Spans, pixels: Array) -> Array:
    (top, bottom), (left, right) = spans
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    method = Image.Resampling[view.method.upper()]
    resized = image.resize(view.kept.size[::-1], method, (left, top, right, bottom))
    return np.array(resized).reshape(*view.kept.size, -1)
