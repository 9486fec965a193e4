"""Which frames each mode and split serves, and in what order."""

import shutil
from collections import Counter

import pytest

from lit_data import LitDataError, LitDataWarning
from tests.families.quadruped.support import (
    CAT,
    HORSE,
    ids,
    load,
    make,
    planned,
    served,
    visits,
    write_small,
)


def frame_indices(data, split="train"):
    records = range(len(data.dataset(split)))
    return [load(data, record, split)["frame_index"][0].tolist() for record in records]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, [[0], [1], [2], [3], [4]]),
        ({"windows": "strided"}, [[0], [1], [2], [3], [4]]),
        ({"num_frames": 2}, [[0, 1], [1, 2], [2, 3], [3, 4]]),
        ({"num_frames": 3}, [[0, 1, 2], [1, 2, 3], [2, 3, 4], [3, 3, 4]]),
        ({"num_frames": 2, "windows": "strided"}, [[0, 1], [2, 3], [3, 4]]),
        ({"num_frames": 3, "windows": "strided"}, [[0, 1, 2], [3, 3, 4]]),
        ({"num_frames": 2, "skip_start": 1, "skip_end": 3}, [[0, 0]]),
    ],
)
def test_each_window_comes_once_and_the_last_frame_is_shown(tree, arguments, expected):
    assert frame_indices(make(tree, mode="sequence", sequence=HORSE, **arguments)) == expected


def test_evaluation_windows_show_each_frame_once(tree):
    data = make(tree / "large_scale/horse", mode="sequence", num_frames=2)
    assert frame_indices(data, "val") == frame_indices(data, "test") == [[0, 1], [2, 3], [4, 4]]


def test_skips_come_before_the_minimum_length_and_are_counted(own_tree):
    (own_tree / HORSE / "0000004_rgb.png").unlink()
    trimming = {"skip_start": 1, "skip_end": 2, "min_sequence_length": 2}
    data = make(own_tree / "large_scale/horse", mode="sequence", **trimming)
    assert ids(data) == ["train/seq_001/0000001", "train/seq_001/0000002"]
    assert data.summary()["train"].left_out == {
        "frames of sequences under `min_sequence_length`": 4,
        "frames at the ends of sequences": 3,
    }


def test_sequences_that_are_all_too_short_are_an_error(tree):
    with pytest.raises(LitDataError, match=r"no records.*min_sequence_length"):
        make(tree, mode="sequence", skip_end=9).setup("fit")


def test_random_windows_take_one_of_each_sequence_in_each_pass(tree):
    data = make(tree, mode="sequence", num_frames=2, windows="random")
    passes = [visits(data, number) for number in range(40)]
    for seen in passes:
        assert (
            list(Counter(name.rpartition("/")[0] for name in seen.elements()).values()) == [1] * 4
        )
    assert set().union(*passes) == set(ids(data))


def test_a_bad_random_window_is_replaced_from_the_only_sequence(own_tree):
    for frame in range(4):
        (own_tree / HORSE / f"{frame:07}_mask.png").unlink()
    data = make(own_tree, mode="sequence", windows="random", sequence=HORSE, batch_size=1)
    loader = data.train_dataloader()
    assert [served(loader) for _ in range(3)] == [[f"{HORSE}/0000004"]] * 3


@pytest.mark.parametrize(("name", "matches"), [("seq_000", 2), ("eq_000", 0)])
def test_a_picked_sequence_must_be_one(tree, name, matches):
    with pytest.raises(LitDataError, match=f"matches {matches}.*giraffe/train/seq_000"):
        make(tree, mode="sequence", sequence=name).setup("fit")


def test_few_shot_mode_serves_the_flat_images_once(tree):
    data = make(tree, mode="few_shot")
    assert visits(data) == {
        f"few_shot_drawn/{name}/train/{n:07}": 1 for name in ("cat", "cow") for n in range(8)
    }
    assert data.category_names == ["cat", "cow"]
    assert data.summary()["train"].left_out == {"frames of sequences": 20, "back views": 3}


def test_image_mode_serves_every_crop_in_one_split(own_tree):
    shutil.copytree(own_tree / CAT, own_tree / "loose/deep")
    data = make(own_tree, mode="image", batch_size=1)
    loaders = (data.train_dataloader(), data.val_dataloader(), data.test_dataloader())
    crops = [str(path.relative_to(own_tree))[:-8] for path in own_tree.rglob("*rgb.png")]
    assert sorted(name for loader in loaders for name in served(loader)) == sorted(crops)


def test_balanced_categories_take_turns_to_the_longest_ones_length(tree):
    data = make(tree, batch_size=3, skip_start=2)  # The cats are 8 and 8 back views.
    assert [name for name, _ in planned(data)] == ["giraffe", "horse", "cat", "cow"] * 5
    assert data.summary()["train"].groups == {"giraffe": 10, "horse": 10, "cat": 11, "cow": 8}


