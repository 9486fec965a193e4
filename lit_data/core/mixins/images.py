"""Reading picture files from a dataset."""

import os
from pathlib import Path

from lit_data.arrays import Array, Size
from lit_data.readers.images.decode import decode_image, decode_reduced
from lit_data.storage.files import Storage


class ImageReaderMixin:
    """Reads picture files. A file that is missing or damaged raises `BadSampleError`."""

    storage: Storage

    def read_image(
        self, path: str | Path, *, size: Size | None = None, upright: bool = False
    ) -> Array:
        """Return `[H, W, 3]` uint8 RGB.

        Args:
            path: A local path or an fsspec URL.
            size: The annotated height and width, which the picture must have.
            upright: Apply the EXIF orientation. Leave it off where boxes or masks go with it.
        """
        path = os.fspath(path)
        data, limit = self.storage.read_sample(path), self.storage.max_pixels
        return decode_image(data, path, size=size, upright=upright, max_pixels=limit)

    def read_image_for(self, path: str | Path, target: Size, *, size: Size | None = None) -> Array:
        """Return an upright picture that is to be resized. With `reduced_jpeg` it may come smaller.

        Args:
            path: A local path or an fsspec URL.
            target: The height and width that it is needed at.
            size: The annotated height and width, which the file must have.
        """
        path = os.fspath(path)
        return self._decode_image_for(self.storage.read_sample(path), path, target, size)

    def _decode_image_for(self, data: bytes, source: str, target: Size, size: Size | None) -> Array:
        limit = self.storage.max_pixels
        if self.storage.reduced_jpeg:
            return decode_reduced(data, source, target, size=size, max_pixels=limit)
        return decode_image(data, source, size=size, upright=True, max_pixels=limit)
