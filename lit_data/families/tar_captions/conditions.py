"""Maps that condition a clip on the camera's path or on a force. All are `[T, H, W, C]` float32."""

import math
import sys
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
import numpy as np

from lit_data.arrays import Array, Size
from lit_data.readers.text import decode_sample_json
from lit_data.storage.files import Blob
from lit_data.transforms.geometry import mirror

Condition = Literal["camera", "wind", "point"]

POINT_SIGMA = 20

# In a mirrored world a vector's x changes sign, and so do the y and z of a cross product.
_SIGNS_WHEN_MIRRORED = {"camera": (1, -1, -1, -1, 1, 1), "wind": (1, -1, 1), "point": (1, 1, 1)}

_Positive = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]
_MatrixRow = tuple[float, float, float, float]


class _Pose(msgspec.Struct):
    transform_matrix: Annotated[list[_MatrixRow], msgspec.Meta(min_length=3, max_length=4)]


class _CameraFile(msgspec.Struct):
    w: _Positive
    h: _Positive
    fl_x: _Positive
    fl_y: _Positive
    frames: list[_Pose]


@dataclass(frozen=True)
class CameraPath:
    """A pinhole camera during a clip.

    Attributes:
        focal_lengths: As fractions of the whole frame's height and of its width.
        poses: `[T, 4, 4]` camera-to-world matrices; the world is the first frame's camera, which
            has x to the right, y down and z ahead.
    """

    focal_lengths: tuple[float, float]
    poses: Array

    @classmethod
    def decode(cls, blob: Blob, frame_numbers: Array) -> "CameraPath":
        """Read the poses of some frames from a `camera_file`."""
        expected = "an object with w, h, fl_x, fl_y and frames[].transform_matrix"
        file = decode_sample_json(blob.data, _CameraFile, blob.name, expected, "bad camera file")
        if (last := frame_numbers.max()) >= len(file.frames):
            detail = f"it has {len(file.frames)} poses, but frame {last} needs one"
            raise blob.fault("bad camera file", detail)

        poses = np.tile(np.eye(4), (len(frame_numbers), 1, 1))
        poses[:, :3] = [file.frames[number].transform_matrix[:3] for number in frame_numbers]
        if not np.isfinite(poses).all() or not np.linalg.det(poses).all():
            raise blob.fault("bad camera file", "a pose is singular or not finite")
        poses[:, 2] *= -1
        poses = poses[:, [1, 0, 2, 3]]
        poses[:, :3, 1:3] *= -1
        return cls((file.fl_y / file.h, file.fl_x / file.w), np.linalg.inv(poses[0]) @ poses)

    def rays(self, grid: Size, shown: tuple[float, float]) -> Array:
        """Return the Plücker ray through each cell's centre: origin x direction, then direction.

        Args:
            grid: The rows and columns of cells.
            shown: The share of the frame's height and of its width that the crop keeps.
        """
        y, x = (
            ((np.arange(cells) + 0.5) / cells - 0.5) * share / focal_length
            for cells, share, focal_length in zip(grid, shown, self.focal_lengths, strict=True)
        )
        ahead = np.stack(np.broadcast_arrays(x, y[:, None], 1.0), axis=-1)
        ahead /= np.linalg.norm(ahead, axis=-1, keepdims=True)
        directions = ahead @ self.poses[:, None, :3, :3].swapaxes(-1, -2)
        moments = np.cross(self.poses[:, None, None, :3, 3], directions)
        return np.concatenate([moments, directions], axis=-1, dtype=np.float32)


def share_of_range(force: float, least: float, greatest: float) -> float:
    """Scale a force so that its range becomes 0..1. An empty range gives its middle."""
    return (force - least) / (greatest - least) if greatest > least else 0.5


def wind_map(length: int, size: Size, strength: float, degrees: float) -> Array:
    """Fill every pixel with the speed in -1..1, and the angle's cosine and sine.

    `strength` is the speed's `share_of_range`, and `length` the number of frames.
    """
    angle = math.radians(degrees)
    pixel = np.array([2 * strength - 1, math.cos(angle), math.sin(angle)], np.float32)
    return np.tile(np.tile(pixel, (size[1], 1)), (length, size[0], 1, 1))


def point_map(
    length: int, size: Size, strength: float, degrees: float, start: tuple[float, float]
) -> Array:
    """Draw, in three equal channels, a Gaussian that moves along a force.

    Args:
        length: The clip's number of frames.
        size: Its height and width.
        strength: The force's `share_of_range`, which moves it by an eighth to half of the width.
        degrees: The force's angle, with y up.
        start: Where it acts, as shares of the width from the left and the height from the bottom.
    """
    (height, width), angle = size, math.radians(degrees)
    travelled = np.linspace(0, width * (1 / 8 + strength * 3 / 8), length)
    across = _gaussians(start[0] * width + travelled * math.cos(angle), width)
    down = _gaussians((1 - start[1]) * height - travelled * math.sin(angle), height)
    rows = down[:, :, None] * across.repeat(3, axis=1)[:, None, :]
    return rows.reshape(length, height, width, 3)


def mirror_condition(condition: Array, kind: Condition) -> Array:
    """Return the condition of the mirrored clip."""
    mirrored = mirror(condition)
    for channel, sign in enumerate(_SIGNS_WHEN_MIRRORED[kind]):
        if sign < 0:
            mirrored[..., channel] *= -1
    return mirrored


def _gaussians(centres: Array, length: int) -> Array:
    exponents = (np.arange(length) - centres[:, None]) ** 2 / (2 * POINT_SIGMA**2)
    # Far tails are cut to 0, as their products would be subnormal floats, which are very slow.
    return np.where(exponents < 40, np.exp(-exponents), 0).astype(np.float32)
