"""Recorded stores open whole, and their samples are still the ones that were swept."""

import shutil
from pathlib import Path

import pytest
import torch

from lit_data import LitDataError
from tests.compatibility.stores import FOLDERS, STORES, WITH_PIXELS, draws_of, patterns, unpack_data
from tests.features.support import (
    Encoder,
    by_id,
    captioned,
    check_features,
    encoded_ids,
    passes,
    write,
)
from tests.features.test_signatures import darker_by
from tests.support import encode

WITHOUT_IMAGES = ["text_to_image", "super_resolution", "tar_captions", "captioned"]
UNCHECKED = "has rows of format 1, which cannot be checked"


@pytest.fixture(autouse=True)
def _in_a_copy(_in_the_folder, tmp_path, monkeypatch):
    unpack_data(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.filterwarnings("ignore:A step needs 2 records")  # One image is too wide to merge.
@pytest.mark.parametrize("version", FOLDERS)
@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in STORES] + [(name, {"load_images": False}) for name in WITHOUT_IMAGES],
)
def test_a_recorded_store_serves_every_sample_as_it_was_swept(version, name, options, caplog):
    data = STORES[name](features=FOLDERS[version] / name, **options)
    assert len(data.dataset("train")) == len(STORES[name]().dataset("train"))
    for batch in passes(data):
        torch.testing.assert_close(batch["draws"], draws_of(batch)["draws"])
    assert not data.skipped
    assert caplog.text.count(UNCHECKED) == (version == 1)


@pytest.mark.parametrize("version", FOLDERS)
@pytest.mark.parametrize("name", WITHOUT_IMAGES)
def test_and_stands_in_for_data_that_is_gone(version, name):
    count = len(STORES[name]().dataset("train"))
    for folder in ("lines", "tars", "shards"):
        shutil.rmtree(folder)
    assert (
        len(STORES[name](features=FOLDERS[version] / name, load_images=False).dataset("train"))
        == count
    )


@pytest.mark.parametrize("name", ["text_to_image", "tar_captions"])
def test_or_of_which_only_the_tables_are_left(name):
    count = len(STORES[name]().dataset("train"))
    for file in (*Path("lines").glob("*.png"), *Path("tars").glob("*.tar")):
        file.unlink()
    for folder in FOLDERS.values():
        data = STORES[name](features=folder / name, load_images=False)
        assert len(data.dataset("train")) == count


@pytest.mark.parametrize("names", [["whole"], ["images", "captions"], ["own"]])
def test_recorded_stamps_and_signatures_still_hold(names):
    make = WITH_PIXELS[names[0]][0]
    data = make(features=[FOLDERS[2] / name for name in names])
    assert len(check_features(passes(data, 8))) == 8
    assert not data.skipped


def test_and_still_tell_other_samples():
    with pytest.raises(LitDataError, match="are of other samples: `image`"):
        captioned("patterns/list.tsv", flip=True, features=FOLDERS[2] / "images").setup("fit")
    shutil.copy("patterns/0.bmp", "patterns/1.bmp")
    assert "1.bmp" not in by_id(passes(patterns(features=FOLDERS[2] / "images", batch_size=1)))


def test_a_store_of_format_1_takes_new_rows_which_are_checked(tmp_path, caplog):
    store, make = (
        shutil.copytree(FOLDERS[1] / "text_to_image", tmp_path / "f"),
        STORES["text_to_image"],
    )
    Path("lines/c.jsonl").write_text('{"image_path": "new.png", "h_div_w": 1.0, "text": "new"}')
    for shade in (0, 200):
        Path("lines/new.png").write_bytes(encode(torch.full((40, 40, 3), shade).byte().numpy()))
        assert len(make(features=store).dataset("train")) == 24
        caplog.clear()
        assert encoded_ids(write(make(), store, variants=2, model=Encoder(draws_of))) == {
            "c.jsonl:1"
        }
        assert caplog.text.count(UNCHECKED) == 1
        assert len(make(features=store).dataset("train")) == 25
    assert '"lit_data_format": 2' in (store / "train/settings.json").read_text()
    with pytest.raises(LitDataError, match=r"`transforms` was \[\] and is now"):
        make(features=store, transform=darker_by(9)).setup("fit")
