"""Whole samples: their fields, the plain oracle, backgrounds, and files as people have them."""

import io
import json
import shutil
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from benchmarks.baselines.subject import PlainSubjects
from lit_data import LitDataError, LitDataWarning, LoaderOptions, SubjectFilter
from lit_data.testing.subject import write_subject_data
from tests.families.subject.support import (
    BOX,
    HIGH,
    LOW,
    first_batch,
    ids_with,
    keys_of,
    make_subject,
    members,
    one_sample,
    pinned_batch,
    records_by_key,
)
from tests.support import assert_same_pixels, digest, digests, encode, noise


@pytest.mark.parametrize(
    ("place", "pick", "with_backgrounds"), [(LOW, min, False), (HIGH, max, True)]
)
def test_samples_are_the_plain_ways(files, place, pick, with_backgrounds):
    backgrounds = files.backgrounds if with_backgrounds else None
    data = make_subject(files.shards, image_size=96, backgrounds=backgrounds)
    plain = PlainSubjects(files.shards, backgrounds, 96, 32, pick, augment=lambda image: image)
    records = records_by_key(data.dataset("train"))
    expected = {key: plain.load(key) for key in plain.keys}
    assert [key for key in expected if expected[key]] == list(records) == files.accepted
    for key, record in records.items():
        choices = {"place": place, "background": place[0], "background_crop": place, "crop": place}
        ours, theirs = pinned_batch(data, record, **choices), expected[key]
        assert ours["prompt"] == [theirs["prompt"]]
        assert torch.equal(ours["segmentation"][0] / 255, theirs["segmentation"])
        for name in ("tokens", "subject_masks", "subject_boxes", "subject_valid"):
            assert (ours[name][0] == theirs[name]).all(), name
        assert torch.equal(ours["subject_token_mask"][0], theirs["subject_token_mask"])
        assert_same_pixels(ours["image"][0] * 255, theirs["image"] * 255)
        levels = [data.layout.to_levels(each, "subject_images") for each in (ours, theirs)]
        assert_same_pixels(levels[0][0], levels[1])


def test_the_fields_of_a_batch(files):
    batch = first_batch(make_subject(files.shards, image_size=72, max_subjects=3, batch_size=24))
    forms = {k: (tuple(v.shape[1:]), v.dtype) for k, v in batch.items() if torch.is_tensor(v)}
    assert forms == {
        "image": ((3, 72, 72), torch.float32),
        "tokens": ((77,), torch.int64),
        "segmentation": ((1, 72, 72), torch.int32),
        "subject_images": ((3, 3, 32, 32), torch.float32),
        "subject_masks": ((3, 72, 72), torch.bool),
        "subject_boxes": ((3, 4), torch.float32),
        "subject_valid": ((3,), torch.bool),
        "subject_token_index": ((3,), torch.int64),
        "subject_token_mask": ((77,), torch.bool),
    }
    valid = batch["subject_valid"]
    assert valid.sum(1).tolist() == [len(labels) for labels in batch["subject_labels"]]
    assert set(valid.sum(1).tolist()) == {1, 2}
    for name in ("subject_images", "subject_masks", "subject_boxes", "subject_token_index"):
        assert not batch[name][~valid].any()
    assert (batch["tokens"].gather(1, batch["subject_token_index"])[valid] == 48136).all()
    assert 0.75 < batch["subject_boxes"].max() < 1
    assert first_batch(make_subject(files.shards, max_subjects=1))["subject_valid"].all()


@pytest.mark.parametrize("style", ["detector", "coco"])
def test_the_drawn_data_says_what_is_accepted(tmp_path, style):
    files = write_subject_data(tmp_path, shards=2, accepted=9, rejected=3, style=style, seed=1)
    data = make_subject(files.shards)
    assert sorted(keys_of(data.train_dataloader())) == files.accepted
    assert data.summary()["train"].left_out == {"too white": len(files.rejected)}


def test_what_is_random_and_what_switches_it_off(tmp_path):
    def variety(field, **arguments):
        loader = one_sample(tmp_path, members(), **arguments).train_dataloader()
        return len({digest(batch[field]) for _ in range(6) for batch in loader})

    assert variety("image") > 1
    assert variety("image", center_crop=True) == 1
    assert variety("subject_images", center_crop=True) == 6
    assert variety("subject_images", center_crop=True, augment=False) == 1


def test_evaluation_is_unaugmented_whatever_the_seed(files):
    def evaluated(**arguments):
        data = make_subject(files.shards / "*0.tar", splits=(0, 1, 0), **arguments)
        return digests(data.val_dataloader())

    assert evaluated() == evaluated(augment=False, seed=1)
    backgrounds = {"backgrounds": files.backgrounds}
    assert evaluated() != evaluated(**backgrounds) == evaluated(seed=1, **backgrounds)


def test_a_box_on_the_limit_is_served_at_every_offset(tmp_path):
    def area(place):
        box = pinned_batch(lenient, 0, place=(0, place))["subject_boxes"][0, 0] * 25
        return round(float((box[2] - box[0]) * (box[3] - box[1])))

    lenient = one_sample(tmp_path, members(), image_size=25, filter={"min_cropped_area": 0})
    assert min(area(place / 20) for place in range(20)) < area(0.5)
    limits = SubjectFilter(min_cropped_area=area(0.5) - 1)
    data = one_sample(tmp_path, members(), image_size=25, filter=limits)
    assert all(pinned_batch(data, 0, place=(0, p / 20))["subject_valid"][0, 0] for p in range(20))


