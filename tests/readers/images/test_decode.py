import io
from itertools import product

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile, ImageOps
from PIL.PngImagePlugin import PngInfo

from lit_data import BadSampleError
from lit_data.readers.images.decode import decode_image, measure_image
from lit_data.readers.images.maps import decode_panoptic_ids
from lit_data.storage.files import Blob
from tests.support import encode, noise

JPEG = encode(noise(40, 100), "JPEG")


def with_orientation(orientation, kind="JPEG"):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return encode(noise(40, 100), kind, exif=exif)


def pillow(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        *((mode, "JPEG") for mode in ("RGB", "L", "CMYK")),
        *((mode, "PNG") for mode in ("RGB", "L", "1", "P", "RGBA", "LA")),
        *(("RGB", kind) for kind in ("WEBP", "BMP", "TIFF", "AVIF", "GIF")),
    ],
)
def test_every_mode_and_format_gives_pillows_rgb(mode, kind):
    data = encode(Image.fromarray(noise(21, 30)).convert(mode), kind)
    assert np.array_equal(decode_image(Blob(data, "a.jpg")), pillow(data))


@pytest.mark.parametrize("options", [{"progressive": True}, {"subsampling": 0}, {"subsampling": 1}])
def test_other_kinds_of_jpeg_give_pillows_pixels(options):
    data = encode(noise(21, 31), "JPEG", **options)
    assert np.array_equal(decode_image(Blob(data, "a.jpg")), pillow(data))


def test_sixteen_bit_grey_is_scaled():
    assert np.unique(decode_image(Blob(encode(np.full((4, 4), 32768, np.uint16)), "a.png"))) == [
        128
    ]


def test_stray_bytes_that_pillow_accepts_are_accepted():
    stray = JPEG.replace(b"\xff\xda", b"\x00\x01\xff\xda", 1) + b"trailer"
    assert np.array_equal(decode_image(Blob(stray, "a.jpg")), pillow(JPEG))


@pytest.mark.parametrize("tolerant", [False, True])
@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (JPEG[: len(JPEG) // 2], "damaged image"),
        (JPEG[: len(JPEG) // 2] + b"\xff\xd9", "damaged image"),
        (JPEG[:100], "damaged image"),
        (encode(Image.fromarray(noise(40, 100)).convert("CMYK"), "JPEG")[:3000], "damaged image"),
        (encode(noise(40, 100))[:6000], "damaged image"),
        (b"", "not an image"),
        (b"<html>404</html>", "not an image"),
    ],
    ids=["half", "half with an end", "header", "half CMYK", "half PNG", "empty", "HTML"],
)
def test_a_damaged_file_is_never_filled_in(data, reason, tolerant, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", tolerant)
    with pytest.raises(BadSampleError, match=f"a.jpg: {reason}"):
        decode_image(Blob(data, "a.jpg"))
    assert ImageFile.LOAD_TRUNCATED_IMAGES is tolerant


def with_stray_bytes(data):
    return data.replace(b"\xff\xda", b"stray\xff\xda", 1)


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 2}])
def test_stray_bytes_change_no_pixel_and_hide_no_cut(mode, options):
    whole = encode(Image.fromarray(noise(40, 100)).convert(mode), "JPEG", **options)
    data = with_stray_bytes(whole)
    assert np.array_equal(decode_image(Blob(data, "a.jpg")), pillow(whole))
    # With an end mark added too, only a baseline JPEG's cut is sure to show, as the manual says.
    for share, ending in product((0.3, 0.5, 0.9), [b""] if options else [b"", b"\xff\xd9"]):
        with pytest.raises(BadSampleError, match=r"damaged image.*truncated"):
            decode_image(Blob(data[: int(share * len(data))] + ending, "a.jpg"))


@pytest.mark.parametrize("kind", ["JPEG", "WEBP"])
def test_an_orientation_in_xmp_alone_turns_both_the_pixels_and_the_measured_size(kind):
    blob = Blob(encode(noise(40, 100), kind, xmp=b'<x tiff:Orientation="6"/>'), "a")
    assert decode_image(blob, upright=True).shape == (100, 40, 3)
    assert measure_image(blob, upright=True) == (100, 40)


