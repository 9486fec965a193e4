"""How datasets read and flip, ours and users' alike.

No mixin has an `__init__` or inherits another, so they go in any order.
"""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import numpy as np

from lit_data.arrays import Array, Size, SourceImage, pixels_of, size_of
from lit_data.datasets.base import Sample
from lit_data.errors import size_mismatch
from lit_data.options import LoaderOptions
from lit_data.readers.images.decode import (
    decode_values,
    lazy_image,
    lazy_image_for,
    lazy_image_to_match,
)
from lit_data.readers.images.maps import (
    decode_flow,
    decode_foreground,
    decode_id_map,
    decode_panoptic_ids,
)
from lit_data.readers.tar import Member, TarReader, TarSample
from lit_data.readers.video.clips import ClipReader, VideoBackend
from lit_data.readers.video.timeline import Clip, ClipDraw, Timeline
from lit_data.storage.files import Blob, Storage
from lit_data.storage.samples import open_sample
from lit_data.transforms.geometry import Filter, mirror, resize, same_shape
from lit_data.views.caching import cached_array, cached_clip, cached_image
from lit_data.views.pixel_work import Views

SampleFile = str | Path | Blob | bytes
"""A path or URL, a file's bytes, or what `read_member` returned."""

MapKind = Literal["foreground", "ids", "panoptic", "flow", "values"]

_MAP_DECODERS: dict[MapKind, Callable[[Blob], Array]] = {
    "foreground": decode_foreground,
    "ids": decode_id_map,
    "panoptic": decode_panoptic_ids,
    "flow": lambda blob: decode_flow(blob).transpose(1, 2, 0),
    "values": decode_values,
}


class ImageReaderMixin:
    """Reads images and maps. A file that is missing or damaged raises `BadSampleError`.

    Examples:
        >>> from lit_data import CaptionedDataModule, ImageReaderMixin
        >>> from lit_data.testing import write_captioned_data
        >>> files = write_captioned_data("data")
        >>> class Reader(ImageReaderMixin):  # In a dataset, RecordDataset sets `storage`.
        ...     storage = CaptionedDataModule(files.folder).storage
        >>> Reader().read_image(files.folder / "000000000.jpg").shape
        (96, 100, 3)
        >>> opened = Reader().open_image(files.folder / "000000000.jpg")  # Not yet decoded.
        >>> opened.shape, Reader().resize(opened, (32, 48)).shape
        ((96, 100, 3), (32, 48, 3))
    """

    storage: Storage

    def read_image(
        self, path: str | Path, *, size: Size | None = None, upright: bool = False
    ) -> Array:
        """Return `[H, W, 3]` uint8 RGB.

        Args:
            path: A local path or an fsspec URL.
            size: The annotated height and width, which the image must have.
            upright: Apply the EXIF orientation. Leave it off where boxes or masks go with it.
        """
        return pixels_of(self.open_image(path, size=size, upright=upright))

    def read_image_for(self, path: str | Path, target: Size, *, size: Size | None = None) -> Array:
        """Return an upright image that is to be resized. With `reduced_jpeg` it may come smaller.

        Args:
            path: A local path or an fsspec URL.
            target: The height and width that it is needed at.
            size: The annotated height and width, which the file must have.
        """
        return pixels_of(self.open_image(path, size=size, target=target))

    def decode_image(
        self, content: Blob | bytes, *, size: Size | None = None, upright: bool = False
    ) -> Array:
        """Do as `read_image` does, for a file's bytes or what `read_member` returned."""
        return pixels_of(self.open_image(content, size=size, upright=upright))

    def open_image(
        self,
        file: SampleFile,
        *,
        size: Size | None = None,
        upright: bool = False,
        target: Size | None = None,
    ) -> SourceImage:
        """Do as `read_image` does, but leave the image undecoded until it is needed.

        The result has a `shape`, and `resize` takes it.

        Args:
            file: A path or URL, a file's bytes, or what `read_member` returned.
            size: The annotated height and width, which the file must have.
            upright: Apply the EXIF orientation.
            target: The height and width that it will be resized to. It then comes upright, and
                with `reduced_jpeg` it may come smaller.
        """
        blob = _as_blob(self.storage, file)
        if target:
            reopen = partial(lazy_image_for, self.storage, blob, target, size)
        else:
            reopen = partial(lazy_image, blob, size=size, upright=upright)
        is_reduced = self.storage.reduced_jpeg and target
        return cached_image(blob, reopen, size, upright or bool(target), is_reduced)

    def open_masked_image(self, image: SampleFile, mask: SampleFile) -> tuple[SourceImage, Array]:
        """Open an image the way up that fits its foreground mask, and return both.

        The mask may be stored at another scale. One of another shape is a bad sample.
        """
        image, mask = _as_blob(self.storage, image), _as_blob(self.storage, mask)
        levels = self.read_map(mask, "foreground")
        fits = partial(same_shape, size_of(levels))
        opened = cached_image(image, partial(lazy_image_to_match, image, fits), levels.shape)
        if not fits(size_of(opened)):
            raise size_mismatch(mask.name, levels.shape, opened.shape)
        return opened, levels

    def read_map(self, file: SampleFile, kind: MapKind, *, size: Size | None = None) -> Array:
        """Read an image whose pixels are not colours, without converting or blending them.

        Args:
            file: A path or URL, a file's bytes, or what `read_member` returned.
            kind: `foreground` gives an `[H, W]` uint8 mask, 255 on the object. `ids` gives the
                `[H, W]` indices of a palette or grey image, and `panoptic` the `[H, W]` int32
                segment ids of a COCO panoptic PNG. `flow` gives `[H, W, 2]` float32 motion in
                -1..1, from a 16-bit PNG. `values` gives the `[H, W, 3]` uint8 channels as stored.
            size: The height and width that the map must have.
        """
        blob = _as_blob(self.storage, file)
        pixels = cached_array(blob, partial(_MAP_DECODERS[kind], blob), kind)
        if size is not None and size_of(pixels) != tuple(size):
            raise size_mismatch(blob.name, pixels.shape, size)
        return pixels

    @staticmethod
    def resize(image: SourceImage, size: Size, method: Filter = "bilinear") -> Array:
        """Resize an `[H, W, C]` uint8 image to a height and width, with antialiasing."""
        return resize(pixels_of(image), (size[0], size[1]), method)


