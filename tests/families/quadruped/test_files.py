"""Finding the user's files, and what happens when some are missing or spoilt."""

import pickle
import shutil
from itertools import pairwise

import numpy as np
import pytest
import torch
from PIL import Image

from lit_data import LitDataError, LoaderOptions
from tests.families.quadruped.support import (
    CAT,
    EVERY_MAP,
    HORSE,
    copy_frame,
    ids,
    load,
    make,
    served,
    write_small,
)
from tests.support import digests, encode, noise


@pytest.mark.parametrize(
    ("below", "groups", "first"),
    [
        ("large_scale", {"giraffe": 10, "horse": 10}, "giraffe/train/seq_000/0000000"),
        ("large_scale/horse/", {"horse": 10}, "train/seq_000/0000000"),
        ("large_scale/horse/train", {"horse": 10}, "seq_000/0000000"),
        (HORSE, {"horse": 5}, "0000000"),
        ("few_shot_drawn/cat", {"cat": 8}, "train/0000000"),
        ("few_shot_drawn_back", {"cat": 1}, "cat/train/0000000"),
    ],
)
def test_any_level_of_the_tree_can_be_the_root(tree, below, groups, first):
    data = make(f"{tree}/{below}", batch_size=1)
    assert data.summary()["train"].groups == groups
    assert ids(data)[0] == first


def test_folders_without_splits(tree, tmp_path):
    shutil.copytree(tree / "large_scale/horse/train", tmp_path / "pony")
    assert make(tmp_path / "pony").summary()["train"].groups == {"pony": 10}
    assert len(make(tmp_path / "pony/seq_000", mode="sequence", num_frames=2).dataset("train")) == 4
    assert len(make(tmp_path / "pony/seq_000", mode="few_shot").dataset("val")) == 2


def test_a_mapping_names_and_orders_the_categories(tree):
    both = [tree / "large_scale/horse", str(tree / "large_scale/giraffe/train")]
    data = make({"pet": tree / CAT, "tall": both})
    assert data.category_names == ["pet", "tall"]
    assert data.summary()["train"].groups == {"pet": 8, "tall": 20}
    assert data.summary()["val"].groups == {"pet": 2, "tall": 5}
    assert ids(data)[8] == f"{HORSE}/0000000"


def test_a_category_in_two_sets_stays_two(own_tree):
    shutil.copytree(own_tree / CAT, own_tree / "few_shot_web/horse/train")
    both = ["large_scale/horse", "few_shot_web/horse"]
    assert make(own_tree).category_names == ["giraffe", both[0], "cat", "cow", both[1]]
    assert make(own_tree, categories=["horse"]).category_names == both
    assert make(own_tree, categories=both[1]).category_names == both[1:]
    with pytest.raises(LitDataError, match="No category is named 'hors'; found giraffe, large_"):
        make(own_tree, categories=["cat", "hors"]).setup()


def test_crops_outside_any_split_are_counted(own_tree):
    copy_frame(own_tree / CAT / "0000000", own_tree / "large_scale/horse/valid/a/0")
    left_out = make(own_tree).summary()["train"].left_out
    assert left_out == {"crops outside the train, val and test folders": 1}


def test_odd_paths_and_any_image_suffix_are_found(tree, tmp_path):
    folder = shutil.copytree(tree / HORSE, tmp_path / "[2024] é {x} ~")
    for frame, suffix in enumerate(["jpg", "JPG", "jpeg"]):
        (folder / f"{frame:07}_rgb.png").rename(folder / f"{frame:07}_rgb.{suffix}")
    (folder / "0000003_rgb.jpg").write_bytes(b"the PNG of this frame is used")
    (folder / "._0000004_rgb.png").write_bytes(b"a resource fork")
    data = make(folder, mode="sequence", batch_size=1, loader=LoaderOptions(on_error="raise"))
    assert sorted(served(data.train_dataloader())) == [f"{frame:07}" for frame in range(5)]


def test_frame_numbers_without_zeros_are_in_order(tree, tmp_path):
    for frame in (9, 10, 100):
        copy_frame(tree / HORSE / "0000000", tmp_path / str(frame))
    assert ids(make(tmp_path, mode="sequence")) == ["9", "10", "100"]


def test_an_empty_or_absent_root_is_an_error(tree, tmp_path):
    with pytest.raises(LitDataError, match=f"Found no crop.*{tmp_path}. Check `root`"):
        make(tmp_path).setup()
    with pytest.raises(LitDataError, match="Check `test_root`"):
        make(tree, test_root=tmp_path).setup()
    with pytest.raises(LitDataError, match=f"Cannot list {tmp_path}/absent"):
        make(tmp_path / "absent").setup()


def test_added_frames_are_noticed_and_nothing_is_written_beside_the_data(own_tree):
    before = sorted(own_tree.rglob("*"))
    known = set(ids(make(own_tree)))
    assert sorted(own_tree.rglob("*")) == before
    copy_frame(own_tree / HORSE / "0000000", own_tree / HORSE / "0000005")
    assert set(ids(make(own_tree))) - known == {f"{HORSE}/0000005"}


def test_features_come_from_a_parallel_tree(tree, own_tree, tmp_path):
    shutil.copytree(own_tree, tmp_path / "features")
    for path in list(own_tree.rglob("*feat4.png")):
        path.unlink()
    parallel = make(own_tree, feature_channels=4, feature_root=tmp_path / "features")
    assert digests(parallel.val_dataloader()) == digests(
        make(tree, feature_channels=4).val_dataloader()
    )