def test_an_unknown_jfif_version_hides_no_cut():
    data = JPEG.replace(b"JFIF\0\1", b"JFIF\0\7", 1)
    assert np.array_equal(decode_image(Blob(data, "a.jpg")), pillow(JPEG))
    with pytest.raises(BadSampleError, match="the JPEG is truncated"):
        decode_image(Blob(data[: len(data) // 2] + b"\xff\xd9", "a.jpg"))


def test_a_jpeg_that_ends_at_a_restart_marker_is_cut():
    data = encode(noise(40, 100), "JPEG", restart_marker_blocks=2)
    with pytest.raises(BadSampleError, match="the JPEG is truncated"):
        decode_image(Blob(data[: data.rindex(b"\xff\xd3")] + b"\xff\xd9", "a.jpg"))


def test_a_second_image_after_the_end_is_no_cut():
    for trailer in (JPEG, JPEG[: len(JPEG) // 2]):
        assert np.array_equal(
            decode_image(Blob(with_stray_bytes(JPEG) + trailer, "a")), pillow(JPEG)
        )


def test_a_png_without_metadata_is_decoded_once(monkeypatch):
    data = encode(noise(40, 100))
    monkeypatch.setattr(Image, "open", lambda *_, **__: pytest.fail("Pillow was asked."))
    assert np.array_equal(decode_image(Blob(data, "a"), upright=True), noise(40, 100))


def test_a_pngs_orientation_is_found_in_its_texts():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for key, text in [
        ("XML:com.adobe.xmp", "<tiff:Orientation>6</tiff:Orientation>"),
        ("Raw profile type exif", f"\nexif\n0\n{exif.tobytes().hex()}"),
    ]:
        texts = PngInfo()
        texts.add_itxt(key, text, zip=True)
        data = encode(noise(40, 100), pnginfo=texts)
        assert decode_image(Blob(data, "a"), upright=True).shape == (100, 40, 3)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_upright_applies_the_orientation(orientation, kind):
    data = with_orientation(orientation, kind)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert np.array_equal(decode_image(Blob(data, "a"), upright=True), expected)


@pytest.mark.parametrize(
    "before",
    [(b"\xff\xe2\xea\x62" + b"\xff\xda" * 30_000) * 3, b"\xff\xff"],
    ids=["long segments", "padding"],
)
def test_the_orientation_is_found_wherever_it_is_in_the_header(before):
    data = with_orientation(6)
    assert decode_image(Blob(data[:2] + before + data[2:], "a"), upright=True).shape == (100, 40, 3)


def test_an_orientation_is_found_long_after_the_size():
    data = with_orientation(6)
    exif = data[data.index(b"\xff\xe1") : data.index(b"\xff\xdb")]
    long_comment = b"\xff\xfe\xea\x62" + bytes(60_000)
    data = JPEG.replace(b"\xff\xda", long_comment + exif + b"\xff\xda", 1)
    assert decode_image(Blob(data, "a"), upright=True).shape == (100, 40, 3)


def test_annotated_images_stay_as_stored_unless_their_size_says_otherwise():
    data = with_orientation(6)
    assert (
        decode_image(Blob(data, "a")).shape
        == decode_image(Blob(data, "a"), size=(40, 100)).shape
        == (40, 100, 3)
    )
    assert np.array_equal(decode_image(Blob(data, "a"), size=(100, 40)), np.rot90(pillow(data), -1))


def test_a_wrong_size_is_reported_with_both():
    with pytest.raises(BadSampleError, match="100 x 40, but should be 40 x 100"):
        decode_image(Blob(JPEG, "a.jpg"), size=(100, 40))


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_the_pixel_limit_is_judged_from_the_header(kind):
    with pytest.raises(BadSampleError, match=r"too large \(100 x 40 is over `max_pixels`"):
        decode_image(Blob(encode(noise(40, 100), kind)[:1000], "a", max_pixels=3999))


def test_panoptic_ids_use_all_three_channels():
    data = encode(np.array([[[1, 2, 3], [255, 255, 255]]], np.uint8))
    assert decode_panoptic_ids(Blob(data, "a.png")).tolist() == [
        [1 + 2 * 256 + 3 * 256**2, 2**24 - 1]
    ]
