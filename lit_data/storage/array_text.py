"""Arrays of integers as compact text, which a checkpoint's plain values can hold.

A text is `<length> <bytes in a value> <steps or values> <planes>`. The planes are the values' bytes
from the lowest up, each deflated and in Base64, with spaces between them.
"""

import zlib
from base64 import b64decode, b64encode

import numpy as np

from lit_data.arrays import Array, narrowed


def as_text(values: Array, *, in_steps: bool = False) -> str:
    """Encode integers from 0 up. Rising ones are smaller `in_steps`, and must be under 2**62."""
    if in_steps:
        values = _zigzag(values)
    width = max(1, -(-int(values.max(initial=0)).bit_length() // 8))
    planes = np.ascontiguousarray(values, values.dtype.newbyteorder("<")).view(np.uint8)
    texts = (_deflated(planes[byte :: values.itemsize].tobytes()) for byte in range(width))
    return " ".join([str(len(values)), str(width), "steps" if in_steps else "values", *texts])


def from_text(text: str) -> Array:
    """Decode what `as_text` returned, into the smallest unsigned type that holds it."""
    length, width, form, *texts = text.split(" ")
    size = 8 if form == "steps" else 1 << (int(width) - 1).bit_length()
    values = np.zeros(int(length), f"<u{size}")
    for byte, plane in enumerate(texts):
        content = zlib.decompressobj().decompress(b64decode(plane), len(values) + 1)
        values.view(np.uint8)[byte::size] = np.frombuffer(content, np.uint8)
    if form == "steps":
        is_negative = values.view(np.uint8)[::8] % 2 == 1
        values >>= 1
        np.invert(values, out=values, where=is_negative)
        values.cumsum(out=values)
    return narrowed(values)


def _zigzag(values: Array) -> Array:
    """Return the differences, with the sign in the lowest bit so that small ones stay small."""
    steps = values.astype(np.int64)
    np.subtract(values[1:], values[:-1], out=steps[1:], dtype=np.int64, casting="unsafe")
    is_negative = steps < 0
    steps <<= 1
    np.invert(steps, out=steps, where=is_negative)
    return steps.view(np.uint64)


def _deflated(content: bytes) -> str:
    deflater = zlib.compressobj(strategy=zlib.Z_RLE)  # Searching for longer repeats is slow.
    return b64encode(deflater.compress(content) + deflater.flush()).decode()