def test_a_bucket_gives_the_same_batches(tmp_path, s3_server):
    root = write_small(tmp_path, sequences=1, frames=2, few_shot_images=0) / "large_scale/horse"
    url = s3_server.serve(shutil.copytree(root, tmp_path / "bucket/horse").parent)
    arguments = {"mode": "sequence", "num_frames": 2, **EVERY_MAP}
    options = LoaderOptions(storage_options=s3_server.storage_options)
    remote = make(f"{url}/horse/", loader=options, **arguments)
    assert digests(remote.val_dataloader()) == digests(make(root, **arguments).val_dataloader())


@pytest.mark.parametrize("suffix", ["mask.png", "box.txt", "feat4.png", "clusters.png"])
def test_a_frame_with_a_missing_file_is_named_and_counted(own_tree, suffix, caplog):
    missing = [own_tree / CAT / f"{frame:07}_{suffix}" for frame in (3, 9)]
    for path in missing:
        path.unlink()
    data = make(own_tree, mode="few_shot", feature_channels=4, clusters=True)
    trained = served(data.train_dataloader())
    assert len(trained) == 16
    assert f"{CAT}/0000003" not in trained
    assert len(served(data.val_dataloader())) == 3
    assert data.skipped == {"missing file": 2}
    assert all(str(path) in caplog.text for path in missing)


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("0000000_flow.png", encode(noise(16, 16)), "flow is not 16-bit RGB"),
        ("0000000_rgb.png", encode(noise(16, 16))[:400], "damaged image"),
        ("0000000_mask.png", encode(noise(16, 24)[..., 0]), "wrong image size"),
        ("0000000_mask.png", encode(noise(16, 16)), "mask without background"),
        ("0000000_feat4.png", encode(noise(4, 9)), "wrong image size"),
        ("0000000_feat4.png", encode(noise(5, 10)), "wrong image size"),
        ("0000000_box.txt", b"0 1 2 3", "bad box file"),
        ("0000000_box.txt", b"0 0 0 1e6 1e6 160 90 1", "bad box file"),
        ("0000000_box.txt", b"0 0 0 50 50 320 180 1", "wrong image size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_spoilt_file_makes_a_bad_sample(own_tree, name, content, reason):
    (own_tree / "large_scale/horse/val/seq_000" / name).write_bytes(content)
    data = make(own_tree / "large_scale/horse", mode="sequence", num_frames=2, **EVERY_MAP)
    assert served(data.val_dataloader()) == ["val/seq_000/0000002", "val/seq_000/0000004"]
    assert data.skipped == {reason: 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"feature_channels": 16},
            "giraffe.*0000000_feat16.png. .* needs them. Check `feature_channels`",
        ),
        (
            {"background": True},
            "background_frame.jpg. The category cat needs them. Switch `background` off",
        ),
    ],
)
def test_a_kind_of_file_that_a_category_lacks_is_an_error_at_setup(tree, arguments, message):
    with pytest.raises(LitDataError, match=message):
        make(tree, **arguments).setup("fit")


def test_a_mask_of_another_scale_and_of_zeros_and_ones_is_used(own_tree):
    mask = np.zeros((32, 32), np.uint8)
    mask[:16] = 1
    Image.fromarray(mask).save(own_tree / HORSE / "0000000_mask.png")
    loaded = load(make(own_tree / HORSE), 0)["mask"][0, 0, 0]
    assert torch.equal(loaded[:, 0], torch.tensor([1.0] * 5 + [0.0] * 5))


def test_a_dataset_pickles_without_its_file_names(tree):
    pickled = pickle.dumps(make(tree).dataset("train"))
    assert b"rgb.png" not in pickled
    assert pickle.loads(pickled).sample_id(10) == f"{HORSE}/0000000"


def test_an_empty_choice_of_folders_or_categories_is_an_error(tree):
    with pytest.raises(LitDataError, match="no folder for the category 'cat'"):
        make({"cat": [], "horse": tree / HORSE})
    with pytest.raises(LitDataError, match="`root` names no folder"):
        make(None)
    with pytest.raises(LitDataError, match="`categories` is empty"):
        make(tree, categories=[])


@pytest.mark.parametrize("windows", ["dense", "strided", "random"])
@pytest.mark.parametrize("step", [1, 5])
def test_no_window_with_flow_spans_a_deleted_frame(tree, windows, step, tmp_path):
    kept = [step * n for n in (0, 1, 2, 3, 5, 6, 7)]
    for number in kept:
        copy_frame(tree / HORSE / "0000000", tmp_path / f"b/v7_{number}")
    options = {"mode": "sequence", "num_frames": 3, "windows": windows, "batch_size": 1}

    def steps(**arguments):
        records = make(tmp_path / "b", **options, **arguments).dataset("train").windows
        found = [records.window(record) for record in range(len(records))]
        numbers = [[int(frame.sample_id[3:]) for frame in window.frames] for window in found]
        assert {number for own in numbers for number in own} == set(kept)
        assert [kept[window.first_index] for window in found] == [own[0] for own in numbers]
        assert {window.sequence_index for window in found} == {0}
        return {b - a for own in numbers for a, b in pairwise(own)}

    assert (steps(flow=True), steps()) == ({step}, {step, 2 * step})
    data = make(tmp_path / "b", flow=True, **options)
    assert len(served(data.train_dataloader())) == {"dense": 5, "strided": 3, "random": 1}[windows]
