"""The values in a batch."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from benchmarks.baselines import quadruped as plain
from lit_data import LitDataWarning, QuadrupedBatch
from lit_data.families.quadruped.dataset import IMAGES, Jitter
from lit_data.families.quadruped.files import CropBox, cut_box, untile, valid_region
from lit_data.transforms.augmentation import ColorShift
from tests.families.quadruped.support import CAT, EVERY_MAP, HORSE, load, make
from tests.support import assert_same_pixels, digests, noise

WINDOWS = {"mode": "sequence", "num_frames": 3, **EVERY_MAP}


def test_fields_and_shapes(tree):
    batch = next(iter(make(tree, **WINDOWS).train_dataloader()))
    assert batch.keys() == QuadrupedBatch.__annotations__.keys() - {"is_padding", "variant"}
    assert {n: (v.shape[1:], v.dtype) for n, v in batch.items() if torch.is_tensor(v)} == {
        "image": ((3, 3, 12, 12), torch.float32),
        "mask": ((3, 1, 10, 10), torch.float32),
        "mask_distance": ((3, 2, 10, 10), torch.float32),
        "mask_valid": ((3, 10, 10), torch.bool),
        "boxes": ((3, 9), torch.float32),
        "flow": ((2, 2, 10, 10), torch.float32),
        "background": ((3, 3, 12, 12), torch.float32),
        "features": ((3, 4, 4, 4), torch.float32),
        "clusters": ((3, 3, 4, 4), torch.float32),
        "sequence_index": ((), torch.int64),
        "frame_index": ((3,), torch.int64),
    }
    assert next(iter(make(tree).train_dataloader())).keys() == QuadrupedBatch.__required_keys__


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("sizes", [(16, 16), (12, 10), (21, 37)])
def test_a_frame_equals_the_plain_loaders(tree, sizes, flip):
    data = make(tree / HORSE, image_size=sizes[0], mask_size=sizes[1])
    oracle = plain.PlainFrames(tree / HORSE, *sizes)
    for record, path in enumerate(oracle.paths):
        ours, theirs = load(data, record, flip=flip), oracle.load(path, flip)
        assert_same_pixels(255 * ours["image"][0], 255 * theirs.pop("image"))
        for name, expected in theirs.items():
            torch.testing.assert_close(ours[name][0].float(), expected)


@given(
    corner=st.tuples(*[st.integers(-90, 250)] * 2),
    size=st.tuples(*[st.integers(1, 260)] * 2),
    side=st.integers(1, 70),
)
def test_the_valid_region_and_the_background_match_a_cropped_frame(corner, size, side):
    box, frame = CropBox(0, *corner, *size, 200, 120, 0, 0), noise(120, 200)
    window = (*corner, corner[0] + size[0], corner[1] + size[1])
    np.testing.assert_array_equal(cut_box(frame, box), Image.fromarray(frame).crop(window))
    if window[2] > 0 and window[3] > 0 and corner[0] < 200 and corner[1] < 120:
        expected = plain.valid_region(torch.tensor(box), side)
    else:
        expected = np.zeros((side, side))
    np.testing.assert_array_equal(valid_region(box, side), expected)


@pytest.mark.parametrize("channels", [1, 3, 16, 384])
def test_features_are_read_from_their_tiles(channels):
    features = np.random.default_rng(0).integers(0, 256, (5, 4, 384), np.uint8)
    sheet = np.hstack([features[..., n : n + 3] for n in range(0, channels, 3)])
    np.testing.assert_array_equal(untile(sheet, channels, "a"), features[..., :channels])


def test_a_flip_mirrors_every_map_and_negates_the_flows_x(tree):
    data = make(tree, **WINDOWS)
    plain_batch, flipped = load(data, 0), load(data, 0, flip=True)
    for name in (*IMAGES, "mask_distance", "mask_valid"):
        assert torch.equal(flipped[name], plain_batch[name].flip(-1))
    signs = torch.tensor([-1, 1])[:, None, None]
    assert torch.equal(flipped["flow"], plain_batch["flow"].flip(-1) * signs)


def test_flow_is_the_motion_as_a_share_of_half_the_crop(tree):
    batch = load(make(tree, **WINDOWS), 0)
    boxes = batch["boxes"][0]
    expected = -2 * boxes[:, 1:3].diff(dim=0) / boxes[0, 3]
    torch.testing.assert_close(batch["flow"][0, :, :, 5, 5], expected, rtol=0, atol=1e-4)


def test_a_box_of_8_columns_gets_a_label_and_flips(own_tree):
    (own_tree / CAT / "0000000_box.txt").write_text("12_3 10 5 40 40 160 90 7.5")
    batch = load(make(own_tree), 20, flip=True)
    assert batch["boxes"].tolist() == [[[12, 110, 5, 40, 40, 160, 90, 7.5, 2]]]


def test_a_short_window_repeats_its_first_frame_at_the_front_with_no_flow(tree):
    data = make(tree, **WINDOWS)
    whole, short = load(data, 2), load(data, 3)
    for name in (*IMAGES, "mask_distance", "mask_valid", "boxes", "frame_index"):
        assert torch.equal(short[name], whole[name][:, [1, 1, 2]])
    assert not short["flow"][0, 0].any()
    assert torch.equal(short["flow"][0, 1], whole["flow"][0, 1])


def test_a_single_image_says_where_it_came_from(tree):
    batch = load(make(tree, mode="few_shot", num_frames=2, flow=True), 3, "val")
    assert (batch["sequence_index"].tolist(), batch["frame_index"].tolist()) == ([1], [[9, 9]])
    assert torch.equal(batch["flow"], torch.zeros(1, 1, 2, 10, 10))


@pytest.mark.parametrize("level", [0, 255])
def test_distances_of_an_empty_or_full_mask_are_the_diagonal(own_tree, level):
    Image.new("L", (16, 16), level).save(own_tree / HORSE / "0000000_mask.png")
    distances = load(make(own_tree / HORSE), 0)["mask_distance"]
    assert distances.unique().tolist() == pytest.approx([0, 200**0.5])


@pytest.mark.parametrize("sizes", [(16, 16), (16, 7), (16, 40)])
def test_jitter_treats_foreground_and_background_apart_at_any_pair_of_sizes(tree, sizes):
    data = make(tree, image_size=sizes[0], mask_size=sizes[1], **WINDOWS)
    jittered = load(data, 0, jitter=Jitter(ColorShift(1, 0), ColorShift(0, 0)))
    unchanged = load(make(tree, image_size=16, mask_size=16, **WINDOWS), 0)
    expected = unchanged["image"] * unchanged["mask"]
    torch.testing.assert_close(jittered["image"], expected, rtol=0, atol=0.501 / 255)
    assert not jittered["background"].any()


def test_draws_follow_their_options_in_training_only(tree):
    data = make(tree, flip=True, color_jitter=[0.25, 0.3, 0.1])
    draws = [data.dataset("train").draw(np.random.default_rng(seed)) for seed in range(1000)]
    assert np.mean([draw.flip for draw in draws]) == pytest.approx(0.5, abs=0.05)
    jitters = [draw.jitter for draw in draws if draw.jitter]
    assert len(jitters) == pytest.approx(250, abs=45)
    shifts = np.array([(shift.brightness, shift.hue) for pair in jitters for shift in pair])
    np.testing.assert_allclose([shifts.min(0), shifts.max(0)], [[0.7, -0.1], [1.3, 0.1]], atol=0.01)
    assert all(pair.foreground != pair.background for pair in jitters)
    assert digests(data.val_dataloader()) == digests(make(tree).val_dataloader())


def test_image_mode_gives_whole_frames_of_any_size_or_else_the_crop(own_tree):
    Image.new("RGB", (30, 20)).save(own_tree / HORSE / "background_frame.jpg")
    data = make(own_tree, mode="image", background=True, categories=["horse", "cow"])
    sizes = set()
    for batch in data.train_dataloader():
        sizes.add((batch["category"][0], *batch["background"].shape[-2:]))
        assert batch["category"][0] == "horse" or torch.equal(batch["background"], batch["image"])
    assert sizes == {("horse", 20, 30), ("horse", 90, 160), ("cow", 12, 12)}


def test_whole_frames_are_grouped_by_their_stored_size(own_tree):
    sideways = Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6  # Upright, it would have the size of the others.
    Image.new("RGB", (90, 160)).save(own_tree / HORSE / "background_frame.jpg", exif=sideways)
    data = make(own_tree, mode="image", background=True, categories=["horse"], batch_size=5)
    with pytest.warns(LitDataWarning, match="background_frame.jpg: turned by its metadata"):
        sizes = {batch["background"].shape[-2:] for batch in data.train_dataloader()}
    assert sizes == {(160, 90), (90, 160)}
