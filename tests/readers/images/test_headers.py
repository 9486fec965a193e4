import pytest
from PIL import Image, features

from lit_data.readers.images.decode import decode_image
from lit_data.readers.media import image_sizes
from lit_data.storage.files import Blob, Storage
from tests.support import encode, noise

KINDS = ["JPEG", "PNG", "WEBP", "TIFF", *["AVIF"] * features.check("avif")]


def measure(*paths):
    return image_sizes(Storage(), list(map(str, paths)), upright=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_the_size_is_that_of_the_decoded_image(tmp_path, kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode(noise(40, 100), kind, exif=exif)
    (tmp_path / "a").write_bytes(data)
    assert measure(tmp_path / "a") == [decode_image(Blob(data, "a"), upright=True).shape[:2]]


def test_a_header_behind_long_metadata_is_reached(tmp_path):
    (tmp_path / "a").write_bytes(encode(noise(40, 100), "JPEG", icc_profile=bytes(200_000)))
    assert measure(tmp_path / "a") == [(40, 100)]


def test_what_is_no_image_has_no_size(tmp_path):
    (tmp_path / "page.jpg").write_text("<html>" * 20_000)
    assert measure(tmp_path / "page.jpg", tmp_path / "missing", tmp_path, "a\0b") == [None] * 4
