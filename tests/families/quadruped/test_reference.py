"""Every recorded output of the original loader, on real photos."""

import json
from unittest import mock

import numpy as np
import pytest

from lit_data import LitDataWarning, QuadrupedDataModule
from lit_data.families.quadruped.dataset import Jitter
from lit_data.families.quadruped.files import CropBox, valid_region
from lit_data.transforms.augmentation import ColorShift
from tests.families.quadruped.support import load, planned
from tests.support import assert_same_pixels, run_cli

FIELDS = ["images", "masks", "mask_dt", "mask_valid", "flows", "bboxs", "bg_images"]
FIELDS += ["dino_features", "dino_clusters", "seq_idx", "frame_idx"]
IMAGE_FIELDS = ["images", "masks", "mask_dt", "flows", "bboxs", "bg_image", "seq_idx", "frame_idx"]
OUR_NAMES = {
    "in_image_size": "image_size",
    "out_image_size": "mask_size",
    "num_sample_frames": "num_frames",
    "dino_feature_dim": "feature_channels",
    "load_dino_cluster": "clusters",
    "load_background": "background",
    "flow_bool": "flow",
    "skip_beginning": "skip_start",
    "skip_end": "skip_end",
    "min_seq_len": "min_sequence_length",
    "batch_size": "batch_size",
    "val_image_num": "val_images",
    "dataset_split_num": "category_size",
}
KINDS = {
    "tensors": ("sequence", "few_shot", "balanced", "held_out", "image"),
    "windows": ("windows",),
    "orders": ("balanced_order", "held_out_order"),
    "valid": ("valid_mask",),
}

pytestmark = pytest.mark.filterwarnings("ignore:A batch needs:lit_data.errors.LitDataWarning")


@pytest.fixture(scope="module")
def cases(reference):
    listed = json.loads((reference / "expected/quadruped/cases.json").read_text())["cases"]
    assert {case["kind"] for case in listed} == {kind for ks in KINDS.values() for kind in ks}
    return {group: [c for c in listed if c["kind"] in kinds] for group, kinds in KINDS.items()}


def datamodule_of(case, reference):
    """Our DataModule for a case, and the split that the case is in."""
    options, inputs, kind = case["options"], case["inputs"], case["kind"]
    ours = {OUR_NAMES[name]: value for name, value in options.items() if name in OUR_NAMES}
    if kind == "image":
        sizes = dict.fromkeys(["image_size", "mask_size"], options["image_size"])
        root = reference / inputs["root"]
        return QuadrupedDataModule(root, mode="image", background=True, **sizes), "train"
    if "root" in inputs:
        ours = {"num_frames": 2, "val_images": 0, "mode": "sequence"} | ours
        ours |= {"mode": "few_shot"} if kind == "few_shot" else {}
        ours |= {} if options.get("dense_sample", True) else {"windows": "strided"}
        # The original is told its label. Ours is the position, so other categories go first.
        others = {str(n): reference / inputs["root"] for n in range(options.get("cat_num", 0))}
        return QuadrupedDataModule(others | {"animal": reference / inputs["root"]}, **ours), "train"

    named = inputs.get("sequence_dirs", {}) | inputs["few_shot_dirs"]
    root = {name: [reference / folder] for name, folder in named.items()}
    if kind.startswith("held_out"):
        return QuadrupedDataModule(root, test_root=root, val_images=0, **ours), "test"
    if "back_view_dir" in inputs:
        root["cat"].append(reference / inputs["back_view_dir"] / "cat/train")
    data = QuadrupedDataModule(root, few_shot=not options.get("disable_fewshot"), **ours)
    return data, "val" if options.get("is_validation") else "train"


def stem(frame):
    return frame.crop.rpartition("rgb.")[0] + "{}"


