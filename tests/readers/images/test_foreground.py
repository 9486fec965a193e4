import numpy as np
import pytest
from PIL import Image

from lit_data import BadSampleError
from lit_data.readers.images.maps import decode_foreground
from lit_data.storage.files import Blob
from tests.support import encode, noise

LABELS = np.uint8([[0, 1, 1]])
SOFT = np.uint8([[0, 128, 255]])


def with_palette(indices, colors):
    image = Image.fromarray(indices).convert("P")
    image.putpalette([level for color in colors for level in color])
    return image


HARD_MASKS = {
    "0 and 255": Image.fromarray(LABELS * 255),
    "0 and 1": Image.fromarray(LABELS),
    "one bit": Image.fromarray(LABELS.astype(bool)),
    "coloured palette": with_palette(np.uint8([[0, 1, 2]]), [(0, 0, 0), (128, 0, 0), (0, 9, 0)]),
    "black palette": with_palette(LABELS, [(0, 0, 0)] * 2),
    "white first in the palette": with_palette(1 - LABELS, [(255, 255, 255), (0, 0, 0)]),
    "16-bit ids": Image.fromarray(np.uint16([[0, 1, 700]])),
    "green on black": Image.fromarray(LABELS[..., None] * np.uint8([0, 200, 0])),
}


@pytest.mark.parametrize("kind", HARD_MASKS)
def test_labels_are_foreground(kind):
    mask = decode_foreground(Blob(encode(HARD_MASKS[kind]), "a.png"))
    assert (mask.tolist(), mask.dtype) == ([[0, 255, 255]], np.uint8)


def test_grey_edges_are_kept():
    images = [Image.fromarray(SOFT).convert(mode) for mode in ("L", "LA", "P", "RGB", "RGBA")]
    for image in (*images, Image.fromarray(np.uint16([[0, 32768, 65535]]))):
        np.testing.assert_array_equal(decode_foreground(Blob(encode(image), "a.png")), SOFT)


@pytest.mark.parametrize("color", [[0], [255], [0, 0, 0], [255, 0, 0]])
def test_a_shape_that_is_only_in_the_alpha_channel_is_used(color):
    image = Image.fromarray(np.dstack([np.full((1, 3, len(color)), color, np.uint8), SOFT]))
    np.testing.assert_array_equal(decode_foreground(Blob(encode(image), "a.png")), SOFT)


SHAPE = np.pad(np.ones((20, 30), bool), 10)
PHOTO = noise(*SHAPE.shape)
MARGIN = [(3, 3), (3, 3), (0, 0)]
VIRIDIS = np.uint8([[68, 1, 84], [253, 231, 37]])
WHITE_ON_BLACK = SHAPE * np.uint8(255)
BORDER = np.pad(np.full((36, 46), 255, np.uint8), 2)
CUT_OUT = Image.fromarray(np.dstack([PHOTO, WHITE_ON_BLACK]))
SAVED_SHAPES = {
    "cut-out": encode(CUT_OUT),
    "grey cut-out": encode(CUT_OUT.convert("LA")),
    "cut-out with a palette": encode(CUT_OUT.quantize(256)),
    "cut-out as WebP": encode(CUT_OUT, "WEBP"),
    "cut-out on black": encode(np.asarray(CUT_OUT) * SHAPE[..., None]),
    "mask with a transparent border": encode(np.dstack([WHITE_ON_BLACK, BORDER])),
    "mask whose alpha is 0": encode(np.dstack([WHITE_ON_BLACK, 0 * BORDER])),
    "colour map as the palette": encode(with_palette(np.uint8(SHAPE), VIRIDIS)),
    "sorted palette": encode(with_palette(np.uint8(~SHAPE), [(0, 200, 0), (0, 0, 0)])),
    "bright colour first": encode(with_palette(np.uint8(SHAPE), [(0, 0, 255), (200, 0, 0)])),
    "overlay": encode(SHAPE[..., None] * np.uint8([255, 0, 0, 100])),
    "small ids": encode(SHAPE * (1 + PHOTO[..., 0] % 5)),
    "floats": encode(np.float32(SHAPE), "TIFF"),
}


@pytest.mark.parametrize("kind", SAVED_SHAPES)
def test_the_shape_is_found(kind):
    mask = decode_foreground(Blob(SAVED_SHAPES[kind], "a.png"))
    np.testing.assert_array_equal(mask > 250, SHAPE)
    np.testing.assert_array_equal(mask > 0, SHAPE)


@pytest.mark.parametrize(
    "image",
    [
        VIRIDIS[np.uint8(SHAPE)],
        VIRIDIS[np.zeros_like(SHAPE, int)],
        np.dstack([VIRIDIS[np.uint8(SHAPE)], np.full(SHAPE.shape, 255, np.uint8)]),
        with_palette(np.uint8(~SHAPE), VIRIDIS[::-1]),
        np.uint8(2 - SHAPE),
        PHOTO,
        np.uint8([30, 215])[np.uint8(SHAPE)],
        np.pad(np.pad(VIRIDIS[np.uint8(SHAPE)], MARGIN), MARGIN, constant_values=255),
    ],
    ids=[
        "colour map",
        "empty",
        "as matplotlib saves it",
        "sorted palette",
        "trimap",
        "photo",
        "grey",
        "plot",
    ],
)
def test_a_mask_without_background_is_a_bad_sample(image):
    with pytest.raises(BadSampleError, match=r"a\.png: mask without background"):
        decode_foreground(Blob(encode(image), "a.png"))


def test_the_cut_out_of_a_black_and_white_animal_is_its_alpha():
    disc = np.hypot(*np.mgrid[-20:20, -25:25]) < 15
    data = encode(np.dstack([WHITE_ON_BLACK, disc * np.uint8(255)]))
    np.testing.assert_array_equal(decode_foreground(Blob(data, "a.png")) > 0, disc)


def test_a_damaged_or_huge_mask_is_a_bad_sample():
    with pytest.raises(BadSampleError, match=r"a\.png: damaged image"):
        decode_foreground(Blob(encode(SOFT)[:45], "a.png"))
    with pytest.raises(BadSampleError, match="image too large"):
        decode_foreground(Blob(encode(SOFT), "a.png", max_pixels=2))
