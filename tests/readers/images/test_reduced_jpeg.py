import io
import json

import numpy as np
import pytest
from PIL import ExifTags, Image

from lit_data import (
    LoaderOptions,
    RegionDistillDataModule,
    TarCaptionDataModule,
    TextToImageDataModule,
)
from lit_data.errors import BadSampleError
from lit_data.readers.images.decode import decode_image, decode_reduced
from lit_data.storage.files import Blob
from lit_data.transforms.geometry import resize
from lit_data.writers import write_tar, write_tsv


def photo(height, width, orientation=1, mode="RGB", format="JPEG"):
    blotches = np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8)
    image = Image.fromarray(blotches).resize((width, height)).convert(mode)
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    image.save(file, format, exif=exif)
    return file.getvalue()


@pytest.mark.parametrize(
    ("at_least", "expected"),
    [
        ((10, 10), (51, 101)),
        ((51, 10), (101, 201)),
        ((10, 400), (201, 401)),
        ((201, 9), (401, 801)),
    ],
)
def test_a_jpeg_is_reduced_as_far_as_leaves_enough(at_least, expected):
    assert decode_reduced(Blob(photo(401, 801), "a.jpg"), at_least).shape == (*expected, 3)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_reduced_jpeg_shows_the_upright_image(orientation):
    data = photo(400, 800, orientation)
    whole = decode_image(Blob(data, "a.jpg"), upright=True)
    quarter = whole.shape[0] // 4, whole.shape[1] // 4
    reduced = decode_reduced(Blob(data, "a.jpg"), quarter, size=whole.shape[:2])
    assert np.abs(reduced.astype(int) - resize(whole, quarter, "bilinear")).mean() < 2


@pytest.mark.parametrize("form", [{"mode": "CMYK"}, {"format": "PNG"}])
def test_other_images_come_whole(form):
    data = photo(80, 120, **form)
    assert np.array_equal(decode_reduced(Blob(data, "a"), (8, 8)), decode_image(Blob(data, "a")))


def test_faults_are_found_as_in_a_whole_decode():
    data = photo(400, 800)
    with pytest.raises(BadSampleError, match="damaged image"):
        decode_reduced(Blob(data[: len(data) // 2], "a.jpg"), (8, 8))
    with pytest.raises(BadSampleError, match="800 x 400, but should be 100 x 50"):
        decode_reduced(Blob(data, "a.jpg"), (8, 8), size=(50, 100))
    with pytest.raises(BadSampleError, match="too large"):
        decode_reduced(Blob(data, "a.jpg", max_pixels=10_000), (8, 8))


def text_to_image(folder, **common):
    (folder / "a.jsonl").write_text(json.dumps({"image_path": "a.jpg", "text": "a"}))
    return TextToImageDataModule(folder / "a.jsonl", resolution="0.06M", **common)


def tar_captions(folder, **common):
    write_tar(folder / "a.tar", {"a.jpg": (folder / "a.jpg").read_bytes()}.items())
    table = write_tsv(folder / "a.tsv", [{"tar": "a.tar", "file": "a.jpg", "caption": "a"}])
    return TarCaptionDataModule(table, **common)


def region_captions(folder, **common):
    image = {"id": 1, "file_name": "a.jpg", "height": 1200, "width": 1600, "captions": ["a"]}
    (folder / "a.json").write_text(json.dumps({"images": [image]}))
    return RegionDistillDataModule(folder / "a.json", folder, mode="caption", **common)


@pytest.mark.parametrize("make", [text_to_image, tar_captions, region_captions])
def test_the_option_changes_batches_only_slightly(tmp_path, make):
    (tmp_path / "a.jpg").write_bytes(photo(1200, 1600))

    def image(reduced_jpeg):
        loader = LoaderOptions(uint8=True, reduced_jpeg=reduced_jpeg)
        return next(iter(make(tmp_path, batch_size=1, loader=loader).train_dataloader()))["image"]

    assert 0 < (image(True).float() - image(False)).abs().mean() < 2


def test_rounding_does_not_move_an_image_out_of_its_bucket(tmp_path):
    # This is nearest to the bucket 1.0; at a quarter, 292 / 259 is nearer to 1.25.
    (tmp_path / "a.jpg").write_bytes(photo(1165, 1036))
    loader = LoaderOptions(reduced_jpeg=True, on_error="raise")
    (batch,) = text_to_image(tmp_path, batch_size=1, loader=loader).train_dataloader()
    assert batch["bucket"] == 1