def test_tensors(cases, reference, executor):
    for case in cases["tensors"]:
        data, split = datamodule_of(case, reference)
        data.loader = executor
        dataset, wanted = data.dataset(split), [str(reference / f) for f in case["frames"]]
        record = max(
            record
            for record in range(len(dataset))
            if list(map(stem, dataset.windows.window(record).frames)) == wanted
        )
        shifts = case["pinned"].get("jitter")
        jitter = shifts and Jitter(**{part: ColorShift(**draw) for part, draw in shifts.items()})
        items = data.as_original(
            load(data, record, split, flip=case["pinned"]["flip"], jitter=jitter)
        )
        if case["kind"] != "image":
            *items, category = items
            assert category == [case["category"]]

        expected = dict(np.load(reference / "expected/quadruped" / case["file"]))
        if case["name"] == "one_frame_sequence":  # The original forgets the flow.
            expected["flows"] = np.zeros((1, 2, 40, 40), np.float32)
        if expected["bboxs"].shape[1] == 8:  # We always add the label.
            expected["bboxs"] = np.pad(expected["bboxs"], [(0, 0), (0, 1)])
        names = IMAGE_FIELDS if case["kind"] == "image" else FIELDS
        assert set(names) == set(expected)
        for name, item in zip(names, items, strict=True):
            compare(f"{case['name']}: {name}", name, item[0].numpy(), expected[name])


def compare(where, name, ours, theirs):
    assert ours.shape == theirs.shape, where
    assert ours.dtype == (np.float32 if theirs.dtype == np.uint8 else theirs.dtype), where
    scaled = theirs / np.float32(255) if theirs.dtype == np.uint8 else theirs
    if name in ("images", "bg_images"):
        assert_same_pixels(255 * ours, 255 * scaled)
    else:
        rounding = {"mask_dt": 1e-5, "flows": 1e-6}.get(name, 1e-7 * (theirs.dtype == np.uint8))
        np.testing.assert_allclose(ours, scaled, rtol=0, atol=rounding, err_msg=where)


def test_windows_are_the_originals_but_each_once(cases, reference):
    for case in cases["windows"]:
        data, _ = datamodule_of(case, reference)
        batches = [load(data, record) for record in range(len(data.dataset("train")))]
        ours = [
            (b["sequence_index"].item(), b["frame_index"][0].tolist(), b["boxes"][0, :, 0].tolist())
            for b in batches
        ]
        theirs = [(w["seq_idx"], w["frame_idx"], w["frame_ids"]) for w in case["windows"]]
        expected = [window for n, window in enumerate(theirs) if window not in theirs[:n]]
        if case["name"] == "single_frames":  # The last frames, which the original never shows.
            expected = sorted([*expected, (0, [6], [16]), (1, [1], [1])])
        assert ours == expected, case["name"]


def unshuffled(size, positions, *key):
    return np.asarray(positions) % size


@mock.patch("lit_data.plans.balanced.cycled_shuffle", unshuffled)
def test_orders(cases, reference):
    def entry(category, record):
        label = int(dataset.load(record, np.random.default_rng(0))["boxes"][0, 8])
        path = stem(dataset.windows.window(record).frames[0])
        return f"{category} {label} {path.removeprefix(f'{reference}/samples/quadruped/')}"

    for case in cases["orders"]:
        data, split = datamodule_of(case, reference)
        dataset, expected = data.dataset(split), case["order"]
        batches = planned(data) if split == "train" else dataset.groups().items()
        ours = [entry(category, record) for category, records in batches for record in records]
        if split == "test":  # The original pads small categories, and cuts cat's tenth image.
            expected = {*expected, "cat 0 few_shot_web/cat/train/0000009_{}"}
            expected = sorted(expected, key=lambda line: line.split()[1:])
        assert ours == expected, case["name"]


def test_valid_masks(cases, reference):
    for case in cases["valid"]:
        expected = np.load(reference / "expected/quadruped" / case["file"])["mask_valid"]
        boxes = [CropBox(*box, 0, 0) for box in case["inputs"]["boxes"]]
        ours = [valid_region(box, case["options"]["size"]) for box in boxes]
        np.testing.assert_array_equal(ours, expected)


def test_the_samples_train_given_only_their_root(reference, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.warns(LitDataWarning, match=r"few_shot_animal3d/horse \(3\)"):
        run_cli(
            "fit",
            "--data=QuadrupedDataModule",
            f"--data.root={reference}/samples/quadruped",
            "--data.image_size=32",  # Smaller than by default, only to save time.
            "--data.mask_size=32",
            "--trainer.max_epochs=1",
        )
    # Seven categories, each as long as the elephant's 18 frames in whole batches of 4.
    assert [path.name for path in tmp_path.rglob("*.ckpt")] == ["epoch=0-step=28.ckpt"]
