"""Agreement with the original loader's outputs on real photos."""

import json

import h5py
import numpy as np
import pytest

from lit_data import LoaderOptions, RegionDistillDataModule
from lit_data.families.region.regions import grid_shapes
from tests.support import assert_same_pixels, batch_of_one

pytestmark = pytest.mark.filterwarnings("ignore:.*They are left out")

ARGUMENTS = {
    "det_image_size": "image_size",
    "downsample_factor": "patch_size",
    "use_vfm": "teacher",
    "min_size": "min_box_size",
    "max_size": "max_box_size",
}
SINGLE_IMAGE_CASES = [
    "caption",
    "dift_grid",
    "dift_proposal",
    "grid_1x1_no_teacher",
    "grid_2x3",
    "grid_3x2_crop_scale",
    "grid_6x6_truncated",
    "grid_knn",
    "grid_llava",
    "grid_precompute_knn",
    "grid_sd_dino",
    "panoptic_142238",
    "panoptic_439180",
    "proposal_landscape",
    "proposal_many_and_tiny_boxes",
    "proposal_no_annotations",
    "proposal_portrait",
    "proposal_size_limits",
    "region_clip",
]
WHOLE_SET_CASES = [
    "caption_all_tokens",
    "panoptic_all_masks_560",
    "proposal_all_boxes",
    "region_clip_all_boxes",
]
# Between them these have every image field, and both shapes of photo.
ON_DEVICE_CASES = ["caption", "grid_knn", "grid_sd_dino", "panoptic_142238", "proposal_portrait"]


class PinnedDraws:
    """Stands in for the generator: shuffles nothing, and picks the given grid or the first item."""

    def __init__(self, case):
        grid = case["pinned"].get("grid_rows_columns")
        self.picks = [grid_shapes(6).index(tuple(grid))] if grid else []

    def permutation(self, count):
        return np.arange(count)

    def integers(self, low, high=None):
        return self.picks.pop() if self.picks else 0 if high is None else low


@pytest.fixture(scope="module")
def catalogue(reference):
    return json.loads((reference / "expected/region/cases.json").read_text())


def data_for(case, reference, folder, on_device=False):
    inputs, options = case["inputs"], dict(case["options"])
    options.pop("precompute_knn", None)
    arguments = {
        ARGUMENTS.get(name, name): None if value == "" else value for name, value in options.items()
    }
    annotations = reference / inputs.get("annotations", "")
    if "annotations_json_content" in inputs:
        annotations = folder / "annotations.json"
        annotations.write_text(json.dumps(inputs["annotations_json_content"]))
    if "knn_json_content" in inputs:
        arguments["neighbors"] = folder / "neighbors.json"
        arguments["neighbors"].write_text(json.dumps(inputs["knn_json_content"]))
    if "hdf5_content" in inputs:
        arguments["attention_cache"] = folder / "attention.h5"
        with h5py.File(arguments["attention_cache"], "w") as file:
            file["000000079841.jpg"] = np.arange(1296, dtype=np.float16).reshape(36, 36)
    if case["mode"] == "panoptic":
        arguments["val_annotations"] = annotations
        arguments["val_segment_root"] = reference / inputs["segm_root"]
    else:
        arguments["mode"] = case["mode"].removeprefix("dift_")
    root, loader = reference / inputs["image_root"], LoaderOptions(device_transforms=on_device)
    return RegionDistillDataModule(annotations, root, loader=loader, **arguments)


def our_items(data, case, image_id):
    """One image's items, named as the original's."""
    dataset = data.dataset("val" if case["mode"] == "panoptic" else "train")
    name = f"{image_id:012}.jpg"
    record = [dataset.sample_id(r) for r in range(len(dataset))].index(name)
    batch = batch_of_one(data, dataset.describe(record, PinnedDraws(case)) | {"sample_id": name})
    with_image_id = case["options"].get("precompute_knn", False)
    items = data.as_original(batch, with_image_id=with_image_id)
    return {name: item[0] for name, item in zip(case["item_order"], items, strict=True)}


