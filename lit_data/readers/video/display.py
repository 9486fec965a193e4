"""From a decoded frame to the pixels that a player shows."""

from functools import partial
from typing import Any, NamedTuple, cast

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import ColorPrimaries, Colorspace, VideoReformatter
from PIL import Image

from lit_data.arrays import Array, Size
from lit_data.readers.images.colors import to_rgb
from lit_data.readers.images.orientation import turned
from lit_data.readers.video.colors import HLG, PQ, WIDE_GAMUTS, ColorSpace
from lit_data.storage.files import Blob

_UNSPECIFIED = 2  # FFmpeg's number, for a matrix and for primaries.
_NO_TURN = (False, False, False)
_SQUARE_ENOUGH = 0.01  # Scaling to even sides leaves such pixel shapes as 1280:1281.


class Display(NamedTuple):
    """What has to be done to a frame.

    Attributes:
        stored_size: Its height and width.
        width: Its width once its pixels are square.
        turn: The arguments of `turned`.
        has_alpha: Whether it is to be blended onto a ground.
        colors: Its colour space, if that is to be converted to sRGB.
    """

    stored_size: Size
    width: int
    turn: tuple[bool, bool, bool]
    has_alpha: bool
    colors: ColorSpace | None

    @classmethod
    def of(cls, frame: av.VideoFrame, pixel_aspect: float, blob: Blob) -> "Display":
        """Look at a frame, given the width / height of its pixels."""
        is_square = abs(pixel_aspect - 1) <= _SQUARE_ENOUGH
        width = frame.width if is_square else max(1, round(frame.width * pixel_aspect))
        blob.check_pixel_count(frame.height, max(width, frame.width), "video")
        turn = _NO_TURN if blob.decoding.orientation == "stored" else _turn_of(frame)
        has_alpha = blob.decoding.transparency != "drop" and _may_be_transparent(frame.format)
        return cls((frame.height, frame.width), width, turn, has_alpha, _colors_of(frame, blob))

    @property
    def size(self) -> Size:
        """The height and width that are shown."""
        size = self.stored_size[0], self.width
        return size[::-1] if self.turn[0] else size

    @property
    def is_as_stored(self) -> bool:
        """Whether converting to RGB is all."""
        is_in_place = self.size == self.stored_size and self.turn == _NO_TURN
        return is_in_place and not self.has_alpha and not self.colors

    def pixels(self, frame: av.VideoFrame, reformatter: VideoReformatter, blob: Blob) -> Array:
        """Return `[H, W, 3]` uint8 RGB."""
        # A frame's own `to_ndarray(format=...)` starts threads, on which forked workers hang.
        reformat = partial(reformatter.reformat, frame, width=self.width, threads=1)
        if self.colors:
            matrix = Colorspace.BT2020 if frame.colorspace == _UNSPECIFIED else None
            form = "rgba64le" if self.has_alpha else "rgb48le"
            signal: Array = reformat(format=form, src_colorspace=matrix).to_ndarray()
            pixels = self.colors.to_srgb(signal[..., :3])
            if self.has_alpha:
                pixels = np.dstack([pixels, (signal[..., 3] >> 8).astype(np.uint8)])
        else:
            pixels = reformat(format="rgba" if self.has_alpha else "rgb24").to_ndarray()
        if self.has_alpha:
            pixels = to_rgb(Image.fromarray(pixels), blob)
        return turned(pixels, *self.turn)


def display_matrix(frame: av.VideoFrame) -> Any:
    """Return the buffer that says how a frame is turned or mirrored, or None if it has none."""
    # `frame.side_data` would make a cycle, which keeps the pixels until the next collection.
    return cast(Any, SideDataContainer)(frame).get("DISPLAYMATRIX")


def _colors_of(frame: av.VideoFrame, blob: Blob) -> ColorSpace | None:
    transfer, primaries = frame.color_trc, frame.color_primaries
    if transfer not in (PQ, HLG):
        is_converted = (
            blob.decoding.srgb and blob.decoding.converts_video and primaries in WIDE_GAMUTS
        )
        return ColorSpace(transfer, primaries) if is_converted else None
    # BT.2100 has one set of primaries and one matrix, so a file need not state them.
    primaries = ColorPrimaries.BT2020 if primaries == _UNSPECIFIED else primaries
    return ColorSpace(transfer, primaries) if blob.decoding.converts_video else None


def _may_be_transparent(form: av.VideoFormat) -> bool:
    return form.has_palette or any(component.is_alpha for component in form.components)


def _turn_of(frame: av.VideoFrame) -> tuple[bool, bool, bool]:
    """Read the display matrix. Its angle alone would turn a mirrored video upside down."""
    if (matrix := display_matrix(frame)) is None:
        return _NO_TURN
    (a, b, _), (c, d, _), _ = np.frombuffer(matrix, np.int32).reshape(3, 3).tolist()
    return (True, b < 0, c < 0) if abs(b) > abs(a) else (False, d < 0, a < 0)
