"""Images, masks and videos as people have them, in every family that reads them."""

import numpy as np
import pytest
from PIL import Image

from lit_data.testing.videos import encode_video
from tests.inputs.families import (
    PIXELS,
    QUADRUPED,
    REGION,
    REGION_CAPTIONS,
    SIZE,
    SUBJECT,
    TAR_CAPTIONS,
    VIDEO_BACKENDS,
    Item,
    assert_bad,
    batches,
    by_pillow,
    contents,
    every_family,
    ids_in,
    with_cases,
)
from tests.support import encode, noise
from tests.videos import sound_only

every_backend = pytest.mark.parametrize("family", VIDEO_BACKENDS, ids=repr)

IMAGE, JPEG = Image.fromarray(PIXELS), encode(PIXELS, "JPEG")
SCAN = JPEG.index(b"\xff\xda")
READABLE = {
    "grey": Item(encode(IMAGE.convert("L"), "JPEG")),
    "CMYK": Item(encode(IMAGE.convert("CMYK"), "JPEG")),
    "palette": Item(encode(IMAGE.quantize(50))),
    "opaque RGBA": Item(encode(IMAGE.convert("RGBA"))),
    "opaque LA": Item(encode(IMAGE.convert("LA"))),
    **{
        kind: Item(encode(IMAGE, kind), suffix=kind.lower())
        for kind in ("WEBP", "BMP", "TIFF", "AVIF")
    },
    "upper-case suffix": Item(JPEG, suffix="JPG"),
    "stray bytes in the header": Item(JPEG[:SCAN] + b"stray" + JPEG[SCAN:]),
    "stray bytes before the end": Item(JPEG[:-2] + b"stray" * 9 + JPEG[-2:]),
    "stray bytes after the end": Item(JPEG + b"stray"),
}


def halved(data):
    return data[: len(data) // 2]


STRAY, CMYK = READABLE["stray bytes in the header"].image, READABLE["CMYK"].image
UNREADABLE = {
    "half a JPEG": (halved(JPEG), "damaged image"),
    "half a JPEG, closed": (halved(JPEG) + JPEG[-2:], "damaged image"),
    "half a JPEG, then zeros": (halved(JPEG).ljust(len(JPEG), b"\0"), "damaged image"),
    "half a JPEG with stray bytes": (halved(STRAY), "damaged image"),
    "half a CMYK JPEG, closed": (halved(CMYK) + JPEG[-2:], "damaged image"),
    "half a PNG": (halved(encode(PIXELS)), "damaged image"),
    "half a WebP": (halved(READABLE["WEBP"].image), "damaged image"),
    "empty": (b"", "not an image"),
    "an error page": (b"<!DOCTYPE html>\n<title>404 Not Found</title>", "not an image"),
}


@with_cases(READABLE, "CMYK")
def test_every_mode_and_format_gives_pillows_rgb(family, case, fresh):
    item = READABLE[case]
    clean = Item(encode(by_pillow(item.image)))  # Which is a PNG named .jpg.
    assert contents(family.write(fresh(), [item])) == contents(family.write(fresh(), [clean]))


@pytest.mark.parametrize("suffix", ["webp", "bmp", "tiff", "avif", "JPG"])
def test_frames_are_found_under_every_suffix(suffix, tmp_path):
    assert contents(QUADRUPED.write(tmp_path, [Item(JPEG, suffix=suffix)]))


@every_family
def test_half_of_sixteen_bits_is_128(family, tmp_path):
    (batch,) = batches(family.write(tmp_path, [Item(encode(np.full(SIZE, 32768, np.uint16)))]))
    assert batch["image"][..., 24, 32].flatten().tolist() == [128] * 3


@with_cases(UNREADABLE, "half a JPEG, closed")
def test_a_damaged_image_is_a_bad_sample(family, case, tmp_path):
    data, reason = UNREADABLE[case]
    assert_bad(family, tmp_path, Item(data), Item(stem="good"), reason)


@pytest.mark.parametrize(
    "family", [REGION, REGION_CAPTIONS, SUBJECT, QUADRUPED, TAR_CAPTIONS], ids=repr
)
def test_another_size_than_the_annotated_one_is_a_bad_sample(family, tmp_path):
    both = "(?=.*100 x 40)(?=.*70 x 60)"
    assert_bad(family, tmp_path, Item(size=(60, 70)), Item(stem="good"), "wrong image size", both)


def with_palette(ids):
    image = Image.fromarray(ids)
    image.putpalette([0, 0, 0, 128, 0, 0])
    return image


@pytest.mark.parametrize(
    ("mask", "value"),
    [
        (with_palette(ids_in(SIZE)), 1),
        (ids_in(SIZE, 300, np.uint16), 300),
        (ids_in(SIZE), 1),
        (ids_in(SIZE, dtype=bool), 1),
    ],
    ids=["palette", "16 bits", "0 and 1", "1 bit"],
)
def test_masks_keep_their_ids_or_are_foreground(mask, value, fresh):
    item = Item(mask=encode(mask))
    (batch,) = batches(SUBJECT.write(fresh(), [item]))
    assert batch["segmentation"].unique().tolist() == [0, value]
    clean = Item(mask=encode(ids_in(SIZE, 255)))
    assert contents(QUADRUPED.write(fresh(), [item])) == contents(QUADRUPED.write(fresh(), [clean]))


def video(frames=6, **options):
    return encode_video((noise(*SIZE, seed) for seed in range(frames)), **options)


@every_backend
def test_a_damaged_or_sound_only_video_is_a_bad_sample(family, fresh):
    good = Item(video(), "good", "mp4")
    for data, reason in [
        (halved(video()), "damaged video"),
        (halved(video(12, container="matroska")), "damaged video"),
        (halved(video(12, container="webm", codec="libvpx")), "damaged video"),
        (halved(video(24, container="avi")), "damaged video"),
        (sound_only(), "no video stream"),
    ]:
        assert_bad(family, fresh(), Item(data, suffix="mp4"), good, reason)


@every_backend
def test_a_video_of_one_frame_repeats_it(family, tmp_path):
    still = encode_video([np.full((*SIZE, 3), 128, np.uint8)])
    (batch,) = batches(family.write(tmp_path, [Item(still, suffix="mp4")]))
    assert batch["frame_index"].tolist() == [[0, 0, 0]]
    assert batch["image"].numpy() == pytest.approx(np.full((1, 3, 3, 64, 64), 128), abs=2)


@every_backend
def test_a_rotated_video_is_upright(family, tmp_path):
    white_above = np.zeros((*SIZE, 3), np.uint8)
    white_above[:20] = 255
    turned = encode_video([white_above] * 3, rotation=-90)
    (batch,) = batches(family.write(tmp_path, [Item(turned, suffix="mp4")]))
    assert batch["image"][..., :28].max() < 10
    assert batch["image"][..., 36:].min() > 245
