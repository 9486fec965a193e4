import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lit_data.transforms.geometry import fitted_size, mirror, resize
from lit_data.views.pixel_work import as_array, letterboxed
from tests.support import assert_same_pixels, noise

sides = st.integers(4, 150)


@pytest.mark.skipif(int(Image.__version__.split(".")[0]) < 13, reason="another order of passes")
@given(sides, sides, sides, sides, st.sampled_from(["bilinear", "bicubic"]))
def test_resizing_agrees_with_pillow(height, width, new_height, new_width, method):
    image = noise(height, width)
    expected = Image.fromarray(image).resize(
        (new_width, new_height), Image.Resampling[method.upper()]
    )
    assert_same_pixels(resize(image, (new_height, new_width), method), expected)


@given(*[st.integers(1, 30)] * 4, st.integers(1, 5))
def test_the_way_an_image_is_stored_never_shows(height, width, new_height, new_width, channels):
    image = np.dstack([noise(height, width), noise(height, width, seed=1)])[..., :channels]
    size = new_height, new_width
    alone = np.dstack([resize(image[..., [n]], size, "bicubic") for n in range(channels)])
    for planar in (False, True):
        resized = resize(image, size, "bicubic", planar=planar)
        assert np.array_equal(resized, alone)
        assert np.array_equal(mirror(resized), alone[:, ::-1])
        assert np.array_equal(resize(resized, (7, 9), "bicubic"), resize(alone, (7, 9), "bicubic"))


def test_sizes_round_half_to_even_and_keep_a_pixel():
    assert [fitted_size((n, 20), 10) for n in (5, 7)] == [(2, 10), (4, 10)]
    assert fitted_size((1, 1000), 10) == (1, 10)


@pytest.mark.parametrize(("centered", "rows"), [(False, [0, 1, 2]), (True, [1, 2, 3])])
def test_letterboxing_pads_with_black(centered, rows):
    square = as_array(letterboxed(np.full((6, 12, 3), 200, np.uint8), 6, centered=centered))
    assert np.flatnonzero(square.any(axis=(1, 2))).tolist() == rows
    assert (square[rows] == 200).all()


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, bool])
@pytest.mark.parametrize("shape", [(4, 5, 3), (2, 4, 5, 1), (2, 3, 200), (0, 3, 3, 2)])
def test_mirroring_reverses_the_columns(shape, dtype):
    array = np.random.default_rng(0).integers(0, 3, shape).astype(dtype)
    assert np.array_equal(mirror(array), array[..., ::-1, :])