def test_back_views_fill_four_entries_for_five_images_in_training_only(tree):
    data = make(tree, categories=["cat"])
    assert sorted(n for name, n in visits(data).items() if "_back" in name) == [2, 3, 3]
    assert ids(data, "val") == [f"{CAT}/0000008", f"{CAT}/0000009"]
    assert len(visits(make(tree, categories=["cat"], back_views=False))) == 8


def test_without_few_shot_only_sequences_are_used(tree):
    data = make(tree, few_shot=False)
    assert data.category_names == list(data.dataset("val").groups()) == ["giraffe", "horse"]


@pytest.mark.parametrize(("size", "chunks"), [(4, 3), (5, 3), (10, 1), (2, 5), (16, 1)])
def test_chunks_lose_nothing_and_add_no_duplicate(tree, size, chunks):
    data = make(tree, categories=["horse", "cow"], category_size=size)
    names = [*(f"horse_{number:03}" for number in range(chunks)), "cow"]
    batches = list(data.train_dataloader())
    assert [batch["category"] for batch in batches] == [[n, n] for n in names] * (size // 2)
    assert len({name for name in served(batches) if "horse" in name}) == 10
    assert data.category_names == names
    assert batches[chunks]["boxes"][0, 0, 8] == load(data, 5, "val")["boxes"][0, 0, 8] == chunks


def test_long_categories_are_cut_anew_in_each_pass(tree):
    data = make(tree, categories=["horse", "cow"], category_size=2)
    for name, length in (("horse_000", 10), ("cow", 8)):
        assert len({r for n in range(30) for r in dict(planned(data, n))[name]}) == length


def test_no_val_images_means_none(tree):
    data = make(tree, mode="few_shot", val_images=0)
    assert data.dataset("val") is None
    assert len(data.dataset("train")) == 20


def test_a_tiny_category_is_all_trained_on_with_a_warning(tmp_path):
    data = make(write_small(tmp_path, frames=1, few_shot_images=2))
    with pytest.warns(LitDataWarning, match=r"none for validation: cat \(2\), cow \(2\)"):
        data.setup("fit")
    summary = data.summary()
    assert summary["train"].groups == {"giraffe": 2, "horse": 2, "cat": 2, "cow": 2}
    assert summary["train"].left_out == {"back views of categories under 5 images": 3}
    assert list(summary["val"].groups) == ["giraffe", "horse"]


def test_validation_is_neither_padded_nor_emptied(tree):
    data = make(tree, batch_size=4)
    assert [len(batch["image"]) for batch in data.val_dataloader()] == [4, 1, 4, 1, 2, 2]
    assert served(data.val_dataloader()) == ids(data, "val")
    assert set(ids(data, "val")).isdisjoint(ids(data))


def test_a_flat_category_with_a_val_folder_holds_nothing_out(own_tree):
    shutil.copytree(own_tree / "few_shot_drawn_back/cat/train", own_tree / "few_shot_drawn/cow/val")
    summary = make(own_tree, categories=["cow"]).summary()
    assert (summary["train"].records, summary["val"].records) == (10, 3)


@pytest.mark.parametrize("mode", ["balanced", "sequence"])
def test_test_root_adds_flat_categories(tree, tmp_path, mode):
    for name in ("horse", "zebra"):
        shutil.copytree(tree / CAT, tmp_path / name)
    data = make(tree / "large_scale", mode=mode, test_root=tmp_path)
    assert data.summary()["test"].groups == {"giraffe": 5, "horse": 15, "zebra": 10}
    last = load(data, 29, "test")
    assert (last["sample_id"], last["boxes"][0, 0, 8]) == (["zebra/0000009"], 2)
    assert list(data.summary()["train"].groups) == ["giraffe", "horse"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mode": "video"}, "`mode` must be one of"),
        ({"windows": "random"}, "go with sequence mode"),
        ({"sequence": "seq_000"}, "go with sequence mode"),
        ({"mode": "image", "category_size": 4}, "goes with balanced mode"),
        ({"mode": "few_shot", "few_shot": False}, "leaves nothing"),
        ({"feature_root": "features"}, "`feature_channels` is not"),
        ({"color_jitter": 0.5}, "`color_jitter` must be 3 numbers"),
        ({"color_jitter": (1, 0.2, 0.7)}, r"color_jitter\[2\]"),
        ({"num_frames": 0}, "`num_frames`"),
        ({"test_root": {}}, "`test_root` names no folder"),
    ],
)
def test_wrong_options_are_refused_at_once(arguments, message):
    with pytest.raises(LitDataError, match=message):
        make("unread", **arguments)
