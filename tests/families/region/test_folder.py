"""Grid mode on a plain folder."""

import json

import pytest
from PIL import Image

from lit_data import LitDataError, RegionDistillDataModule
from tests.support import digest, encode, noise

SIZES = {"image_size": 32, "crop_size": 16, "batch_size": 2}


def test_a_folder_gives_the_batches_of_a_file_that_lists_it(tmp_path):
    names = ["a.png", "b.png", "deep/c.png", "deep/d.png"]
    (tmp_path / "photos/deep").mkdir(parents=True)
    for n, name in enumerate(names):
        (tmp_path / "photos" / name).write_bytes(encode(noise(40, 50, n)))
    (tmp_path / "photos/notes.txt").touch()
    (tmp_path / "a.json").write_text(
        json.dumps({"images": [{"id": n, "file_name": n} for n in names]})
    )
    data = RegionDistillDataModule(tmp_path / "photos", **SIZES)
    listed = RegionDistillDataModule(tmp_path / "a.json", tmp_path / "photos", **SIZES)
    assert digest(list(data.train_dataloader())) == digest(list(listed.train_dataloader()))
    assert data.summary()["train"].left_out == {"files of other kinds": 1}
    assert data.plot(data.batch_at()).axes

    (tmp_path / "photos/deep/d.png").unlink()
    assert len(RegionDistillDataModule(tmp_path / "photos", **SIZES).dataset("train")) == 3


def test_a_photo_comes_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    (tmp_path / "a.jpg").write_bytes(encode(noise(20, 40), "JPEG", exif=exif))
    boxes = RegionDistillDataModule(tmp_path, max_split=1, **SIZES).batch_at()["boxes"]
    assert boxes[0, 0].tolist() == [0, 0, 0.5, 1]


def test_all_else_needs_an_image_root(tmp_path):
    with pytest.raises(LitDataError, match="'proposal' mode needs an annotation file"):
        RegionDistillDataModule(tmp_path, mode="proposal")
    with pytest.raises(LitDataError, match=r"a\.json is no folder.*`image_root`"):
        RegionDistillDataModule(tmp_path / "a.json").setup("fit")
