import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from benchmarks.baselines.super_resolution import fit
from lit_data.transforms.geometry import CENTER, covering_size
from lit_data.views.pixel_work import as_array, covering
from tests.support import assert_same_pixels, noise

sizes = st.tuples(st.integers(1, 5000), st.integers(1, 5000))


def cover_and_crop(image, size, method, place=CENTER):
    return as_array(covering(image, size, method, place).alone())


@given(sizes, sizes)
def test_a_covering_size_fits_one_side_and_truncates_the_other(size, target):
    whole, scale = covering_size(size, target), max(np.divide(target, size))
    assert min(np.subtract(whole, target)) == 0
    assert all(-1e-6 < side * scale - got < 1 for side, got in zip(size, whole, strict=True))


@pytest.mark.parametrize("source", [(90, 61), (61, 90), (20, 33), (48, 32), (300, 40), (1, 1)])
@pytest.mark.parametrize("size", [(48, 32), (31, 31), (1, 1)])
def test_cover_and_crop_equals_pillow(source, size):
    image = noise(*source)
    assert_same_pixels(cover_and_crop(image, size, "lanczos"), fit(Image.fromarray(image), *size))


@pytest.mark.parametrize(("place", "top"), [(0, 0), (0.26, 1), (0.5, 1), (0.51, 2), (0.999, 3)])
def test_places_share_the_offsets_evenly(place, top):
    image = noise(11, 8)
    assert np.array_equal(cover_and_crop(image, (8, 8), "lanczos", (place, place)), image[top:][:8])
