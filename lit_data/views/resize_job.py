"""A field's views, as a worker packs them and a device renders them.

Views that take the same steps form a *stack*. The device gathers a stack's windows, pads them to
the largest, and filters them all in two passes. Crops, flips and margins lie in the filters' taps.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_data.arrays import Array, Rect, Size, pixels_of
from lit_data.transforms.batched.resampling import Axis, resize_levels, tap_count
from lit_data.transforms.resizing import Filter, filters_vertically_first
from lit_data.views.description import OUTSIDE_LEVEL, View, Views
from lit_data.views.packing import WORKING_BYTES, Parcel, Section

_PIXEL_BYTES = 12  # Three floats.
_GATHERING_BYTES, _TAP_BYTES = 16, 48  # Addresses, weights and their temporaries.
_SIDE_THAT_ALWAYS_FITS = 1024


class Steps(NamedTuple):
    """What the views of a stack have in common."""

    method: Filter
    vertically_first: bool
    is_masked: bool


class Bounds(NamedTuple):
    """The most lines and taps in a stack, for its first pass and its second."""

    first_lines: int
    second_lines: int
    first_taps: int
    second_taps: int

    def working_bytes(self, counts: Size) -> int:
        """Bound the memory that one view takes, if the passes give so many lines."""
        window = self.first_lines * self.second_lines * (_PIXEL_BYTES + _GATHERING_BYTES)
        passes = counts[0] * (2 * self.second_lines + 2 * counts[1]) * _PIXEL_BYTES
        taps = 2 * max(counts) * max(self.first_taps, self.second_taps) * _TAP_BYTES
        return window + passes + taps


class Passes(NamedTuple):
    """A view as the device takes it."""

    steps: Steps
    bounds: Bounds
    first: Axis
    second: Axis

    @classmethod
    def of(cls, view: View) -> "Passes":
        """Describe a view's two passes."""
        window, size, kept, (top, left) = view.window, view.size, view.kept, view.corner
        bottom, right = top + kept.height, left + kept.width
        origin, step = (kept.left + right - 1, -1) if view.flip else (kept.left - left, 1)
        down = Axis(window.height, size[0], kept.top - top, 1, top, bottom)
        across = Axis(window.width, size[1], origin, step, left, right)
        steps = Steps(view.method, filters_vertically_first(window.size, size), bool(view.segment))
        first, second = (down, across) if steps.vertically_first else (across, down)
        taps = tap_count(first, view.method), tap_count(second, view.method)
        return cls(steps, Bounds(first.length, second.length, *taps), first, second)


def fits_in_memory(view: View, canvas: Size) -> bool:
    """Tell whether a device can render a view within `WORKING_BYTES`."""
    if max(*view.window.size, *canvas) <= _SIDE_THAT_ALWAYS_FITS:
        return True
    steps, bounds, *_ = Passes.of(view)
    return bounds.working_bytes(_counts(steps, canvas)) <= WORKING_BYTES


class Sources:
    """Packs each source and each map of ids once, and no more of it than its views show."""

    def __init__(self, parcel: Parcel, views: Iterable[View]) -> None:
        arrays, windows = {}, defaultdict(list)
        for view in views:
            for array in _arrays_of(view):
                arrays[id(array)] = array
                windows[id(array)].append(view.window)
        self._packed: dict[int, tuple[int, Rect]] = {}
        for key, array in arrays.items():
            part = Rect.around(windows[key])
            pixel_bytes = array[0, 0].nbytes
            self._packed[key] = parcel.add(part.cut(array)).offset // pixel_bytes, part

    def locate(self, array: Array, window: Rect, steps: Steps) -> tuple[int, int, int]:
        """Return the number of a window's first pixel, and the strides of its two passes."""
        start, part = self._packed[id(array)]
        start += (window.top - part.top) * part.width + window.left - part.left
        return (start, part.width, 1) if steps.vertically_first else (start, 1, part.width)


