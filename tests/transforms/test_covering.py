import runpy
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from benchmarks.baselines.super_resolution import fit
from lit_data.transforms import resizing
from lit_data.transforms.geometry import CENTER, covering_size
from lit_data.transforms.resizing import resize
from lit_data.views.description import covering
from lit_data.views.in_worker import as_array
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


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_torch_without_lanczos_gives_the_same_pixels(channels, monkeypatch):
    image = np.dstack([noise(50, 70), noise(50, 70, seed=1)])[..., :channels]
    expected = resize(image, (30, 44), "lanczos")

    def without_lanczos(*_, **__):
        raise ValueError("Anti-alias option is restricted to bilinear and bicubic modes")

    monkeypatch.setattr("torch.nn.functional.interpolate", without_lanczos)
    afresh = runpy.run_path(resizing.__file__)  # The imported module remembers what torch has.
    assert_same_pixels(afresh["resize"](image, (30, 44), "lanczos"), expected)


def test_torchs_own_lanczos_is_used_where_there_is_one():
    with mock.patch.object(Image.Image, "resize", autospec=True) as pillows:
        pillows.side_effect = lambda image, size, _: Image.new("RGB", size)
        resize(noise(50, 70), (30, 44), "lanczos")
    assert pillows.called != ("lanczos" in resizing.interpolate.__doc__)
