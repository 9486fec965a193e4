"""A field's low-quality copies, as a worker packs them and a device makes them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lit_data.arrays import Size
from lit_data.transforms.batched.blur import blur
from lit_data.transforms.batched.jpeg import MACROBLOCK, quantization_tables, through_jpeg
from lit_data.transforms.batched.resampling import Axis, interpolate_linearly
from lit_data.transforms.blur import bordered_lines
from lit_data.views.description import Degraded
from lit_data.views.packing import Parcel, within_memory
from lit_data.views.resize_job import ResizeJob

_BYTES_PER_PIXEL = 160


class DegradationJob:
    """Does as `degrade` does, to a batch whose samples all have the same stages.

    Attributes:
        image: The job that makes the images.
        shape: That of its uint8 tensor.
    """

    def __init__(self, fields: Sequence[Degraded], image: ResizeJob, parcel: Parcel) -> None:
        first, size = fields[0], fields[0].image.canvas
        self.image = image
        self.shape = (len(fields), *first.shape)
        border = max(MACROBLOCK, 2 * first.drawn.blur.size if first.drawn.blur else 0)
        cost = (size[0] + border) * (size[1] + border) * _BYTES_PER_PIXEL
        self._runs = [_Run(some, parcel) for some in within_memory(fields, cost)]

    def render(self, data: Tensor, images: Tensor) -> Tensor:
        """Make the field of what `image` rendered."""
        copies, counts = data.new_empty(self.shape), [run.count for run in self._runs]
        parts = zip(self._runs, images.split(counts), copies.split(counts), strict=True)
        for run, own, out in parts:
            levels = run.degrade(data, own.movedim(1, 3))[:, : out.shape[2], : out.shape[3]]
            out.copy_(levels.round().clamp_(0, 255).movedim(3, 1))
        return copies


class _Run:
    """Images that are degraded together. While small, they are padded to the largest."""

    def __init__(self, fields: Sequence[Degraded], parcel: Parcel) -> None:
        self.count, self.size = len(fields), fields[0].image.canvas
        draws = [field.drawn for field in fields]
        small = np.array([drawn.small_size(self.size) for drawn in draws], np.int64)
        height, width = (-(-small.max(axis=0) // MACROBLOCK) * MACROBLOCK).tolist()
        self.padded, self.small = (height, width), parcel.add(small)

        shrinking = [_axes(self.size, own, self.padded) for own in small.tolist()]
        enlarging = [_axes(own, self.size, self.size) for own in small.tolist()]
        self.shrinking = parcel.add(np.array(shrinking, np.int64))
        self.enlarging = parcel.add(np.array(enlarging, np.int64)) if fields[0].enlarge else None

        self.blurring = self.noise_starts = self.tables = None
        if kernels := [drawn.blur.kernel() for drawn in draws if drawn.blur]:
            lines = (bordered_lines(length, len(kernels[0])) for length in self.size)
            self.blurring = list(map(parcel.add, (np.stack(kernels), *lines)))
        if noises := [field.noise for field in fields if field.noise is not None]:
            starts = [parcel.add(noise).offset // noise[0, 0].nbytes for noise in noises]
            self.noise_starts = parcel.add(np.array(starts, np.int64))
        if qualities := [drawn.jpeg_quality for drawn in draws if drawn.jpeg_quality]:
            self.tables = parcel.add(np.stack(list(map(quantization_tables, qualities))))

    def degrade(self, data: Tensor, images: Tensor) -> Tensor:
        """Return the unrounded levels of `[n, H, W, 3]` images' copies."""
        if self.blurring:
            images = blur(images, *(section.read(data) for section in self.blurring))
        images = interpolate_linearly(images, self.shrinking.read(data), self.padded)
        sizes = self.small.read(data)
        if self.noise_starts:
            noise = self._noise(data, self.noise_starts.read(data), sizes)
            images = images.add_(noise).clamp_(0, 255)
        if self.tables:
            images = through_jpeg(images.round().int(), sizes, self.tables.read(data))
        if self.enlarging:
            images = interpolate_linearly(images, self.enlarging.read(data), self.size)
        return images

    def _noise(self, data: Tensor, starts: Tensor, sizes: Tensor) -> Tensor:
        """Gather each image's noise, padded as the image is."""
        heights, widths = sizes[..., None].unbind(1)
        rows = torch.arange(self.padded[0], device=data.device).minimum(heights - 1)
        columns = torch.arange(self.padded[1], device=data.device).minimum(widths - 1)
        numbers = (starts[:, None] + rows * widths)[..., None] + columns[:, None]
        return data.view(torch.float32).view(-1, 3)[numbers]


def _axes(size: Size, resized: Size, padded: Size) -> list[Axis]:
    return [Axis(a, b, 0, 1, 0, end) for a, b, end in zip(size, resized, padded, strict=True)]
