"""A fast path for the commonest PNGs.

It gives Pillow's pixels, or None for a file that Pillow must read or find the fault in.

FFmpeg undoes the row filters with SIMD, but it inflates slowly, row by row, and passes over rows
that are missing or malformed. So it gets the rows inflated and checked.
"""

import math
import struct
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Literal, cast

import cv2
import deflate
import numpy as np

from lit_data.arrays import Array, LazyImage, Size, SourceImage
from lit_data.storage.files import Blob

if TYPE_CHECKING:
    from av import VideoCodecContext

Mode = Literal["RGB", "L", "P"]

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"

_START = PNG_SIGNATURE + b"\0\0\0\rIHDR"
_END = b"\0\0\0\0IEND\xaeB`\x82"
_HEADER = struct.Struct(">II5s")
# 8 bits, the colour type, the usual methods, and no interlacing.
_MODES: dict[bytes, Mode] = {b"\x08\0\0\0\0": "L", b"\x08\x02\0\0\0": "RGB", b"\x08\x03\0\0\0": "P"}
_CHUNK = struct.Struct(">I4s")
_CHECKSUM_SIZE = 4
_HEAD_SIZE = len(_START) + _HEADER.size + _CHECKSUM_SIZE
_BARE_SIZE = _HEAD_SIZE + _CHUNK.size + _CHECKSUM_SIZE + len(_END)
_LAST_FILTER, _LARGEST_PROFILE = 4, 2**16
_ZLIB_START = b"\x78\x01"
_BLOCK, _BLOCK_SIZE = struct.Struct("<?HH"), 0xFFFF  # Uncompressed blocks of a zlib stream.

# By channels. A decoder is taken out while in use, so threads and forks never share a busy one.
_idle_decoders: dict[int, "VideoCodecContext"] = {}


class PlainPng(LazyImage):
    """An RGB PNG that is shown as stored, or a bare grey one. `decode_together` takes these."""

    def __init__(self, size: Size, decode: Callable[[], Array], data: bytes, is_bare: bool) -> None:
        self.shape, self._decode, self.data, self.is_bare = (*size, 3), decode, data, is_bare


def png_header(data: bytes) -> tuple[Size, Mode] | None:
    """Return the size and the mode of a PNG that this path may be able to decode."""
    return _header(data[:_HEAD_SIZE]) if data.endswith(_END, _HEAD_SIZE) else None


def has_only_pixels(data: bytes) -> bool:
    """Tell whether a PNG is no more than its header, one chunk of pixels and its end."""
    length, kind = _CHUNK.unpack_from(data, _HEAD_SIZE)
    return bool(kind == b"IDAT" and len(data) == _BARE_SIZE + length)


def decode_png(blob: Blob, mode: Mode) -> Array | None:
    """Decode a sound 8-bit PNG that Pillow would open in a given mode.

    RGB gives `[H, W, 3]`, and the others `[H, W]`. One with a palette must have no row filters.
    """
    header = png_header(blob.data)
    if not header or header[1] != mode or math.prod(header[0]) > blob.max_pixels:
        return None
    return _decode_all([blob.data], *header)[0]


def decode_together(images: Iterable[SourceImage]) -> None:
    """Decode the plain PNGs among some tiny images. Any that fails is left to its own `decode`."""
    alike = defaultdict(list)
    for image in images:
        if type(image) is PlainPng and image.decoded is None:
            alike[image.data[:_HEAD_SIZE]].append(image)
    for head, own in alike.items():
        size, mode = cast(tuple[Size, Mode], _header(head))
        decoded = _decode_all([image.data for image in own], size, mode)
        for image, pixels in zip(own, decoded, strict=True):
            is_grey = pixels is not None and mode == "L"
            image.decoded = (
                cv2.cvtColor(cast(Array, pixels), cv2.COLOR_GRAY2RGB) if is_grey else pixels
            )


@lru_cache(1024)
def _header(head: bytes) -> tuple[Size, Mode] | None:
    width, height, form = _HEADER.unpack_from(head, len(_START))
    is_sound = head.startswith(_START) and head == _head((height, width), form)
    return (
        ((height, width), _MODES[form]) if is_sound and form in _MODES and width * height else None
    )


def _head(size: Size, form: bytes) -> bytes:
    content = _HEADER.pack(size[1], size[0], form)
    return _START + content + int(deflate.crc32(b"IHDR" + content)).to_bytes(_CHECKSUM_SIZE)


