"""Transparency, colour profiles, deep grey and large metadata, in every family."""

import json

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from lit_data import BadSampleError, CaptionedDataModule, LoaderOptions, MixedDataModule
from lit_data.readers.images.decode import decode_image, decode_reduced, decode_values
from lit_data.storage.files import Blob, Decoding
from tests.inputs.families import (
    PIXELS,
    QUADRUPED,
    SIZE,
    Item,
    batches,
    contents,
    every_family,
    with_cases,
    write_files,
)
from tests.support import encode, noise, run_cli

ALPHA = 255 - noise(*SIZE, seed=1)[..., :1] // 3
TRANSLUCENT = np.dstack([PIXELS, ALPHA])
RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)


def decoded(data, **choices):
    return decode_image(Blob(data, "a.png", decoding=Decoding(**choices)))


def blended(ground):
    return np.rint(PIXELS * (ALPHA / 255) + ground * (1 - ALPHA / 255)).astype(np.uint8)


GROUNDS = {
    "white": ({}, blended(255)),
    "black": ({"transparency": "black"}, blended(0)),
    "drop": ({"transparency": "drop"}, PIXELS),
}


@with_cases(GROUNDS, "black")
def test_a_transparent_image_is_blended(family, case, fresh):
    options, shown = GROUNDS[case]
    found = contents(family.write(fresh(), [Item(encode(TRANSLUCENT))], **options))
    assert found == contents(family.write(fresh(), [Item(encode(shown))]))


INK = np.uint8([[[0, 0, 0, 255], [0, 200, 0, 0]]])
KEYED = Image.fromarray(INK[..., :3])


@pytest.mark.parametrize(
    "data",
    [
        *(encode(INK, kind, lossless=True, exact=True) for kind in ("PNG", "TIFF", "WEBP", "GIF")),
        encode(Image.fromarray(INK).convert("LA")),
        encode(Image.fromarray(INK).quantize(2)),
        encode(KEYED, transparency=(0, 200, 0)),
        encode(np.uint8([[0, 77]]), transparency=77),
        encode(np.uint16([[0, 700]]), transparency=700),
    ],
    ids=["PNG", "TIFF", "WebP", "GIF", "LA", "palette", "colour key", "grey key", "16-bit key"],
)
def test_hidden_colours_never_show(data):
    assert decoded(data).tolist() == [[[0, 0, 0], [255, 255, 255]]]


def test_channels_that_hold_numbers_are_not_blended(fresh):
    np.testing.assert_array_equal(decode_values(Blob(encode(TRANSLUCENT), "a.png")), PIXELS)
    family, clusters = QUADRUPED.with_options(clusters=True), "dog/train/odd_clusters.png"
    found = contents(family.write(fresh(), [Item()], {clusters: encode(TRANSLUCENT)}))
    assert found == contents(family.write(fresh(), [Item()], {clusters: encode(PIXELS)}))


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# With its red and blue primaries exchanged, a colour's right reading is known exactly.
BGR = SRGB.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")


@every_family
def test_a_profile_is_applied_only_if_asked_for(family, fresh):
    def read(pixels, profile=None, **options):
        item = Item(encode(pixels, icc_profile=profile))
        return batches(family.write(fresh(), [item], **options))[0]["image"].numpy().astype(int)

    assert np.array_equal(read(PIXELS, BGR), read(PIXELS))
    assert np.array_equal(read(PIXELS, SRGB, srgb=True), read(PIXELS))
    assert abs(read(PIXELS, BGR, srgb=True) - read(PIXELS[..., ::-1])).max() <= 2


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "TIFF", "AVIF", "PNG"])
def test_profiles_are_applied_in_every_format(kind):
    data = encode(Image.new("RGB", (64, 64), (200, 90, 40)), kind, icc_profile=BGR, quality=95)
    blob = Blob(data, "a", decoding=Decoding(srgb=True))
    for image in (decode_image(blob), decode_reduced(blob, (8, 8))):
        assert image[4, 4].tolist() == pytest.approx([40, 90, 200], abs=4)


def test_a_profile_goes_with_a_palette_and_with_transparency():
    image = Image.fromarray(np.uint8([[[200, 90, 40, 255], [9, 9, 9, 0]]]))
    for saved in (image, image.quantize(2)):
        found = decoded(encode(saved, icc_profile=BGR), srgb=True)
        assert found[0] == pytest.approx(np.array([[40, 90, 200], [255] * 3]), abs=2)