class Stack(NamedTuple):
    """Views that are rendered together.

    Attributes:
        steps: Those that all of them take.
        bounds: What they are padded to.
        table: A row for each: its canvas's number, its two axes, and what `locate` gave for its
            source. A masked one has that for its map too, and its id.
    """

    steps: Steps
    bounds: Bounds
    table: Section

    def render(self, data: Tensor, canvases: Tensor) -> None:
        """Write the views into their places among `[n, 3, H, W]` uint8."""
        table, bounds = self.table.read(data), self.bounds
        numbers, axes, sources = table.tensor_split([1, 1 + 2 * len(Axis._fields)], dim=1)
        axes, counts = axes.unflatten(1, (2, -1)), _counts(self.steps, canvases.shape[2:])
        windows = self._windows(data, sources, lengths=axes[..., :1])
        taps = bounds.first_taps, bounds.second_taps
        levels = resize_levels(windows, axes, counts, taps, self.steps.method)
        order = (0, 3, 2, 1) if self.steps.vertically_first else (0, 3, 1, 2)
        canvases[numbers[:, 0]] = levels.permute(order)

    def _windows(self, data: Tensor, sources: Tensor, lengths: Tensor) -> Tensor:
        """Return `[n, first lines, second lines, 3]` uint8."""
        counts = self.bounds.first_lines, self.bounds.second_lines
        lines = torch.arange(max(counts), device=data.device).minimum(lengths - 1)
        first, second = lines[:, 0, : counts[0]], lines[:, 1, : counts[1]]

        def gathered(pixels: Tensor, located: Tensor) -> Tensor:
            start, first_stride, second_stride = located[..., None].unbind(1)
            rows = start.addcmul(first, first_stride)
            numbers = rows[..., None] + (second * second_stride)[:, None]
            return pixels.index_select(0, numbers.view(-1)).view(*numbers.shape, -1)

        image, *segment = sources.split(3, dim=1)
        windows = gathered(data.view(-1, 3), image)
        if segment:
            id_map, own = segment
            ids = gathered(data.view(torch.int32), id_map)
            windows.masked_fill_(ids != own[..., None, None], OUTSIDE_LEVEL)
        return windows


class ResizeJob:
    """One field of a batch.

    Attributes:
        shape: That of its uint8 tensor.
    """

    def __init__(self, fields: Sequence[Views], sources: Sources, parcel: Parcel) -> None:
        canvas, slots = fields[0].canvas, fields[0].slots
        self.shape = (len(fields), *fields[0].shape)
        rows = defaultdict(list)
        for sample, field in enumerate(fields):
            for number, view in enumerate(field.views, sample * (slots or 1)):
                steps, bounds, first, second = Passes.of(view)
                row = [number, *first, *second]
                for array in _arrays_of(view):
                    row += sources.locate(array, view.window, steps)
                rows[steps].append((bounds, [*row, view.segment.own] if view.segment else row))
        self._stacks = [
            Stack(steps, bounds, parcel.add(np.array(table, np.int64)))
            for steps, alike in rows.items()
            for bounds, table in _stacked(alike, _counts(steps, canvas))
        ]

    def render(self, data: Tensor) -> Tensor:
        """Make the field on the device that the packed bytes are on."""
        canvases = data.new_zeros(self.shape)
        for stack in self._stacks:
            stack.render(data, canvases.flatten(0, -4))
        return canvases


_Row = tuple[Bounds, list[int]]


def _stacked(rows: list[_Row], counts: Size) -> Iterator[tuple[Bounds, list[list[int]]]]:
    """Halve a stack until it fits in memory. Parting small views from large lessens the padding."""
    all_bounds, table = zip(*rows, strict=True)
    bounds = Bounds(*map(max, zip(*all_bounds, strict=True)))
    if len(rows) == 1 or len(rows) * bounds.working_bytes(counts) <= WORKING_BYTES:
        yield bounds, list(table)
        return
    rows.sort(key=lambda row: row[0].first_lines * row[0].second_lines)
    yield from _stacked(rows[: len(rows) // 2], counts)
    yield from _stacked(rows[len(rows) // 2 :], counts)


def _arrays_of(view: View) -> list[Array]:
    return [pixels_of(view.source), view.segment.ids] if view.segment else [pixels_of(view.source)]


def _counts(steps: Steps, canvas: Sequence[int]) -> Size:
    height, width = canvas
    return (height, width) if steps.vertically_first else (width, height)
