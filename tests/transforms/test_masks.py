import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import interpolate

from lit_data.transforms.masks import best_covered_cell, extent, shrink_segments


@given(st.integers(10, 200), st.integers(10, 200), st.integers(1, 40), st.integers(1, 40))
def test_shrunk_masks_are_torchs(height, width, rows, columns):
    blocks = np.random.default_rng(height).integers(0, 4, (70, 70))
    ids = blocks.repeat(3, axis=0).repeat(3, axis=1)[:height, :width]
    wanted = np.arange(4)
    full = torch.from_numpy(ids == wanted[:, None, None]).float()
    values = interpolate(full[None], (rows, columns), mode="bicubic")[0].numpy()
    ours = shrink_segments(ids, wanted, (rows, columns))
    # Where weights cancel, the sign of the rounding error differs even between builds of torch.
    decided = (values == 0) | (np.abs(values) > 1e-6)
    assert np.array_equal(ours[decided], values[decided] > 0)


def test_extent_and_best_cell():
    mask = np.zeros((40, 60), bool)
    mask[8:14, 28:31] = True
    assert extent(mask) == (28, 8, 30, 13)
    assert best_covered_cell(mask, (4, 6)) == (1, 2)
