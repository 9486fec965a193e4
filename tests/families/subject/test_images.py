"""The pure functions on arrays, against Pillow, torch and the spelt-out definitions."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from torchvision.transforms import functional as tf

from lit_data import BadSampleError, SubjectFilter
from lit_data.families.subject.cutouts import SubjectDraws
from lit_data.families.subject.selection import SubjectFraming
from lit_data.readers.images.maps import decode_id_map
from lit_data.storage.files import Blob
from lit_data.transforms.augmentation import Warp
from lit_data.transforms.geometry import pillow_taps, torch_taps
from lit_data.transforms.masks import fill_holes
from tests.support import assert_same_pixels, encode, noise

LENGTHS = st.integers(1, 1500)
IDS = np.array([[0, 1, 2], [200, 1, 0]], np.uint8)


@given(LENGTHS, LENGTHS)
def test_taps_are_pillows_and_torchs(source, target):
    line = np.arange(source, dtype=np.float32)[None]
    pillows = Image.fromarray(line).resize((target, 1), Image.Resampling.NEAREST)
    torchs = torch.nn.functional.interpolate(torch.from_numpy(line)[None, None], (1, target))
    assert pillow_taps(source, target).tolist() == np.asarray(pillows)[0].tolist()
    assert torch_taps(source, target).tolist() == torchs.flatten().tolist()


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=7)))
def test_holes_are_filled_as_defined(mask):
    filled = np.zeros_like(mask)
    fill_holes(mask, filled)
    for y, x in np.ndindex(mask.shape):
        arms = mask[y, : x + 1], mask[y, x + 1 :], mask[: y + 1, x], mask[y + 1 :, x]
        assert filled[y, x] == all(arm.any() for arm in arms)


@pytest.mark.parametrize(
    ("bounds", "center_crop", "windows"),
    [
        ((30, 0, 82, 40), False, {(x, 0, x + 80, 80) for x in range(2, 21)}),
        ((5, 0, 85, 40), False, {(5, 0, 85, 80)}),
        ((5, 0, 86, 40), False, {(0, 0, 100, 80)}),
        ((30, 0, 82, 40), True, {(0, 0, 100, 80)}),
    ],
)
def test_the_square_keeps_all_boxes_whole_or_is_central(bounds, center_crop, windows):
    framing = SubjectFraming(40, center_crop, SubjectFilter())
    places = np.linspace(0, 1, 100, endpoint=False).tolist()
    assert {framing.frame((80, 100), bounds, (p, p)).crop_box for p in places} == windows


def test_flip_and_rotation_are_torchvisions():
    image = noise(41, 40)
    theirs = tf.rotate(tf.hflip(torch.from_numpy(image).permute(2, 0, 1)), 7).permute(1, 2, 0)
    # OpenCV 4.10 keeps positions to 1/1024 of a pixel, so it can round a near tie the other way.
    assert (Warp(True, 7).apply(image) == theirs.numpy()).mean() > 0.995


def test_perspective_is_torchvisions():
    image, moved = noise(40, 40), [[4, 2], [32, 6], [38, 30], [8, 40]]
    corners = [[0, 0], [40, 0], [40, 40], [0, 40]]
    insets = tuple((np.abs(np.subtract(moved, corners)) / 40).ravel())
    theirs = tf.perspective(torch.from_numpy(image).permute(2, 0, 1), corners, moved, fill=None)
    assert_same_pixels(Warp(insets=insets).apply(image), theirs.permute(1, 2, 0))


def test_the_draws_follow_the_recipe():
    rng = np.random.default_rng(0)
    warps = [SubjectDraws.draw(rng, augment=True).warp for _ in range(1000)]
    insets = np.array([warp.insets for warp in warps if warp.insets])
    degrees = [warp.degrees for warp in warps]
    assert 450 < sum(warp.flip for warp in warps) < 550
    assert 450 < len(insets) < 550
    assert (min(degrees), max(degrees)) == pytest.approx((-10, 10), abs=0.1)
    assert (insets.min(), insets.max()) == pytest.approx((0, 0.25), abs=0.01)
    assert SubjectDraws.draw(rng, augment=False).warp == Warp()


@pytest.mark.parametrize("mode", ["L", "P", "LA", "RGB", "RGBA"])
def test_an_id_map_in_any_grey_form(mode):
    image = Image.fromarray(IDS).convert(mode)
    if mode == "P":
        image.putpalette(noise(1, 256).tobytes())
    assert decode_id_map(Blob(encode(image), "a")).tolist() == IDS.tolist()


def test_id_maps_of_1_and_16_bits():
    assert decode_id_map(Blob(encode(IDS > 0), "a")).tolist() == [[0, 1, 1], [1, 1, 0]]
    wide = IDS.astype(np.uint16) * 300
    assert decode_id_map(Blob(encode(wide), "a")).tolist() == wide.tolist()


def test_colours_are_not_ids():
    with pytest.raises(BadSampleError, match="not an id map"):
        decode_id_map(Blob(encode(noise(4, 4)), "a"))
