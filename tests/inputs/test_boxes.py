"""COCO files that were merged, or exported by other tools."""

import json

import numpy as np
import pytest

from lit_data import LitDataError, LitDataWarning
from lit_data.readers.coco import CocoIndex
from lit_data.storage.files import Storage
from tests.inputs.families import REGION, REGION_CAPTIONS, batches, contents, items

ITEMS = items("a", "b", "c")


def edited(folder, edit, family=REGION):
    content = REGION.content(ITEMS)
    edit(content)
    return family.write(folder, ITEMS, {"coco.json": json.dumps(content)})


def boxes_of(folder, **annotation):
    edited(folder, lambda content: content["annotations"][0].update(annotation))
    return CocoIndex(Storage(), str(folder / "coco.json")).boxes(0)


def merge_a_and_b(content):
    content["images"][1]["id"] = content["annotations"][1]["image_id"] = 0


def test_no_image_gets_the_boxes_of_another_with_its_id(tmp_path):
    data = edited(tmp_path, merge_a_and_b, REGION.with_options(mode="region_clip"))
    with pytest.warns(LitDataWarning, match="coco.json gives the id 0 to several images"):
        assert [batch["sample_id"] for batch in batches(data)] == [["c.jpg"]]
    assert data.summary()["train"].left_out["annotations of an id that several images have"] == 2


def test_images_of_one_id_and_name_may_differ_in_size(tmp_path):
    data = edited(tmp_path, lambda c: c["images"].append(c["images"][0] | {"width": 40}))
    with pytest.warns(LitDataWarning, match="gives the id 0 to several images"):
        data.setup("fit")


def test_an_image_that_is_listed_twice_keeps_its_boxes(fresh):
    twice = edited(fresh(), lambda content: content["images"].append(content["images"][0]))
    assert contents(twice) == contents(REGION.write(fresh(), ITEMS))


def test_two_categories_of_one_id_are_warned_of(tmp_path):
    data = edited(tmp_path, lambda content: content["categories"].append({"id": 1, "name": "cat"}))
    with pytest.warns(LitDataWarning, match=r"one id to the categories \['a dog', 'cat'\]"):
        data.setup("fit")


def as_fractions(count):
    def edit(content):
        for annotation in content["annotations"][:count]:
            annotation["bbox"] = [0.5, 0.5, 0.3, 1.0]

    return edit


def test_boxes_in_fractions(fresh):
    with pytest.raises(LitDataError, match=r"coco.json has boxes in 0\.\.1 .* \(3 of 3\)"):
        edited(fresh(), as_fractions(3)).setup("fit")
    with pytest.warns(LitDataWarning, match=r"\(1 of 3\).*They are left out"):
        edited(fresh(), as_fractions(1)).setup("fit")
    assert len(batches(edited(fresh(), as_fractions(3), REGION.with_options(mode="grid")))) == 3


@pytest.mark.parametrize(
    ("attributes", "box"),
    [
        ({"rotation": 90.0}, [45, 5, 10, 40]),
        ({"rotation": "270"}, [45, 5, 10, 40]),
        ({"rotation": 45}, [32.32, 7.32, 35.36, 35.36]),
        ({"rotation": 180}, [30, 20, 40, 10]),
        ({"rotation": 0, "occluded": False}, [30, 20, 40, 10]),
        (["shiny"], [30, 20, 40, 10]),
    ],
)
def test_a_rotated_box_gives_the_box_that_encloses_it(attributes, box, tmp_path):
    found = boxes_of(tmp_path, bbox=[30, 20, 40, 10], attributes=attributes)
    assert found == pytest.approx(np.array([box]), abs=0.01)


@pytest.mark.parametrize("rotation", ["n/a", "inf", "nan", [90]])
def test_a_box_with_an_unreadable_rotation_is_left_out(rotation, tmp_path):
    assert not len(boxes_of(tmp_path, attributes={"rotation": rotation}))


def test_an_annotation_with_a_caption_and_a_box_gives_both(fresh):
    def describe(content):
        for annotation in content["annotations"]:
            annotation["caption"] = "a red patch"

    assert contents(edited(fresh(), describe)) == contents(REGION.write(fresh(), ITEMS))
    assert batches(edited(fresh(), describe, REGION_CAPTIONS))[0]["caption"] == ["a red patch"]
