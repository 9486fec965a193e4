"""A fast path for the commonest PNGs.

It gives Pillow's pixels, or None for a file that Pillow must read or find the fault in.

FFmpeg undoes the row filters with SIMD, but it inflates slowly, row by row, and passes over rows
that are missing or malformed. So it gets the rows inflated and checked.
"""

import struct
from typing import TYPE_CHECKING, Literal

import deflate
import numpy as np

from lit_data.arrays import Array
from lit_data.storage.files import Blob

if TYPE_CHECKING:
    from av import VideoCodecContext

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"

_START = PNG_SIGNATURE + b"\0\0\0\rIHDR"
_END = b"\0\0\0\0IEND\xaeB`\x82"
_HEADER = struct.Struct(">II5s")
# 8 bits, the colour type, the usual methods, and no interlacing.
_FORMS = {mode: bytes([8, kind, 0, 0, 0]) for mode, kind in {"L": 0, "RGB": 2, "P": 3}.items()}
_CHUNK = struct.Struct(">I4s")
_CHECKSUM_SIZE = 4
_HEAD_SIZE = len(_START) + _HEADER.size + _CHECKSUM_SIZE
_LAST_FILTER = 4
_BLOCK, _BLOCK_SIZE = struct.Struct("<?HH"), 0xFFFF  # Uncompressed blocks of a zlib stream.

# By channels. A decoder is taken out while in use, so threads and forks never share a busy one.
_idle_decoders: dict[int, "VideoCodecContext"] = {}


def decode_png(blob: Blob, mode: Literal["RGB", "L", "P"]) -> Array | None:
    """Decode a sound 8-bit PNG that Pillow would open in a given mode.

    RGB gives `[H, W, 3]`, and the others `[H, W]`. One with a palette must have no row filters.
    """
    data = blob.data
    if not (data.startswith(_START) and data.endswith(_END, _HEAD_SIZE)):
        return None
    width, height, form = _HEADER.unpack_from(data, len(_START))
    if form != _FORMS[mode] or not 0 < width * height <= blob.max_pixels:
        return None
    channels = 3 if mode == "RGB" else 1
    stream, stride = _pixel_stream(data, mode), 1 + channels * width
    try:
        rows = deflate.zlib_decompress(stream, height * stride)  # Twice as fast as zlib.
    except deflate.DeflateError:
        return None
    filters = rows[::stride]
    if len(rows) != height * stride or max(filters) > _LAST_FILTER:
        return None
    shape = (height, width, 3) if mode == "RGB" else (height, width)
    if not any(filters):
        return np.frombuffer(rows, np.uint8).reshape(height, stride)[:, 1:].reshape(shape).copy()
    return None if mode == "P" else _unfiltered(_uncompressed_png(data, stream, rows), shape)


def all_but_pixels(data: bytes) -> bytes:
    """Return a PNG's other chunks, wherever they lie."""
    offset, others = len(PNG_SIGNATURE), []
    while offset + _CHUNK.size <= len(data):
        length, kind = _CHUNK.unpack_from(data, offset)
        start, offset = offset, offset + _CHUNK.size + length + _CHECKSUM_SIZE
        if kind != b"IDAT":
            others.append(data[start:offset])
    return b"".join(others)


def _pixel_stream(data: bytes, mode: str) -> bytes:
    """Join a PNG's pixel chunks, or return nothing if any chunk is damaged or needs Pillow."""
    view, offset, is_over = memoryview(data), len(PNG_SIGNATURE), False
    parts: list[memoryview] = []
    while offset + _CHUNK.size <= len(data):
        length, kind = _CHUNK.unpack_from(data, offset)
        start = offset + _CHUNK.size
        stop = start + length
        offset = stop + _CHECKSUM_SIZE
        if deflate.crc32(view[start - len(kind) : stop]) != int.from_bytes(data[stop:offset]):
            return b""
        if kind == b"tRNS" and mode == "RGB":  # One of its colours is transparent.
            return b""
        if kind != b"IDAT":
            is_over |= bool(parts) or kind == b"IEND"
        elif is_over:
            return b""
        else:
            parts.append(view[start:stop])
    return b"".join(parts)


def _uncompressed_png(data: bytes, stream: bytes, rows: bytes | bytearray) -> bytes:
    """Write a PNG again with its inflated rows, and with no checksum for their chunk."""
    parts: list[bytes | memoryview] = [stream[:2]]
    for start in range(0, len(rows), _BLOCK_SIZE):
        block, is_last = memoryview(rows)[start:][:_BLOCK_SIZE], start + _BLOCK_SIZE >= len(rows)
        parts += [_BLOCK.pack(is_last, len(block), _BLOCK_SIZE - len(block)), block]
    parts.append(stream[-_CHECKSUM_SIZE:])
    chunk = _CHUNK.pack(sum(map(len, parts)), b"IDAT")
    return b"".join([data[:_HEAD_SIZE], chunk, *parts, bytes(_CHECKSUM_SIZE), _END])


def _unfiltered(png: bytes, shape: tuple[int, ...]) -> Array | None:
    import av  # Loading FFmpeg waits until it is needed.

    height, width, channels = (*shape, 1)[:3]
    if (decoder := _idle_decoders.pop(channels, None)) is None:
        decoder = av.CodecContext.create("png", "r")
        decoder.thread_count = 1
        decoder.options = {"err_detect": "explode"}
    packet = av.Packet(png)
    packet.is_keyframe = True  # Otherwise FFmpeg would add the last image to this one.
    try:
        (frame,) = decoder.decode(packet)
    except (av.FFmpegError, ValueError):  # ValueError: no frame.
        return None
    padded = np.frombuffer(memoryview(frame.planes[0]), np.uint8).reshape(height, -1)
    pixels = padded[:, : width * channels].reshape(shape).copy()
    del padded, frame  # Its memory goes back to the decoder.
    _idle_decoders[channels] = decoder
    return pixels
