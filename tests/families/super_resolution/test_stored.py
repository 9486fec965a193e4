"""Text features and latents that were computed beforehand."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch

from lit_data import LitDataError
from tests.contract.training import Probe, fit
from tests.families.super_resolution.support import (
    column,
    fields_of,
    first_batch,
    from_lines,
    line,
    make_super_resolution,
    make_text_to_image,
    passes,
)

GOOD_LATENTS = {"scale_0": np.ones((1, 1)), "scale_1": np.ones((2, 2))}


def save(path, *unnamed, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, *unnamed, **arrays)


def test_features_are_those_of_the_caption_cut_or_padded(files):
    data = make_super_resolution(files, text_features=files.text_features, max_text_length=20)
    kinds = []
    for split, batches in (("train", passes(data, 4)), ("val", list(data.val_dataloader()))):
        names = ("sample_id", "caption", "text_features", "text_mask")
        for sample_id, caption, features, mask in zip(
            *(column(batches, n) for n in names), strict=True
        ):
            fields = fields_of(files, sample_id, split)
            kinds.append({fields["text"]: "short", fields["long_caption"]: "long"}[caption])
            name = fields["image_path"].replace(".jpg", f".{kinds[-1]}.npz")
            stored = torch.from_numpy(np.load(files.text_features / name)["t5_feat"][:20])
            assert (features.shape, features.dtype) == ((20, 8), torch.float16)
            assert mask.tolist() == [i < len(stored) for i in range(20)]
            assert torch.equal(features[mask], stored)
            assert not features[~mask].any()
    assert 10 <= kinds.count("short") <= 30
    assert kinds[-7:] == ["long"] * 7


@pytest.mark.parametrize("start", ["", "../", "/data/set/", "s3://bucket/set/"])
def test_equal_stems_in_different_folders_do_not_collide(tmp_path, start):
    for value, folder in enumerate("ab"):
        save(tmp_path / "latents" / folder / "x.1.npz", np.full((1, 1), value), np.zeros(4, int))
        save(tmp_path / "text" / folder / "x.1.long.npz", t5_feat=np.full((1, 3, 2), value))
    lines = [line(image_path=f"{start}{folder}/x.1.jpg") for folder in "ab"]
    stored = {"latents": tmp_path / "latents", "text_features": tmp_path / "text"}
    (batch,) = from_lines(tmp_path, lines, batch_size=2, **stored).val_dataloader()
    assert batch["latents"][0].flatten().tolist() == [0, 1]
    assert batch["text_features"][:, 2, 0].tolist() == [0, 1]


def test_latents_take_the_place_of_images_which_need_not_exist(own_files):
    shutil.rmtree(own_files.image_root / "images")
    data = make_text_to_image(own_files, latents=own_files.latents, num_workers=1)
    for batch in data.train_dataloader():
        assert "image" not in batch
        grids = [(2, h, w) for _, h, w in batch["scale_schedule"]]
        assert [tokens.shape for tokens in batch["latents"]] == grids
        name = fields_of(own_files, batch["sample_id"][1])["image_path"].replace(".jpg", ".npz")
        assert np.array_equal(batch["latents"][1][1], np.load(own_files.latents / name)["scale_1"])
    assert data.as_original(batch) == (batch["latents"], batch["caption"])
    assert np.array_equal(data.plot(batch).axes[0].images[0].get_array(), batch["latents"][1][0])


def test_a_stray_image_does_not_make_a_run_on_latents_look_for_the_others(own_files):
    shutil.rmtree(own_files.image_root / "images")
    (own_files.meta_folder / "preview.jpg").touch()
    data = make_text_to_image(own_files, latents=own_files.latents)
    assert data.summary()["train"].left_out == {"images and videos that no table lists": 1}


def test_latents_train_under_a_trainer(files):
    class OnTokens(Probe):
        def training_step(self, batch):
            self.log("tokens", 1.0, on_epoch=True)
            return super().training_step(batch | {"image": batch["latents"][-1] / 255})

    data = make_text_to_image(files, latents=files.latents)
    assert len(fit(data, {"max_epochs": 1}, model=OnTokens())[0].trained) == 12


@pytest.mark.parametrize(
    ("option", "arrays", "reason"),
    [
        ("latents", None, "missing file"),
        ("latents", {"scale_0": np.ones((1, 1))}, "wrong scales"),
        ("latents", GOOD_LATENTS | {"scale_2": np.ones((4, 4))}, "wrong scales"),
        ("latents", GOOD_LATENTS | {"scale_1": np.ones((3, 2))}, "wrong scales"),
        ("text_features", {"features": np.ones((3, 2))}, "missing array"),
        ("text_features", {"t5_feat": np.ones(3)}, "wrong array shape"),
        ("text_features", {"t5_feat": np.array([{}])}, "damaged npz file"),
        ("text_features", {"t5_feat": np.array([["a"]])}, "damaged npz file"),
    ],
)
def test_a_bad_file_is_a_named_and_counted_sample(tmp_path, option, arrays, reason, caplog):
    suffix = ".npz" if option == "latents" else ".long.npz"
    save(tmp_path / f"stored/a{suffix}", t5_feat=np.ones((3, 2)), **GOOD_LATENTS)
    if arrays:
        save(tmp_path / f"stored/b{suffix}", **arrays)
    data = from_lines(tmp_path, [line(), line(image_path="b.png")], **{option: tmp_path / "stored"})
    shutil.copy(tmp_path / "a.png", tmp_path / "b.png")
    assert column(data.val_dataloader(), "sample_id") == ["meta.jsonl:1"]
    assert data.skipped == {reason: 1}
    assert f"meta.jsonl:2: {tmp_path}/stored/b{suffix}" in caplog.text


@pytest.mark.parametrize("option", ["latents", "text_features"])
def test_a_wrong_folder_fails_at_setup_with_the_path_tried(files, option, tmp_path):
    with pytest.raises(
        LitDataError, match=rf"{tmp_path}/images/train/\d+\..*npz. Check `{option}`"
    ):
        first_batch(make_text_to_image(files, **{option: tmp_path}))


@pytest.mark.parametrize(("kind", "probability"), [("long", 0), ("short", 1)])
def test_setup_asks_for_the_features_that_can_be_drawn_and_no_others(tmp_path, kind, probability):
    save(tmp_path / f"text/a.{kind}.npz", t5_feat=np.ones((3, 2)))
    make = partial(from_lines, tmp_path, [line(text="short")], text_features=tmp_path / "text")
    assert first_batch(make(short_caption_probability=probability))["caption"] == [kind]
    with pytest.raises(LitDataError, match=r"None of the 1 files .*/text/a\.\w+\.npz"):
        first_batch(make())
