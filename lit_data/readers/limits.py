"""Refusing what is too large, from its declared size and before it is read."""

from lit_data.errors import BadSampleError
from lit_data.storage.files import Blob


def check_pixel_count(blob: Blob, height: int, width: int, kind: str = "image") -> None:
    """Refuse a picture or a video frame that is over `max_pixels`."""
    if height * width > blob.max_pixels:
        detail = f"{width} x {height} is over `max_pixels`, {blob.max_pixels}"
        raise blob.fault(f"{kind} too large", detail)


def check_member_size(size: int, source: str, limit: int) -> None:
    """Refuse a part of a tar, npz or HDF5 file that is over `max_member_size` once unpacked."""
    if size > limit:
        detail = f"{size:,} bytes, and `max_member_size` is {limit:,}"
        raise BadSampleError(source, "member too large", detail)
