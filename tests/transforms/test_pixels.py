import numpy as np
import pytest
import torch
from torchvision.transforms.functional import normalize

from lit_data import LitDataError, Normalization
from lit_data.transforms.pixels import CLIP, IMAGENET, SYMMETRIC, UNIT, write_levels

EVERY_LEVEL = torch.arange(256, dtype=torch.uint8).repeat(3, 3, 2)[..., :499].contiguous()


@pytest.mark.parametrize("normalization", [CLIP, IMAGENET, SYMMETRIC, UNIT])
def test_both_ways_agree_exactly_and_are_torchvisions(normalization):
    written = np.empty(EVERY_LEVEL.shape, np.float32)
    write_levels(normalization, EVERY_LEVEL.numpy(), written)
    applied = normalization.apply(EVERY_LEVEL)
    assert np.array_equal(written, applied.numpy())
    expected = normalize(EVERY_LEVEL / 255, normalization.mean, normalization.std)
    torch.testing.assert_close(applied, expected, atol=1e-6, rtol=0)
    assert np.array_equal(normalization.undo(written), EVERY_LEVEL.numpy())


@pytest.mark.parametrize(("normalization", "black"), [(UNIT, 0), (SYMMETRIC, -1)])
def test_values_keep_to_their_range(normalization, black):
    values = normalization.apply(EVERY_LEVEL)
    assert values.min() == black
    assert values.max() <= 1


@pytest.mark.parametrize(
    ("mean", "std"),
    [((0.5,), (0,)), ((0, 0), (1,)), (0.5, 0.5), ((), ()), ((np.nan,), (1,)), (("a",), (1,))],
)
def test_unusable_values_are_refused(mean, std):
    with pytest.raises(LitDataError, match="`std`"):
        Normalization(mean, std)
