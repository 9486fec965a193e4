"""Where the original loader is wrong. Evaluation under DDP is in the contract suite."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from lit_data import RegionDistillDataModule
from tests.families.region.support import edit_json, first_batch, make_region, one_image
from tests.support import encode, noise


def valid_boxes(batch, longer_side=100):
    return sorted((batch["boxes"][batch["box_valid"]] * longer_side).round().tolist())


def first_validation(files, **arguments):
    return next(iter(make_region(files, batch_size=1, **arguments).val_dataloader()))


def edit_first_segments(files, change):
    edit_json(
        files.val_annotations, lambda content: change(content["annotations"][0]["segments_info"])
    )


@pytest.mark.parametrize(("max_boxes", "count"), [(3, 3), (20, 20), (30, 25)])
def test_proposals_are_filtered_before_they_are_cut(tmp_path, max_boxes, count):
    boxes = [[n, 0, 2, 2] for n in range(40)] + [[n, 10, 20, 20] for n in range(25)]
    batch = first_batch(one_image(tmp_path, boxes, mode="proposal", max_boxes=max_boxes))
    assert batch["box_valid"][0].tolist() == [True] * count + [False] * (max_boxes - count)
    assert {box[1] for box in valid_boxes(batch)} == {10}


@pytest.mark.parametrize("sizes_known", [True, False])
@pytest.mark.parametrize("mode", ["proposal", "region_clip"])
def test_thin_and_outside_boxes_are_clipped_or_dropped(tmp_path, mode, sizes_known):
    boxes = [[50, 0, 0.2, 80], [90, 70, 50, 50], [-10, -10, 30, 30], [200, 0, 20, 20]]
    data = one_image(tmp_path, boxes, mode=mode, min_box_size=1)
    if not sizes_known:
        edit_json(tmp_path / "one.json", lambda c: c["images"][0].update(width=None, height=None))
    batch = first_batch(data)
    assert valid_boxes(batch) == [[0, 0, 20, 20], [50, 0, 50, 80], [90, 70, 100, 80]]
    assert batch["boxes"].max() <= 1
    if mode == "proposal":
        assert all(crop.std(dim=(1, 2)).min() > 0 for crop in batch["crops"][0, :3])


@pytest.mark.parametrize(("mode", "kind"), [("CMYK", "JPEG"), ("P", "PNG")])
def test_padding_is_black_whatever_the_colour_mode(tmp_path, mode, kind):
    image = Image.new("RGB", (100, 50), (250, 0, 0)).convert(mode, palette=Image.Palette.ADAPTIVE)
    data = one_image(tmp_path, image=encode(image, kind), size=(50, 100))
    levels = data.layout.to_levels(first_batch(data), "image")[0]
    assert not levels[24:].any()
    assert levels[:24, :, 0].min() > 240


def test_a_small_segment_gets_its_best_covered_cell(own_files):
    path = own_files.val_segment_root / "000000000013.png"
    colors = np.array(Image.open(path))
    colors[24:28, 52:58] = (9, 0, 0)  # 160 x 120 pixels on 6 x 4 cells: between all their taps.
    Image.fromarray(colors).save(path)
    edit_first_segments(
        own_files, lambda s: s.insert(0, {"id": 9, "category_id": 1, "bbox": [52, 24, 6, 4]})
    )
    batch = first_validation(own_files, min_box_size=1)
    assert batch["masks"][0, 0].nonzero().tolist() == [[0, 2]]


@pytest.mark.parametrize("category", [7, 1], ids=["stuff", "thing"])
def test_a_segment_missing_from_the_png_is_left_out(own_files, category, caplog):
    before = first_validation(own_files)
    missing = {"id": 9, "category_id": category, "bbox": [0, 0, 50, 50]}
    edit_first_segments(own_files, lambda segments: segments.insert(0, missing))
    after = first_validation(own_files)
    assert torch.equal(after["crops"][after["box_valid"]], before["crops"][before["box_valid"]])
    assert "segment 9, which has no pixel in" in caplog.text


def test_validation_honours_the_size_options(files):
    def areas(**limits):
        batches = make_region(files, **limits).val_dataloader()
        return [area for batch in batches for area in batch["areas"][batch["box_valid"]].tolist()]

    limited = areas(min_box_size=40, max_box_size=90)
    assert limited == [area for area in areas() if 40**2 <= area <= 90**2]
    assert 0 < len(limited) < len(areas())


def test_validation_keeps_the_first_hundred_segments(own_files):
    path = own_files.val_segment_root / "000000000013.png"
    ids = np.arange(1, 121, dtype=np.uint8).repeat(160).reshape(120, 160)
    Image.fromarray(np.dstack([ids, 0 * ids, 0 * ids])).save(path)
    rows = [{"id": n + 1, "category_id": 1, "bbox": [0, n, 160, 1]} for n in range(120)]
    edit_first_segments(own_files, lambda segments: segments.__setitem__(slice(None), rows))
    assert (first_validation(own_files)["boxes"][0, :, 1] * 160).round().tolist() == list(
        range(100)
    )
    assert make_region(own_files).summary()["val"].left_out == {
        "segments past an image's first 100": 20
    }


@pytest.mark.parametrize("mode", ["grid", "proposal"])
def test_no_teacher_is_needed(files, mode):
    data = make_region(files, mode=mode, teacher=None)
    assert data.as_original(first_batch(data))[3].shape == (4, 0)


def test_a_llava_file_works(tmp_path):
    (tmp_path / "a.png").write_bytes(encode(noise(30, 40)))
    (tmp_path / "mix.json").write_text(
        json.dumps([{"id": "text only"}, {"id": "a", "image": "a.png"}])
    )
    data = RegionDistillDataModule(tmp_path / "mix.json", tmp_path, batch_size=1, image_size=32)
    assert first_batch(data)["image_id"] == ["a"]
    assert data.summary()["train"].left_out == {"rows without an image": 1}


def test_stock_captions_work_with_pycocotools_too(own_files):
    edit_json(own_files.captions, lambda content: content.update(categories=[]))
    data = make_region(own_files, mode="caption")
    assert len(first_batch(data)["caption"]) == 4
    assert len(data.coco.anns) == 24
