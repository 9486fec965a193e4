import cv2
import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from benchmarks.baselines.super_resolution import gaussian
from lit_data import Degradation, LitDataError
from lit_data.transforms.degradation import Blur, DrawnDegradation, blur_and_shrink, degrade
from tests.support import assert_same_pixels, noise

sides, sigmas = st.integers(1, 70), st.floats(0.1, 12)


def degraded(image, drawn):
    return degrade(image, drawn, drawn.draw_noise(image.shape[:2], np.random.default_rng(0)))


@given(
    sides,
    sides,
    st.floats(1, 12),
    st.sampled_from([1, 7, 41]),
    sigmas,
    st.none() | sigmas,
    st.floats(-4, 4),
)
@example(1, 1, 1.0, 41, 12.0, None, 0.0)
@example(1, 30, 1.0, 41, 0.1, 12.0, 1.0)
def test_the_fast_blur_equals_opencvs(height, width, scale, side, sigma_x, sigma_y, angle):
    image, blur = noise(height, width), Blur(side, sigma_x, sigma_y or sigma_x, angle)
    size = max(1, int(height // scale)), max(1, int(width // scale))
    expected = cv2.resize(cv2.filter2D(np.float64(image), -1, gaussian(*blur)), size[::-1])
    assert_same_pixels(blur_and_shrink(image, blur, size), expected, mean=0.002, most=0.01)


@pytest.mark.parametrize("sigma_y", [3, 5])
def test_the_blur_ignores_the_settings_of_a_training_script(sigma_y):
    arguments = noise(200, 300), Blur(41, 3, sigma_y, 1), (150, 225)
    expected = blur_and_shrink(*arguments)
    try:
        torch.set_float32_matmul_precision("medium")
        with torch.autocast("cpu"):
            assert np.array_equal(blur_and_shrink(*arguments), expected)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_the_default_draws_fill_their_ranges():
    rng = np.random.default_rng(0)
    draws = [Degradation().draw(rng).as_fields() for _ in range(4000)]
    values = {name: np.array([draw[name] for draw in draws]) for name in draws[0]}
    isotropic = values["sigma_x"] == values["sigma_y"]
    assert isotropic.mean() == pytest.approx(0.5, abs=0.03)
    assert not values["angle"][isotropic].any()
    assert set(values["jpeg_quality"]) == set(range(30, 100))
    ranges = {
        "sigma_x": (0.1, 12),
        "sigma_y": (0.1, 12),
        "angle": (-np.pi, np.pi),
        "scale": (1, 12),
        "noise_sigma": (0, 15),
    }
    for name, (low, high) in ranges.items():
        counts, _ = np.histogram(values[name][~isotropic], 5, (low, high))
        assert counts.sum() == (~isotropic).sum()
        assert counts / counts.sum() == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize(
    ("stage", "fields"),
    [
        ("blur_sigma", {"sigma_x", "sigma_y", "angle"}),
        ("scale", {"scale"}),
        ("noise_sigma", {"noise_sigma"}),
        ("jpeg_quality", {"jpeg_quality"}),
    ],
)
def test_a_stage_that_is_off_leaves_the_others_draws(stage, fields):
    whole = Degradation().draw(np.random.default_rng(0))
    partial = Degradation(**{stage: None}).draw(np.random.default_rng(0))
    assert partial.as_fields() == {k: v for k, v in whole.as_fields().items() if k not in fields}
    results = (degraded(noise(60, 60), d) for d in (whole, partial))
    assert not np.array_equal(*results)


def test_equal_ends_fix_a_value():
    fixed = Degradation(blur_sigma=[2, 2], jpeg_quality=[50, 50], isotropic_probability=0)
    drawn = fixed.draw(np.random.default_rng(0))
    assert (drawn.blur.sigma_x, drawn.blur.sigma_y, drawn.jpeg_quality) == (2, 2, 50)
    assert fixed.blur_sigma == (2.0, 2.0)


def test_noise_is_gaussian_in_levels_separate_for_each_channel_and_clipped():
    def noisy(level):
        image = np.full((100, 100, 3), level, np.uint8)
        return degraded(image, DrawnDegradation(noise_sigma=10))

    grey = noisy(128).reshape(-1, 3)
    assert grey.mean(axis=0) == pytest.approx(128, abs=0.3)
    assert np.cov(grey.T) == pytest.approx(100 * np.eye(3), abs=4)
    assert np.array_equal(noisy(0), np.maximum(noisy(128), 128) - 128)


def test_an_image_smaller_than_the_scale_shrinks_to_one_pixel():
    drawn = DrawnDegradation(Blur(41, 1, 2, 0), 12, 5, 30)
    result = degraded(noise(5, 7), drawn)
    assert result.shape == (5, 7, 3)
    assert (result == result[0, 0]).all()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("blur_sigma", (0, 1)),
        ("blur_sigma", (3, 2)),
        ("blur_angle", None),
        ("blur_kernel_size", 40),
        ("isotropic_probability", 50),
        ("scale", 4),
        ("scale", (0.5, 2)),
        ("scale", (1, float("inf"))),
        ("noise_sigma", (0, "15")),
        ("jpeg_quality", (30, 101)),
        ("jpeg_quality", (30.5, 90)),
    ],
)
def test_a_bad_range_is_named(name, value):
    with pytest.raises(LitDataError, match=f"`{name}` must be"):
        Degradation(**{name: value})
