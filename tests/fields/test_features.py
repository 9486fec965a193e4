"""Stored features follow the files of the fields that their model was given."""

import shutil

import pytest
import torch

from lit_data import LitDataError
from tests.features.support import AUGMENTED, Encoder, encoded_ids, passes, write
from tests.fields.support import KINDS, SOURCES, members, paired_folders
from tests.support import encode, noise

FIELDS = {"control": "image", "ids": "ids", "mask": {"kind": "mask", "optional": True}}


def samples(count=6):
    def files(n):
        maps = {"ids": noise(40, 40, n)[..., 0] // 64} | (
            {"mask": noise(40, 40, n)[..., 1]} if n % 2 else {}
        )
        return {"image": noise(40, 40, n), "control": noise(40, 40, 50 + n)} | maps

    return [{name: encode(each) for name, each in files(n).items()} for n in range(count)]


def of_fields(batch):
    return {f"{name}_latents": batch[name].flatten(1)[:, ::5] for name in FIELDS if name in batch}


def sweep(data, folder, **options):
    return write(data, folder, model=Encoder(of_fields), **options)


@pytest.mark.parametrize("source", KINDS)
def test_features_are_of_the_very_fields_that_training_sees(tmp_path, source):
    written = SOURCES[source](tmp_path / "data", samples())
    sweep(written.open(FIELDS, **AUGMENTED), tmp_path / "store", variants=2)
    options = {"features": tmp_path / "store", **AUGMENTED}
    batches = passes(written.open(FIELDS, **options), 2)
    for batch in batches:
        assert all(torch.equal(batch[name], own) for name, own in of_fields(batch).items())
    shutil.rmtree(tmp_path / "data")
    alone = passes(written.open(FIELDS, load_images=False, **options), 2)
    assert len(alone) == len(batches) == 6
    for ours, theirs in zip(alone, batches, strict=True):
        assert ours.keys() == theirs.keys() - {"image", *FIELDS}
        assert all(torch.equal(ours[name], theirs[name]) for name in ("mask_valid", "ids_latents"))


@pytest.mark.parametrize("load_images", [True, False])
@pytest.mark.parametrize("source", KINDS)
def test_an_edited_a_new_and_a_deleted_file_make_their_features_stale(
    tmp_path, source, load_images
):
    edited = samples(12)
    sweep(SOURCES[source](tmp_path / "data", edited).open(FIELDS), store := tmp_path / "store")
    edited[0]["mask"] = edited[1].pop("mask")
    edited[2]["control"] = edited[3]["control"]
    shutil.rmtree(tmp_path / "data")
    written = SOURCES[source](tmp_path / "data", edited)
    options = {"features": store, "load_images": load_images, "batch_size": 1}
    batches = passes(written.open(FIELDS, **options))
    assert sorted(int(batch["caption"][0]) for batch in batches) == list(range(3, 12))
    assert len(encoded_ids(sweep(written.open(FIELDS), store))) == 3


def test_a_store_of_the_images_alone_outlasts_any_change_of_fields(tmp_path):
    written, store = paired_folders(tmp_path / "data", samples()), tmp_path / "store"
    encoder = Encoder(lambda batch: {"latents": batch["image"][:, :, 0, 0]})
    write(written.open(FIELDS), store, model=encoder, fields=["image"])
    (tmp_path / "data/control/0.png").write_bytes(samples()[1]["control"])
    for fields in (FIELDS, {"control": "reference"}, {}):
        assert len(passes(written.open(fields, features=store))) == 3


def test_another_kind_refuses_the_store_and_another_member_makes_it_stale(tmp_path):
    written, store = members(tmp_path / "data", samples()), tmp_path / "store"
    sweep(written.open({"control": "image"}), store)
    with pytest.raises(LitDataError, match=r"`fields.control` was \['image'.*'reference'"):
        written.open({"control": "reference"}, features=store).setup("fit")
    other = written._replace(column="ids.png")
    for load_images in (True, False):
        with pytest.raises(LitDataError, match=r"stale|changed"):
            other.open({"control": "image"}, features=store, load_images=load_images).setup("fit")