def _decode_all(files: list[bytes], size: Size, mode: Mode) -> list[Array | None]:
    """Decode files with one header as one tall image, since each call of FFmpeg costs much."""
    shape = (*size, 3) if mode == "RGB" else size
    height, stride = size[0], 1 + math.prod(shape[1:])
    inflated = [_inflated(data, height, stride, mode) for data in files]
    if not (sound := list(filter(None, inflated))):
        return [None] * len(files)
    # An image's first row may refer to a row of zeros above it.
    rows = sound[0] if len(sound) == 1 else bytes(stride).join(sound)
    lines = np.frombuffer(rows, np.uint8).reshape(-1, stride)
    tall: Array | None = None
    if not (last_filter := lines[:, 0].max()):
        tall = lines[:, 1:].reshape(-1, *shape[1:]).copy()
    elif last_filter <= _LAST_FILTER and mode != "P":
        head = _head((len(lines), size[1]), files[0][_HEAD_SIZE - 9 : _HEAD_SIZE - 4])
        tall = _unfiltered(_uncompressed_png(head, rows), (len(lines), *shape[1:]))
    if tall is None:
        return [None] * len(files)
    images = (tall[top : top + height] for top in range(0, len(tall), height + 1))
    return [next(images) if each else None for each in inflated]


def _inflated(data: bytes, height: int, stride: int, mode: Mode) -> bytes | bytearray:
    """Return a PNG's filtered rows, or nothing if they are not just those that it should have."""
    try:  # Twice as fast as zlib.
        rows = deflate.zlib_decompress(_pixel_stream(data, mode), height * stride)
    except deflate.DeflateError:
        return b""
    return rows if len(rows) == height * stride else b""


def png_profile(data: bytes) -> bytes | None:
    """Return a PNG's colour profile, which may be empty, or None if its chunk is not sound."""
    offset = len(PNG_SIGNATURE)
    while offset + _CHUNK.size <= len(data):
        length, kind = _CHUNK.unpack_from(data, offset)
        start, offset = offset + _CHUNK.size, offset + _CHUNK.size + length + _CHECKSUM_SIZE
        if kind == b"iCCP":
            return _inflated_profile(data[start : start + length])
        if kind == b"IDAT":
            break
    return b""


@lru_cache(256)  # A data set has few profiles.
def _inflated_profile(chunk: bytes) -> bytes | None:
    inflater, (_name, _, rest) = zlib.decompressobj(), chunk.partition(b"\0")
    with suppress(zlib.error):
        profile = inflater.decompress(rest[1:], _LARGEST_PROFILE)
        return profile if inflater.eof and rest[0] == 0 else None
    return None


def png_metadata(data: bytes) -> bytes:
    """Return a PNG's chunks but for its pixels and its profile, wherever they lie."""
    offset, others = len(PNG_SIGNATURE), []
    while offset + _CHUNK.size <= len(data):
        length, kind = _CHUNK.unpack_from(data, offset)
        start, offset = offset, offset + _CHUNK.size + length + _CHECKSUM_SIZE
        if kind not in (b"IDAT", b"iCCP"):
            others.append(data[start:offset])
    return b"".join(others)


def _pixel_stream(data: bytes, mode: Mode) -> bytes | memoryview:
    """Join a PNG's pixel chunks, or return nothing if any chunk is damaged or needs Pillow."""
    view, offset, is_over = memoryview(data), _HEAD_SIZE, False
    parts: list[memoryview] = []
    end = len(data) - len(_END)
    while offset < end:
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
    return parts[0] if len(parts) == 1 else b"".join(parts)


def _uncompressed_png(head: bytes, rows: bytes | bytearray) -> bytes:
    """Write a PNG again with its inflated rows, and with no checksum for their chunk."""
    parts: list[bytes | memoryview] = [_ZLIB_START]
    for start in range(0, len(rows), _BLOCK_SIZE):
        block, is_last = memoryview(rows)[start:][:_BLOCK_SIZE], start + _BLOCK_SIZE >= len(rows)
        parts += [_BLOCK.pack(is_last, len(block), _BLOCK_SIZE - len(block)), block]
    parts.append(int(deflate.adler32(rows)).to_bytes(_CHECKSUM_SIZE))
    chunk = _CHUNK.pack(sum(map(len, parts)), b"IDAT")
    return b"".join([head, chunk, *parts, bytes(_CHECKSUM_SIZE), _END])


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