def test_check_counts_other_profiles(tmp_path, capsys):
    profiles = {"none": None, "srgb": SRGB, "bgr": BGR, "bgr2": BGR, "junk": b"junk" * 99}
    files = {f"{name}.png": encode(PIXELS, icc_profile=icc) for name, icc in profiles.items()}
    write_files(tmp_path, files | {f"{name}.txt": "a" for name in profiles})
    arguments = ["check", "--data=CaptionedDataModule", f"--data.data={tmp_path}", "--json"]

    def counts(*more):
        run_cli(*arguments, "--data.batch_size=1", *more)
        report = json.loads(capsys.readouterr().out)["splits"]["train"]
        return {reason: cases["count"] for reason, cases in report["ambiguous"].items()}

    unusable = {"unusable colour profile": 1}
    assert counts("--data.loader.srgb=false") == {"colour profile other than sRGB": 2} | unusable
    assert counts() == unusable
    loader = LoaderOptions(srgb=False)
    data = CaptionedDataModule(tmp_path, image_size=32, batch_size=1, loader=loader)
    assert len(batches(data)) == 5  # And a run does not warn, as such files are everywhere.


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp"])
def test_captioned_images_are_converted_unless_told_not_to(kind, tmp_path):
    image = encode(Image.new("RGB", (64, 64), (200, 90, 40)), kind, icc_profile=BGR, quality=95)
    write_files(tmp_path, {f"a.{kind}": image, "a.txt": "a"})

    def color(data):
        return ((data.batch_at(0)["image"][0, :, 4, 4] + 1) * 127.5).tolist()

    def photos(**options):
        return CaptionedDataModule(
            tmp_path, image_size=8, batch_size=1, loader=LoaderOptions(**options)
        )

    for data in (photos(), photos(reduced_jpeg=True), MixedDataModule([photos()])):
        assert color(data) == pytest.approx([40, 90, 200], abs=4)
    for data in (photos(srgb=False), MixedDataModule([photos()], loader=LoaderOptions(srgb=False))):
        assert color(data) == pytest.approx([200, 90, 40], abs=4)


@pytest.mark.parametrize(
    "values",
    [
        np.float32(RAMP / 255),
        np.float32(RAMP),
        np.float32(RAMP) * 257,
        np.int32(RAMP),
        np.int32(RAMP) * 257,
        np.int32(RAMP) << 23,
        np.uint16(RAMP) * 257,
    ],
    ids=lambda values: f"{values.dtype} to {values.max():g}",
)
def test_a_deep_tiff_is_scaled(values):
    np.testing.assert_array_equal(decoded(encode(values, "TIFF")), np.dstack([RAMP] * 3))


@pytest.mark.parametrize(
    "values",
    [
        np.float32(RAMP / 100),
        np.float32(RAMP / 128 - 1),
        np.float32([[0, np.nan]]),
        np.float32([[0, np.inf]]),
        np.float32(RAMP / 255_000),
        np.int32(RAMP) + 45,
        np.int32(RAMP) - 100,
        np.int32(RAMP) << 10,
        np.int32(RAMP > 9),
        np.uint16(RAMP),
    ],
    ids=lambda values: f"{values.dtype} from {values.min():g} to {values.max():g}",
)
def test_values_that_would_come_out_black_or_clipped_are_a_bad_sample(values):
    with pytest.raises(BadSampleError, match="unknown range of values"):
        decoded(encode(values, "TIFF"))


@pytest.fixture(scope="module")
def wordy_png():
    text = PngImagePlugin.PngInfo()
    text.add_text("workflow", "node " * 2**19, zip=True)
    text.add_itxt("XML:com.adobe.xmp", "<history/>" * 2**18, zip=True)
    return encode(Image.fromarray(PIXELS).convert("RGBA"), pnginfo=text)


@every_family
def test_a_png_with_megabytes_of_metadata_loads(family, wordy_png, fresh):
    item = Item(wordy_png)
    assert contents(family.write(fresh(), [item])) == contents(family.write(fresh(), [Item()]))
    assert PngImagePlugin.MAX_TEXT_CHUNK == 2**20  # The process's own setting is back.