def compare(case, ours, theirs, scales):
    ours = {name: item.numpy() for name, item in ours.items() if name != "file_name"}
    for name, about in case["arrays"].items():
        assert str(ours[name].dtype) == about["loader_dtype"], name
        assert ours[name].shape == theirs[name].shape, name
    valid_column = {5: 4, 6: 5, 8: 5}
    if "boxes" in theirs:
        their_slots = theirs["boxes"][:, valid_column[theirs["boxes"].shape[1]]] == 1
        our_slots = ours["boxes"][:, valid_column[ours["boxes"].shape[1]]] == 1
        count = their_slots.sum()
        # Correction: valid slots come first, and a proposal past the first 20 fills a hole.
        assert our_slots.tolist() == sorted(our_slots, reverse=True)
        holes = "proposal" in case["mode"] and not their_slots[:count].all()
        assert our_slots.sum() == count or (holes and our_slots.sum() > count)

    for name, about in case["arrays"].items():
        mine, expected = ours[name], theirs[name]
        if name in ("boxes", "crops", "masks", "masked_crops"):
            assert not mine[~our_slots].any()
            mine, expected = mine[:count], expected[their_slots]
        if name == "boxes":  # Correction: no box exceeds 1.0.
            expected[:, :4] = np.minimum(expected[:, :4], 1)
        if name == "masks":  # Correction: an empty mask gets one cell.
            empty = ~expected.any(axis=(1, 2))
            assert mine[empty].sum(axis=(1, 2)).tolist() == [1] * empty.sum()
            mine, expected = mine[~empty], expected[~empty]
        if "scale" in about:
            mean, std = (np.reshape(scales[about["scale"]][k], (-1, 1, 1)) for k in ("mean", "std"))
            assert_same_pixels((mine * std + mean) * 255, expected)
        else:
            np.testing.assert_array_equal(mine, expected, err_msg=name)


@pytest.mark.parametrize(
    ("name", "on_device"),
    [(name, False) for name in SINGLE_IMAGE_CASES + WHOLE_SET_CASES]
    + [(name, True) for name in ON_DEVICE_CASES],
)
def test_case(name, on_device, catalogue, reference, tmp_path):
    case = next(case for case in catalogue["cases"] if case["name"] == name)
    data = data_for(case, reference, tmp_path, on_device)
    arrays = dict(np.load(reference / "expected/region" / case["file"]))
    if name in SINGLE_IMAGE_CASES:
        expected = {case["inputs"]["image_id"]: arrays}
    else:
        ids = case["inputs"]["image_ids_along_first_axis"]
        assert len(data.dataset("val" if case["mode"] == "panoptic" else "train")) == len(ids)
        expected = {key: {k: v[i] for k, v in arrays.items()} for i, key in enumerate(ids)}
    for image_id, theirs in expected.items():
        compare(case, our_items(data, case, image_id), theirs, catalogue["scales"])


def test_without_filling_the_masks_are_the_papers(catalogue, reference, tmp_path):
    case = next(case for case in catalogue["cases"] if case["name"] == "panoptic_all_masks_560")
    case = case | {"options": case["options"] | {"fill_empty_masks": False}}
    data = data_for(case, reference, tmp_path)
    arrays, empty = np.load(reference / "expected/region" / case["file"]), 0
    for number, image_id in enumerate(case["inputs"]["image_ids_along_first_axis"]):
        theirs = arrays["masks"][number][arrays["boxes"][number][:, 5] == 1]
        ours = our_items(data, case, image_id)["masks"][: len(theirs)]
        np.testing.assert_array_equal(ours, theirs)
        empty += (~theirs.any(axis=(1, 2))).sum()
    assert empty == 1


def test_every_case_is_compared(catalogue):
    names = {case["name"] for case in catalogue["cases"]}
    assert names == {*SINGLE_IMAGE_CASES, *WHOLE_SET_CASES}


def test_the_grids_are_the_originals(catalogue):
    assert [list(shape) for shape in grid_shapes(6)] == catalogue["grids_for_max_split_6"]
