"""From a decoded frame to the pixels that a player shows, in 8-bit sRGB.

The curves of HDR are those of ITU-R BT.2100.
"""

from functools import cache, partial
from typing import Any, NamedTuple, cast

import av
import cv2
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import ColorPrimaries, Colorspace, ColorTrc, VideoReformatter
from PIL import Image

from lit_data.arrays import Array, Size
from lit_data.readers.images.decode import to_rgb, transpose_and_flip
from lit_data.storage.files import Blob

PQ, HLG = ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67

_REFERENCE_WHITE = 203  # In nits, as BT.2408 has it.
_HLG_PEAK, _HLG_GAMMA = 1000, 1.2  # The display on which a signal of 75% is that white.
_KNEE = 0.75  # The share of that white from which highlights are rolled off.
_LUMINANCE = np.array([[0.2627, 0.6780, 0.0593]], np.float32)
_TOP = 2**16 - 1
_PIXELS_AT_A_TIME = 2**15  # So that the floats stay in the processor's cache.

# The x and y of red, green, blue and white.
_SRGB = (0.640, 0.330), (0.300, 0.600), (0.150, 0.060), (0.3127, 0.3290)
WIDE_GAMUTS: dict[int, tuple[tuple[float, float], ...]] = {
    ColorPrimaries.BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046), _SRGB[3]),
    ColorPrimaries.SMPTE432: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060), _SRGB[3]),  # P3.
}

_UNSPECIFIED = 2  # FFmpeg's number, for a matrix and for primaries.
_NO_ROTATION = (False, False, False)
_SQUARE_ENOUGH = 0.01  # Scaling to even sides leaves such pixel shapes as 1280:1281.


class ColorSpace(NamedTuple):
    """A frame's transfer function and primaries, by FFmpeg's numbers."""

    transfer: int
    primaries: int

    def to_srgb(self, signal: Array) -> Array:
        """Convert `[H, W, 3]` uint16 RGB to uint8 sRGB."""
        out, rows = np.empty(signal.shape, np.uint8), max(1, _PIXELS_AT_A_TIME // signal.shape[1])
        for top in range(0, len(signal), rows):
            light = self._light(signal[top : top + rows])
            levels = cv2.add(light, (0,) * 4, dtype=cv2.CV_16U)  # It rounds and clips.
            cv2.LUT(levels, _srgb_levels(), dst=out[top : top + rows])
        return out

    def _light(self, signal: Array) -> Array:
        """Return linear light in sRGB's primaries, from 0 to `_TOP`."""
        light: Array = cv2.LUT(signal, _linear_levels(self.transfer))
        gain: Array | float = 1.0
        if self.transfer == HLG:
            gain = cv2.transform(light, _LUMINANCE) ** np.float32(_HLG_GAMMA - 1)
            gain *= _HLG_PEAK / _REFERENCE_WHITE
        light = cv2.transform(light, _matrix_from(self.primaries))
        if self.transfer not in (PQ, HLG):
            return np.asarray(light * _TOP)
        # All channels are dimmed by as much as the brightest, which keeps the hue.
        red, green, blue = cv2.split(light)
        peak = np.maximum(np.maximum(np.maximum(red, green), blue) * gain, _KNEE)
        rolled_off = 1 - (1 - _KNEE) ** 2 / (peak + (1 - 2 * _KNEE))
        scale = gain * rolled_off / peak * _TOP
        return np.asarray(light * cv2.merge([scale] * 3))


@cache
def _linear_levels(transfer: int) -> Array:
    """Return each 16-bit signal's light. White is 1, but for HLG, where the scene's peak is."""
    signal = np.linspace(0, 1, _TOP + 1)
    if transfer == PQ:
        power = signal ** (32 / 2523)
        share = ((power - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * power)) ** (8192 / 1305)
        light = share * 10_000 / _REFERENCE_WHITE
    elif transfer == HLG:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, upper)
    else:  # Other videos' values are taken for sRGB's, so these are too.
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return np.asarray(light, np.float32)


@cache
def _srgb_levels() -> Array:
    light = np.linspace(0, 1, _TOP + 1)
    signal = np.where(light <= 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.asarray(np.rint(signal * 255), np.uint8)


@cache
def _matrix_from(primaries: int) -> Array:
    own = _to_xyz(WIDE_GAMUTS.get(primaries, _SRGB))
    return np.linalg.solve(_to_xyz(_SRGB), own).astype(np.float32)


def _to_xyz(gamut: tuple[tuple[float, float], ...]) -> Array:
    columns = np.array([(x / y, 1, (1 - x - y) / y) for x, y in gamut]).T
    return np.asarray(columns[:, :3] * np.linalg.solve(columns[:, :3], columns[:, 3]))


class Display(NamedTuple):
    """What has to be done to a frame.

    Attributes:
        stored_size: Its height and width.
        width: Its width once its pixels are square.
        rotation: The arguments of `transpose_and_flip`.
        has_alpha: Whether it is to be blended onto a ground.
        colors: Its colour space, if that is to be converted to sRGB.
    """

    stored_size: Size
    width: int
    rotation: tuple[bool, bool, bool]
    has_alpha: bool
    colors: ColorSpace | None

    @classmethod
    def of(cls, frame: av.VideoFrame, pixel_aspect: float, blob: Blob) -> "Display":
        """Look at a frame, given the width / height of its pixels."""
        is_square = abs(pixel_aspect - 1) <= _SQUARE_ENOUGH
        width = frame.width if is_square else max(1, round(frame.width * pixel_aspect))
        blob.check_pixel_count(frame.height, max(width, frame.width), "video")
        rotation = _NO_ROTATION if blob.decoding.orientation == "stored" else _rotation_of(frame)
        has_alpha = blob.decoding.transparency != "drop" and _may_be_transparent(frame.format)
        return cls((frame.height, frame.width), width, rotation, has_alpha, _colors_of(frame, blob))

    @property
    def size(self) -> Size:
        """The height and width that are shown."""
        size = self.stored_size[0], self.width
        return size[::-1] if self.rotation[0] else size

    @property
    def is_as_stored(self) -> bool:
        """Whether converting to RGB is all."""
        is_in_place = self.size == self.stored_size and self.rotation == _NO_ROTATION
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
        return transpose_and_flip(pixels, *self.rotation)


def display_matrix(frame: av.VideoFrame) -> Any:
    """Return the buffer that says how a frame is rotated or mirrored, or None if it has none."""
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


def _rotation_of(frame: av.VideoFrame) -> tuple[bool, bool, bool]:
    """Read the display matrix. Its angle alone would show a mirrored video upside down."""
    if (matrix := display_matrix(frame)) is None:
        return _NO_ROTATION
    (a, b, _), (c, d, _), _ = np.frombuffer(matrix, np.int32).reshape(3, 3).tolist()
    return (True, b < 0, c < 0) if abs(b) > abs(a) else (False, d < 0, a < 0)
