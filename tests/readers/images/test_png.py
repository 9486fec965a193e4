import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from lit_data.readers.images.png import decode_png
from lit_data.storage.files import Blob
from tests.support import encode, noise


@pytest.mark.parametrize("size", [(1, 1), (50, 37), (64, 64), (255, 256)])
@pytest.mark.parametrize("black_rows", [0, 5])
def test_the_pixels_are_the_files(size, black_rows):
    image = np.cumsum(noise(*size) // 64, axis=1, dtype=np.uint8)
    image[max(0, size[0] - black_rows) :] = 0
    decoded = decode_png(Blob(encode(image), "a.png"), "RGB")
    np.testing.assert_array_equal(decoded, image)
    np.testing.assert_array_equal(
        decode_png(Blob(encode(image[..., 0]), "a.png"), "L"), image[..., 0]
    )
    assert decoded.flags.writeable
    assert decoded.flags.c_contiguous


def test_a_palette_gives_its_indices():
    indices = noise(9, 7)[..., 0]
    image = Image.fromarray(indices)
    image.putpalette(bytes(range(256)) * 3)
    np.testing.assert_array_equal(decode_png(Blob(encode(image), "a.png"), "P"), indices)


def test_other_files_are_left_to_pillow():
    image = Image.fromarray(noise(8, 8))
    others = [encode(image.convert(mode)) for mode in ("L", "P", "RGBA")]
    others += [encode(image, "JPEG"), b""]
    assert [decode_png(Blob(data, "a.png"), "RGB") for data in others] == [None] * 5
    assert decode_png(Blob(encode(image), "a.png", max_pixels=63), "RGB") is None


def test_a_transparent_colour_is_left_to_pillow():
    image = noise(8, 8)
    data = encode(Image.fromarray(image), transparency=tuple(image[0, 0].tolist()))
    assert decode_png(Blob(data, "a.png"), "RGB") is None


def test_threads_do_not_see_each_others_images():
    images = [noise(40 + n % 3, 50) + np.uint8(n) for n in range(60)]
    with ThreadPoolExecutor(4) as pool:
        decoded = list(pool.map(lambda p: decode_png(Blob(encode(p), "a.png"), "RGB"), images))
    assert all(map(np.array_equal, decoded, images))


DECODERS = pytest.mark.parametrize(
    ("mode", "image"),
    [("RGB", noise(12, 9)), ("L", noise(12, 27)[..., 0])],
    ids=["rgb", "grey"],
)


@DECODERS
def test_a_changed_or_cut_file_is_never_decoded(mode, image):
    data = encode(image)
    for at in range(len(data) - 12):
        changed = data[:at] + bytes([data[at] ^ 16]) + data[at + 1 :]
        for spoilt in (changed, data[:at], data[:at] + data[-12:]):
            assert decode_png(Blob(spoilt, "a.png"), mode) is None


@DECODERS
def test_missing_or_malformed_rows_in_sound_chunks_are_not_filled_in(mode, image):
    data, rows = encode(image), b"".join(b"\0" + row.tobytes() for row in image)
    whole, unknown_filter = zlib.compress(rows), zlib.compress(b"\5" + rows[1:])
    for stream in (zlib.compress(rows[:140]), whole[:200], whole[:-4] + bytes(4), unknown_filter):
        body = b"IDAT" + stream
        chunk = struct.pack(">I", len(stream)) + body + struct.pack(">I", zlib.crc32(body))
        assert np.array_equal(
            decode_png(Blob(data, "a.png"), mode), image
        )  # Its rows must not show in the next.
        assert decode_png(Blob(data[:33] + chunk + data[-12:], "a.png"), mode) is None