class TarReaderMixin:
    """Reads members of numbered tars: local, remote or gzipped.

    Attributes:
        allow_pipes: Whether `pipe:` shards are run. Only for names that the user typed.

    Examples:
        >>> from lit_data import CaptionedDataModule, TarReaderMixin
        >>> from lit_data.testing import write_captioned_data
        >>> files = write_captioned_data("data")
        >>> class Reader(TarReaderMixin):  # In a dataset, RecordDataset sets `storage`.
        ...     storage = CaptionedDataModule(files.folder).storage
        ...
        ...     def shard_path(self, shard):
        ...         return f"{files.webdataset}/{shard:05}.tar"
        >>> Reader().list_samples(0)[0].key
        '000000000'
        >>> Reader().read_member(0, "000000000.txt").data[:12]
        b'A drawing of'
    """

    storage: Storage
    allow_pipes: bool = False

    @cached_property
    def _tars(self) -> TarReader:
        """The reader behind the methods. Our indexers also ask it for revisions and cuts."""
        return TarReader(self.storage, allow_pipes=self.allow_pipes)

    def shard_path(self, shard: int) -> str | Path:
        """Return a shard's path or URL. The dataset supplies this."""
        raise NotImplementedError

    def list_samples(self, shard: int, *, warn: bool = True) -> list[TarSample]:
        """Return a shard's samples, each with a `key` and its `members` by extension.

        A tar that is cut short gives its whole samples and, with `warn`, a warning.
        """
        return self._tars.index(self._tar_of(shard), warn=warn).samples()

    def read_member(self, shard: int, member: str | Member) -> Blob:
        """Return a member, with its bytes as `data`. One that is missing or cut is a bad sample."""
        return self._tars.read(self._tar_of(shard), member)

    def fetch_ahead(self, shards: Sequence[int]) -> None:
        """Start to download those of the shards that are remote."""
        self._tars.fetch_ahead(list(map(self._tar_of, shards)))

    def _tar_of(self, shard: int) -> str:
        return os.fspath(self.shard_path(shard))


