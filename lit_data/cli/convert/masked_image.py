"""Decoding an image and its mask so that both are upright."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from lit_data.arrays import Array, size_of
from lit_data.cli.convert.masked_folder import Pair
from lit_data.cli.convert.source_folder import SourceFolder
from lit_data.readers.images.decode import decode_image, size_mismatch
from lit_data.readers.images.orientation import orientation_of, oriented
from lit_data.storage.files import Blob

Orientation = Literal["auto", "upright", "stored"]
"""Which pixels masks were drawn on, where metadata turns a photo and leaves its size as it is."""


class MaskedImage(NamedTuple):
    """An upright image and its mask.

    Attributes:
        image: `[H, W, 3]` uint8 RGB.
        mask: `[H, W]`, as its decoder gave it.
        file: The image's file, if a loader that knows the mask's size would read it this way up.
    """

    image: Array
    mask: Array
    file: bytes | None


def read_masked_image(
    source: SourceFolder, pair: Pair, decode_mask: Callable[[Blob], Array], orientation: Orientation
) -> MaskedImage:
    """Read a pair, or raise `BadSampleError` if the mask does not fit the image."""
    limit = source.storage.max_member_size
    image_file, mask_file = source.read_file(pair.image, limit), source.read_file(pair.mask, limit)
    turn, mask_turn = orientation_of(image_file), orientation_of(mask_file)
    stored, mask = decode_image(image_file), decode_mask(mask_file)
    image = oriented(stored, turn)
    size_tells = size_of(image) != size_of(stored)

    # Tools differ in whether they turn a photo before a mask is drawn on it.
    if turn != 1 and mask_turn == 1 and size_of(mask) == size_of(stored):
        if not size_tells and orientation == "auto":
            raise image_file.fault(
                "unclear orientation",
                "its metadata turns it, and the mask fits either way up; pass --orientation "
                "upright if it was drawn on the photo as viewers show it, or else stored",
            )
        mask_turn = turn if size_tells or orientation == "stored" else 1
    mask = oriented(mask, mask_turn)
    if size_of(mask) != size_of(image):
        raise size_mismatch(pair.mask, mask.shape, image.shape)
    return MaskedImage(image, mask, image_file.data if turn == 1 or size_tells else None)
