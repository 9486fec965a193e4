"""Abilities that datasets share. No mixin has an `__init__`, so they go in any order."""

import math
import os
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from lit_data.arrays import Array, Size, pixels_of
from lit_data.datasets.base import Sample
from lit_data.options import LoaderOptions
from lit_data.readers.images.decode import decode_image, lazy_image_for
from lit_data.readers.tar import TarReader
from lit_data.readers.tar_index import Member, TarSample
from lit_data.readers.video.clips import Clip, ClipReader
from lit_data.readers.video.draws import ClipDraw
from lit_data.storage.files import Blob, Storage
from lit_data.transforms.geometry import mirror
from lit_data.transforms.resizing import Filter, resize
from lit_data.views.description import Views

_CLIP_READER = ClipReader.within("auto", LoaderOptions())


class ImageReaderMixin:
    """Reads image files. A file that is missing or damaged raises `BadSampleError`.

    Examples:
        >>> from lit_data import CaptionedDataModule, ImageReaderMixin
        >>> from lit_data.testing import write_captioned_data
        >>> files = write_captioned_data("data")
        >>> class Reader(ImageReaderMixin):  # In a dataset, RecordDataset sets `storage`.
        ...     storage = CaptionedDataModule(files.folder).storage
        >>> Reader().read_image(files.folder / "000000000.jpg").shape
        (96, 100, 3)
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
        return decode_image(self.storage.read_sample(os.fspath(path)), size=size, upright=upright)

    def read_image_for(self, path: str | Path, target: Size, *, size: Size | None = None) -> Array:
        """Return an upright image that is to be resized. With `reduced_jpeg` it may come smaller.

        Args:
            path: A local path or an fsspec URL.
            target: The height and width that it is needed at.
            size: The annotated height and width, which the file must have.
        """
        blob = self.storage.read_sample(os.fspath(path))
        return pixels_of(lazy_image_for(self.storage, blob, target, size))

    def decode_image(
        self, content: Blob | bytes, *, size: Size | None = None, upright: bool = False
    ) -> Array:
        """Do as `read_image` does, for a file's bytes or what `read_member` returned."""
        return decode_image(_as_blob(self.storage, content), size=size, upright=upright)

    @staticmethod
    def resize(image: Array, size: Size, method: Filter = "bilinear") -> Array:
        """Resize an `[H, W, C]` uint8 image to a height and width, with antialiasing."""
        return resize(image, (size[0], size[1]), method)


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
        return TarReader(self.storage, allow_pipes=self.allow_pipes)

    def shard_path(self, shard: int) -> str | Path:
        """Return a shard's path or URL. The dataset supplies this."""
        raise NotImplementedError

    def list_samples(self, shard: int) -> list[TarSample]:
        """Return a shard's samples, each with a `key` and its `members` by extension."""
        return self._tars.index(self._tar_of(shard)).samples()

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
        fit = partial(ImageReaderMixin.resize, size=size) if size else np.asarray
        return _CLIP_READER.read(_as_blob(self.storage, content), draw.frame_numbers, fit)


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

    def draw_flip(self, rng: np.random.Generator) -> bool:
        """Decide whether to flip. It uses `rng` even with `flip` off, so later values agree."""
        return bool(rng.random() < 0.5) and self.flip

    @staticmethod
    def mirrored(sample: Sample, maps: Iterable[str]) -> Sample:
        """Return the sample with those of the named `[..., H, W, C]` maps that it has mirrored."""
        return sample | {name: _mirrored(sample[name]) for name in maps if name in sample}


def _mirrored(field: Array | Views) -> Array | Views:
    return field.mirrored() if isinstance(field, Views) else mirror(field)


def _as_blob(storage: Storage, content: Blob | bytes) -> Blob:
    return content if isinstance(content, Blob) else storage.blob(content, "the bytes")
