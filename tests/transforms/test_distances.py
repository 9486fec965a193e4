import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from lit_data.transforms.masks import mask_distances


def brute_force(targets):
    if not targets.any():
        return np.full(targets.shape, np.hypot(*targets.shape))
    offsets = np.argwhere(np.ones_like(targets))[:, None] - np.argwhere(targets)
    return np.sqrt((offsets**2).sum(axis=2).min(axis=1)).reshape(targets.shape)


SHAPES = array_shapes(min_dims=2, max_dims=2, max_side=14)


@given(arrays(np.uint8, SHAPES, elements=st.sampled_from([0, 1, 254, 255])))
def test_distances_are_exact(mask):
    expected = np.float32([brute_force(mask < 255), brute_force(mask > 0)])
    np.testing.assert_array_equal(mask_distances(mask[None])[0], expected)


def test_the_thread_count_changes_no_bit():
    masks = cv2.circle(np.zeros((256, 256), np.uint8), (90, 150), 70, 255, cv2.FILLED)[None]
    threads, uses_ipp, results = cv2.getNumThreads(), cv2.ipp.useIPP(), set()
    try:
        for count in (0, 1, 2):
            cv2.setNumThreads(count)
            results.add(mask_distances(masks).tobytes())
    finally:
        cv2.setNumThreads(threads)
    assert len(results) == 1
    assert cv2.ipp.useIPP() == uses_ipp
