import numpy as np
import pytest
import torch
from torchvision.transforms.functional import adjust_brightness, adjust_hue, to_pil_image

from lit_data.transforms.augmentation import ColorShift, shift_by_mask
from tests.support import noise

IMAGE = noise(20, 30)


@pytest.mark.parametrize(("brightness", "hue"), [(1.2, 0.05), (0.8, -0.1), (2, 0.5), (1, -0.5)])
def test_a_shift_gives_torchvisions_pixels(brightness, hue):
    # Tensors round down, as Pillow images did before Pillow 13.1.
    brighter = adjust_brightness(torch.tensor(IMAGE).permute(2, 0, 1), brightness)
    expected = adjust_hue(to_pil_image(brighter), hue)
    np.testing.assert_array_equal(ColorShift(brightness, hue).apply(IMAGE), expected)


def test_no_shift_changes_nothing():
    np.testing.assert_array_equal(ColorShift(1, 0).apply(IMAGE), IMAGE)


@pytest.mark.parametrize("mask", [noise(20, 30, seed=1)[..., 0], np.zeros((20, 30), np.uint8)])
def test_two_shifts_are_blended_by_the_mask(mask):
    first, second, weight = ColorShift(1.2, 0.05), ColorShift(0.8, -0.1), mask[..., None] / 255
    expected = first.apply(IMAGE) * weight + second.apply(IMAGE) * (1 - weight)
    np.testing.assert_array_equal(shift_by_mask(IMAGE, mask, first, second), expected.round())
