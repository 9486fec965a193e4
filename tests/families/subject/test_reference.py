"""Our samples against what the original loader returned for real photos."""

import json

import numpy as np
import pytest

from lit_data import SubjectPromptDataModule
from lit_data.transforms.augmentation import Warp
from tests.families.subject.support import HIGH, LOW, pinned_batch, records_by_key
from tests.support import assert_same_pixels

END, PLACEHOLDER = 49407, 48136
# The only samples on which we differ, in both shards.
CORRECTIONS = {
    "000000173350_long": "the caption is shortened, so that no placeholder is cut off",
    "000000173350_flasks": "a caption that holds the placeholder's token is kept",
}
UNEDITED = "000000173350"


@pytest.fixture(scope="module")
def expected(reference):
    return reference / "expected/subject"


def test_every_case_agrees(reference, expected):
    cases = json.loads((expected / "cases.json").read_text())["cases"]
    assert len(cases) == 13
    for case in cases:
        inputs, pinned, side = case["inputs"], case["pinned"], case["options"]["size"]
        backgrounds = inputs["backgrounds"] and reference / inputs["backgrounds"]
        data = SubjectPromptDataModule(
            reference / inputs["shard"], image_size=side, backgrounds=backgrounds
        )
        batch = pinned_batch(
            data,
            records_by_key(data.dataset("train"))[inputs["key"]],
            place=HIGH if "high end" in pinned["crop_offset"] else LOW,
            warp=Warp(pinned["flip"], pinned["degrees_anticlockwise_after_flip"]),
        )
        print(case["name"])
        compare(data, batch, case, np.load(expected / case["file"]))


def compare(data, batch, case, theirs):
    ours = {name: value[0] for name, value in data.as_original(batch).items()}
    assert ours.keys() == {*case["arrays"], "texts", "entitys"}
    assert (ours["texts"], ours["entitys"]) == (case["prompt"], case["entities"])
    for name, array in case["arrays"].items():
        assert str(ours[name].dtype) == f"torch.{array['loader_dtype']}"
        assert list(ours[name].shape) == array.get("loader_shape", array["shape"])
        if "scale" not in array and name != "bboxes":
            np.testing.assert_array_equal(ours[name], theirs[name], err_msg=name)
    np.testing.assert_array_equal(ours["pixel_segs"], theirs["pixel_segs"] / np.float32(255))
    # A correction: the original divides by 512 at any size.
    np.testing.assert_array_equal(ours["bboxes"] * case["options"]["size"], theirs["bboxes"] * 512)

    step = case["arrays"]["pixel_values"].get("stride", 1)
    assert_same_pixels(ours["pixel_values"][:, ::step, ::step] * 255, theirs["pixel_values"])
    step = case["arrays"]["entity_images"].get("stride", 1)
    levels = data.layout.to_levels(batch, "subject_images")[0, :, ::step, ::step]
    for slot, used in enumerate(theirs["image_token_idx_mask"]):
        if not used:
            assert not ours["entity_images"][slot].any()
            continue
        assert_same_pixels(levels[slot].transpose(2, 0, 1), theirs["entity_images"][slot])


def test_all_58_samples_agree_but_for_the_corrections(reference, expected):
    shards = json.loads((expected / "samples.json").read_text())["shards"]
    assert sum(map(len, shards.values())) == 58
    for shard, samples in shards.items():
        data = SubjectPromptDataModule(reference / shard)
        dataset, theirs = data.dataset("train"), {sample["key"]: sample for sample in samples}
        records = records_by_key(dataset)
        accepted = {key for key, sample in theirs.items() if sample["accepted"]}
        assert records.keys() == accepted | {"000000173350_flasks"}

        scanner = dataset.scanner
        count = len(list(scanner.scan(0).strings("selected")))
        scanned = (scanner.selected(0, row) for row in range(count))
        selected = {each.key: [subject.number for subject in each.subjects] for each in scanned}
        assert selected == {
            k: s["selected_boxes"] for k, s in theirs.items() if s["selected_boxes"]
        }
        assert len(dataset) + sum(dataset.left_out.values()) == len(samples)

        for key, record in records.items():
            ours = {name: value[0] for name, value in pinned_batch(data, record).items()}
            sample = theirs[key if key in accepted else UNEDITED]
            assert ours["subject_labels"] == sample["entities"], key
            assert ours["subject_valid"].tolist() == sample["image_token_idx_mask"], key
            assert (ours["subject_boxes"] * 512).tolist() == sample["boxes_512"], key
            assert ours["subject_masks"].sum((1, 2)).tolist() == sample["segmap_pixels"], key
            (check_corrected_prompt if key in CORRECTIONS else check_prompt)(ours, theirs[key])


def check_prompt(ours, theirs):
    assert ours["prompt"] == theirs["prompt"]
    assert ours["tokens"].tolist() == (theirs["token_ids"] + [END] * 77)[:77]
    assert ours["subject_token_index"].tolist() == theirs["image_token_idx"]
    assert ours["subject_token_mask"].nonzero()[:, 0].tolist() == theirs["token_positions"]


def check_corrected_prompt(ours, theirs):
    caption, ending, rest = ours["prompt"].partition(", the toilet is sks, the dog is sks")
    assert (bool(ending), rest) == (True, "")
    holders = (ours["tokens"] == PLACEHOLDER).nonzero()[:, 0].tolist()
    marked = ours["subject_token_mask"].nonzero()[:, 0].tolist()
    assert ours["subject_token_index"].tolist() == marked == holders[-2:]
    if theirs["key"].endswith("_long"):
        assert len(theirs["token_positions"]) < 2
        assert theirs["prompt"].startswith(f"{caption} ")
        assert ours["tokens"][:66].tolist() == theirs["token_ids"][:66]
        assert marked == [70, 75]
    else:
        assert theirs["rejected"] == "after selection"
        assert "with flasks" in caption
        assert len(holders) == 3
