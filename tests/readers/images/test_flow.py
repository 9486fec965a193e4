import cv2
import numpy as np
import pytest

from lit_data import BadSampleError
from lit_data.readers.images.maps import decode_flow
from lit_data.storage.files import Blob


def png(bgr):
    return cv2.imencode(".png", bgr)[1].tobytes()


FLOW = png(np.uint16([[[7, 0, 65535], [7, 32769, 32768]]]))


def test_red_is_x_and_green_is_y_with_all_16_bits():
    flow = decode_flow(Blob(FLOW, "a.png"))
    assert flow.dtype == np.float32
    np.testing.assert_allclose(flow, [[[1, 1 / 65535]], [[-1, 3 / 65535]]], atol=1e-7)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (png(np.zeros((2, 2, 3), np.uint8)), "not 16-bit RGB .it is 8-bit colour"),
        (png(np.zeros((2, 2), np.uint16)), "not 16-bit RGB .it is 16-bit grey"),
        (FLOW[:-20], "damaged image"),
        (b"", "not an image"),
        (png(np.zeros((4, 4, 3), np.uint16)), "image too large"),
    ],
    ids=["8-bit", "grey", "cut", "empty", "large"],
)
def test_any_other_file_is_a_bad_sample(data, message):
    with pytest.raises(BadSampleError, match=message):
        decode_flow(Blob(data, "a.png", max_pixels=10))