def test_grey_rgba_stray_and_damaged_backgrounds(files, tmp_path, caplog):
    (tmp_path / "more").mkdir()
    (tmp_path / "grey.JPG").write_bytes(encode(np.full((50, 90), 77, np.uint8), "JPEG"))
    (tmp_path / "more/rgba.png").write_bytes(encode(Image.new("RGBA", (1, 900), (9, 99, 199, 255))))
    for name in ("notes.txt", "._grey.JPG", "Thumbs.db", "error.jpg"):
        (tmp_path / name).write_text("<html>")
    (tmp_path / "link.jpg").symlink_to("nowhere")
    data = make_subject(files.shards, backgrounds=tmp_path, augment=False, batch_size=24)
    batch = first_batch(data)
    images = data.layout.to_levels(batch, "subject_images")[batch["subject_valid"].numpy()]
    commonest = {tuple(np.median(image, axis=(0, 1))) for image in images}
    assert commonest == {(77, 77, 77), (9, 99, 199)}
    assert sorted(keys_of([batch])) == files.accepted
    assert [caplog.text.count(name) for name in ("error.jpg", "link.jpg", "notes")] == [1, 1, 0]

    strict = LoaderOptions(on_error="raise")
    with pytest.raises(LitDataError, match=r"(error|link)\.jpg"):
        list(make_subject(files.shards, backgrounds=tmp_path, loader=strict).train_dataloader())


def test_a_folder_without_usable_backgrounds(files, tmp_path):
    with pytest.raises(LitDataError, match="holds no images"):
        make_subject(files.shards, backgrounds=tmp_path).setup("fit")
    (tmp_path / "a.jpg").touch()
    with pytest.raises(LitDataError, match=r"None of the 1 backgrounds.*a\.jpg"):
        first_batch(make_subject(files.shards, backgrounds=tmp_path))


def test_cached_backgrounds_change_nothing_and_follow_their_files(files, tmp_path):
    def epoch(**options):
        loader = LoaderOptions(cache_dir=tmp_path / "cache", **options)
        data = make_subject(files.shards / "*0.tar", backgrounds=folder, loader=loader)
        return digests(data.train_dataloader()), len([*tmp_path.glob("cache/pixels/*/*/*")])

    folder = shutil.copytree(files.backgrounds, tmp_path / "backgrounds")
    uncached, count = epoch(pixel_cache=False)
    assert count == 0
    assert epoch() == epoch() == (uncached, 4)  # In one pass, only the backgrounds repeat.
    (folder / "0.jpg").write_bytes(encode(noise(40, 50), "JPEG"))
    assert epoch()[0] == epoch(pixel_cache=False)[0] != uncached


@pytest.mark.parametrize("extension", ["JPG", "jpeg", "webp", "bmp", "tiff"])
def test_other_image_types(tmp_path, extension):
    image = noise(80, 100) // 2
    kind = {"JPG": "PNG", "jpeg": "PNG"}.get(extension, extension)
    sample = members(jpg=None, **{extension: encode(image, kind, lossless=True)})
    data = one_sample(tmp_path, sample, image_size=80, center_crop=True)
    assert (data.layout.to_levels(first_batch(data), "image")[0] == image[:, 10:90]).all()


@pytest.mark.parametrize("stored_sideways", [False, True])
def test_exif_turns_the_image_only_to_match_its_mask(tmp_path, stored_sideways):
    exif, image = Image.Exif(), noise(80, 100) // 2
    exif[ExifTags.Base.Orientation] = 6
    stored = np.rot90(image) if stored_sideways else image
    sample = members(jpg=encode(stored, exif=exif))
    data = one_sample(tmp_path, sample, image_size=80, center_crop=True)
    with nullcontext() if stored_sideways else pytest.warns(LitDataWarning, match="turned by"):
        assert (data.layout.to_levels(first_batch(data), "image")[0] == image[:, 10:90]).all()


def test_ids_of_16_bits_are_kept(tmp_path):
    sample = members(png=encode(ids_with(BOX, dtype=np.uint16) * 40000))
    batch = first_batch(one_sample(tmp_path, sample))
    assert batch["segmentation"].unique().tolist() == [0, 40000]
    assert batch["subject_masks"][0, 0].sum() > 800


def test_plot_keeps_captions_as_text(tmp_path):
    content = json.dumps({"bboxes": [BOX], "cat_names": ["$_$"]}).encode()
    sample = members(caption="a $\\nonsense{$ \x1b[2J", json=content)
    data = one_sample(tmp_path, sample, loader=LoaderOptions(uint8=True))
    figure = data.plot(first_batch(data))
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    titles = [panel.get_title() for panel in figure.axes]
    assert titles[0].startswith("a $\\nonsense{$ \\x1b[2J, the $_$ is sks")
    assert titles[1] == "one.tar/a"
    assert titles[2].startswith("$_$, token ")
