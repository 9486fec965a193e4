"""Fast paths for the commonest PNGs.

Each gives Pillow's pixels, or None for a file that Pillow must read or find the fault in.
"""

import struct
import zlib

import cv2
import numpy as np

from lit_data.arrays import Array, Size

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_START = _SIGNATURE + b"\0\0\0\rIHDR"
_END = b"\0\0\0\0IEND\xaeB`\x82"
_HEADER = struct.Struct(">II5s")
# 8 bits, the colour type, the usual methods, and no interlacing.
_PLAIN_GREY, _PLAIN_RGB = bytes([8, 0, 0, 0, 0]), bytes([8, 2, 0, 0, 0])
_CHUNK = struct.Struct(">I4s")
_CHECKSUM_SIZE = 4


def decode_plain_png(data: bytes, max_pixels: int) -> Array | None:
    """Decode a sound 8-bit RGB PNG into `[H, W, 3]`."""
    if not (size := _size_if_plain(data, _PLAIN_RGB, max_pixels)):
        return None
    height, width = size

    import av  # FFmpeg undoes the row filters with SIMD. Loading it waits until it is needed.

    decoder = av.CodecContext.create("png", "r")
    decoder.thread_count = 1
    decoder.options = {"err_detect": "crccheck+explode"}
    try:
        frames = decoder.decode(av.Packet(data))
    except av.FFmpegError:
        return None
    if len(frames) != 1 or frames[0].format.name != "rgb24":
        return None
    plane = frames[0].planes[0]
    rows = np.frombuffer(memoryview(plane), np.uint8).reshape(height, -1)[:, : 3 * width]
    # FFmpeg leaves the rows black that a file lacks.
    if not rows[-1].any() and not _inflates_to(data, height * (1 + 3 * width)):
        return None
    return rows.reshape(height, width, 3).copy()


def decode_grey_png(data: bytes, max_pixels: int) -> Array | None:
    """Decode a sound 8-bit grey PNG into `[H, W]`."""
    if not (size := _size_if_plain(data, _PLAIN_GREY, max_pixels)):
        return None
    # A mask is so quick to decode that opening it with Pillow would take as long again.
    levels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    return levels if levels is not None and levels.shape == size else None


def _size_if_plain(data: bytes, form: bytes, max_pixels: int) -> Size | None:
    if not (data.startswith(_START) and data.endswith(_END, len(_START) + _HEADER.size)):
        return None
    width, height, found = _HEADER.unpack_from(data, len(_START))
    return (height, width) if found == form and 0 < width * height <= max_pixels else None


def _inflates_to(data: bytes, size: int) -> bool:
    """Tell whether a PNG's pixel chunks hold so many bytes."""
    parts, offset = [], len(_SIGNATURE)
    while offset + _CHUNK.size <= len(data):
        length, kind = _CHUNK.unpack_from(data, offset)
        offset += _CHUNK.size
        if kind == b"IDAT":
            parts.append(data[offset : offset + length])
        offset += length + _CHECKSUM_SIZE
    try:
        return len(zlib.decompressobj().decompress(b"".join(parts), size)) == size
    except zlib.error:
        return False
