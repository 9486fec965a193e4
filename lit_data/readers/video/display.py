"""From a decoded frame to the pixels that a player shows."""

from typing import Any, NamedTuple, cast

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import ColorTrc, VideoReformatter
from PIL import Image

from lit_data.ambiguities import note_ambiguity
from lit_data.arrays import Array, Size
from lit_data.readers.images.colors import to_rgb
from lit_data.readers.images.orientation import turned
from lit_data.storage.files import Blob

_HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)  # PQ and HLG.
_NO_TURN = (False, False, False)
_SQUARE_ENOUGH = 0.01  # Scaling to even sides leaves such pixel shapes as 1280:1281.


class Display(NamedTuple):
    """What has to be done to a frame.

    Attributes:
        stored_size: Its height and width.
        width: Its width once its pixels are square.
        turn: The arguments of `turned`.
        has_alpha: Whether it is to be blended onto a ground.
    """

    stored_size: Size
    width: int
    turn: tuple[bool, bool, bool]
    has_alpha: bool

    @classmethod
    def of(cls, frame: av.VideoFrame, pixel_aspect: float, blob: Blob) -> "Display":
        """Look at a frame, given the width / height of its pixels."""
        is_square = abs(pixel_aspect - 1) <= _SQUARE_ENOUGH
        width = frame.width if is_square else max(1, round(frame.width * pixel_aspect))
        blob.check_pixel_count(frame.height, max(width, frame.width), "video")
        if frame.color_trc in _HDR:
            advice = "It is read as stored, which looks washed out. Tone-map it to BT.709 first."
            note_ambiguity(blob.name, "HDR video", advice)
        turn = _NO_TURN if blob.decoding.orientation == "stored" else _turn_of(frame)
        has_alpha = blob.decoding.transparency != "drop" and _may_be_transparent(frame.format)
        return cls((frame.height, frame.width), width, turn, has_alpha)

    @property
    def size(self) -> Size:
        """The height and width that are shown."""
        size = self.stored_size[0], self.width
        return size[::-1] if self.turn[0] else size

    @property
    def is_as_stored(self) -> bool:
        """Whether converting to RGB is all."""
        return self.size == self.stored_size and self.turn == _NO_TURN and not self.has_alpha

    def pixels(self, frame: av.VideoFrame, reformatter: VideoReformatter, blob: Blob) -> Array:
        """Return `[H, W, 3]` uint8 RGB."""
        # A frame's own `to_ndarray(format=...)` starts threads, on which forked workers hang.
        form = "rgba" if self.has_alpha else "rgb24"
        pixels = reformatter.reformat(frame, width=self.width, format=form, threads=1).to_ndarray()
        if self.has_alpha:
            pixels = to_rgb(Image.fromarray(pixels), blob)
        return turned(pixels, *self.turn)


def _may_be_transparent(form: av.VideoFormat) -> bool:
    return form.has_palette or any(component.is_alpha for component in form.components)


def _turn_of(frame: av.VideoFrame) -> tuple[bool, bool, bool]:
    """Read the display matrix. Its angle alone would turn a mirrored video upside down."""
    # `frame.side_data` would make a cycle, which keeps the pixels until the next collection.
    matrix = cast(Any, SideDataContainer)(frame).get("DISPLAYMATRIX")
    if matrix is None:
        return _NO_TURN
    (a, b, _), (c, d, _), _ = np.frombuffer(matrix, np.int32).reshape(3, 3).tolist()
    return (True, b < 0, c < 0) if abs(b) > abs(a) else (False, d < 0, a < 0)