class VideoReaderMixin:
    """Decodes clips. A file that is damaged, or is no video, raises `BadSampleError`.

    Attributes:
        video_backend: The library that decodes: `auto`, `pyav` or `decord`.
        video_timeout: Seconds that one clip may take; 0 waits for ever. Keep it under the loader's
            `timeout`, which cannot tell which file a worker is stuck on.

    Examples:
        >>> from lit_data import CaptionedDataModule, VideoReaderMixin
        >>> from lit_data.testing import write_captioned_data
        >>> files = write_captioned_data("data")
        >>> class Reader(VideoReaderMixin):  # In a dataset, RecordDataset sets `storage`.
        ...     storage = CaptionedDataModule(files.folder).storage
        >>> video = files.videos.with_name("000000001.mp4").read_bytes()
        >>> Reader().decode_clip(video, 4, fps=8, size=(32, 48)).frames.shape
        (4, 32, 48, 3)
    """

    storage: Storage
    video_backend: VideoBackend = "auto"
    video_timeout: float = LoaderOptions().timeout / 2

    def decode_clip(
        self,
        content: Blob | bytes,
        length: int,
        *,
        fps: float | None = None,
        place: float = 0.5,
        size: Size | None = None,
    ) -> Clip:
        """Return upright `frames`, `[length, H, W, 3]` uint8, and their `numbers` in the video.

        Args:
            content: A file's bytes, or what `read_member` returned.
            length: How many frames. A video that is too short is spread over them.
            fps: How many of them a second; by default every frame is taken.
            place: Where the clip lies in the video, from 0 to under 1.
            size: The height and width that each frame is resized to.
        """
        draw = ClipDraw(length, fps or math.inf, place)
        if not size:
            return self.decode_frames(content, draw.frame_numbers)
        blob, size = _as_blob(self.storage, content, in_parts=True), (size[0], size[1])
        fit, read = partial(resize, size=size, method="bilinear"), partial(self.decode_frames, blob)
        return cached_clip(
            blob, read, draw.frame_numbers, fit, size, self.video_backend, is_fixed=False
        )

    def decode_frames(
        self,
        content: Blob | bytes,
        choose: Callable[[Timeline], Array],
        fit: Callable[[Array], Array] | None = None,
        *,
        source_size: Size | None = None,
    ) -> Clip:
        """Do as `decode_clip` does, with your own choice of frames and your own resizing.

        Args:
            content: A file's bytes, or what `read_member` returned.
            choose: Given the video's `frame_count` and `rate` as attributes, it returns the numbers
                of the frames to read. They may repeat.
            fit: Makes each frame its final size, so that full-size frames never pile up.
            source_size: The annotated height and width, which the video must have either way up.
        """
        blob = _as_blob(self.storage, content, in_parts=True)
        reader = ClipReader(self.video_backend, self.video_timeout, self.storage)
        clip = reader.read(blob, choose, fit or np.asarray)
        known = clip.source_size, clip.stored_size
        if source_size and source_size not in known and source_size[::-1] not in known:
            raise size_mismatch(blob.name, clip.source_size, source_size)
        return clip


class PairedTransformMixin:
    """Flips a sample's images and masks together, so that they stay aligned.

    Attributes:
        flip: Whether to flip at all. Switch it off for evaluation.

    Examples:
        >>> import numpy as np
        >>> from lit_data import PairedTransformMixin
        >>> sample = {"mask": np.array([[[1], [0]]]), "label": 7}
        >>> PairedTransformMixin().mirrored(sample, ["image", "mask"])["mask"].tolist()
        [[[0], [1]]]
    """

    flip: bool = True
    _lit_flips: bool | None = None  # Set where a sweep's variant decides, and not the draw.

    def draw_flip(self, rng: np.random.Generator) -> bool:
        """Decide whether to flip. It uses `rng` even with `flip` off, so later values agree."""
        return self.flips_at(float(rng.random()))

    def flips_at(self, coin: float) -> bool:
        """Decide the same, given a uniform draw."""
        return (coin < 0.5 if self._lit_flips is None else self._lit_flips) and self.flip

    @staticmethod
    def mirrored(sample: Sample, maps: Iterable[str]) -> Sample:
        """Return the sample with those of the named `[..., H, W, C]` maps that it has mirrored."""
        return sample | {name: _mirrored(sample[name]) for name in maps if name in sample}


def _mirrored(field: Array | Views) -> Array | Views:
    return field.mirrored() if isinstance(field, Views) else mirror(field)


def _as_blob(storage: Storage, file: SampleFile, *, in_parts: bool = False) -> Blob:
    if isinstance(file, Blob):
        return file
    if isinstance(file, str | os.PathLike):
        return open_sample(storage, os.fspath(file), in_parts=in_parts)
    return storage.blob(file, "the bytes")
