"""A small synthetic data set in the layout of `QuadrupedDataModule`."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from lit_data.arrays import Array
from lit_data.plans.seeding import keyed_generator
from lit_data.testing.scenes import COLORS, Scene, draw_scene

_FRAME_SIZE = (90, 160)
_SEQUENCE_CATEGORIES = ("giraffe", "horse")
_FEW_SHOT_CATEGORIES = ("cat", "cow")
_STEP = (3, 1)  # How far the box moves from frame to frame.


def write_quadruped_data(
    root: str | Path,
    *,
    sequences: int = 2,
    frames: int = 20,
    few_shot_images: int = 12,
    size: int = 64,
    feature_channels: int = 16,
    seed: int = 0,
) -> Path:
    """Draw four-legged animals on sky and grass, and write them as the published tree.

    Giraffes and horses are sequences in `large_scale`, with one more each for validation and for
    test. Cats and cows are single images in `few_shot_drawn`, and the cats have back views.

    Args:
        root: The folder to write to. It is made if need be.
        sequences: Training sequences in each category.
        frames: Frames in a sequence.
        few_shot_images: Images in each few-shot category.
        size: The side of a crop.
        feature_channels: The channels in the feature files.
        seed: Decides the drawings.

    Returns:
        The root.
    """
    root = Path(root).expanduser()
    for label, category in enumerate(_SEQUENCE_CATEGORIES):
        names = [f"train/seq_{number:03}" for number in range(sequences)]
        for name in (*names, "val/seq_000", "test/seq_000"):
            folder = _Folder(root / "large_scale" / category / name, size, feature_channels)
            folder.write_sequence(keyed_generator(seed, category, name), frames, label)
    counts = {f"few_shot_drawn/{name}": few_shot_images for name in _FEW_SHOT_CATEGORIES}
    for name, count in (counts | {"few_shot_drawn_back/cat": 3}).items():
        folder = _Folder(root / name / "train", size, feature_channels)
        for number in range(count):
            _, image, mask, box = _draw_animal(keyed_generator(seed, name, number))
            folder.write_frame(number, image, mask, box)
    return root


class _Folder:
    """Writes the files of one folder's frames."""

    def __init__(self, path: Path, size: int, feature_channels: int) -> None:
        self.path, self.size, self.feature_channels = path, size, feature_channels
        path.mkdir(parents=True, exist_ok=True)

    def write_sequence(self, rng: np.random.Generator, frames: int, label: int) -> None:
        """Move a box to and fro over one image, which makes the flow exact."""
        scene, image, mask, (x, y, side) = _draw_animal(rng)
        Image.fromarray(scene.image).save(self.path / "background_frame.jpg", quality=95)
        steps = np.abs((np.arange(frames) + 3) % 12 - 6) - 3
        corners = np.array([x, y]) + steps[:, None] * _STEP
        for number, (left, top) in enumerate(corners.tolist()):
            self.write_frame(number, image, mask, (left, top, side), label)
        for number, move in enumerate(np.diff(corners, axis=0)):
            red, green = np.rint((1 - 2 * move / side) / 2 * 65535)
            bgr = np.full((self.size, self.size, 3), (0, green, red), np.uint16)
            self._file(number, "flow.png").write_bytes(cv2.imencode(".png", bgr)[1].tobytes())

    def write_frame(
        self, number: int, image: Array, mask: Array, box: tuple[int, ...], *label: int
    ) -> None:
        """Write a crop, its mask, its box, its features and its clusters."""
        x, y, side = box
        crop, crop_mask = (
            Image.fromarray(whole)
            .crop((x, y, x + side, y + side))
            .resize((self.size, self.size), Image.Resampling.BILINEAR)
            for whole in (image, mask)
        )
        sharpness = round(float(cv2.Laplacian(np.asarray(crop), cv2.CV_32F).var()), 2)
        values = (number, x, y, side, side, *reversed(_FRAME_SIZE), sharpness, *label)
        small = np.asarray(crop.resize((max(1, self.size // 4),) * 2))
        crop.save(self._file(number, "rgb.png"))
        crop_mask.save(self._file(number, "mask.png"))
        self._file(number, "box.txt").write_text(" ".join(map(str, values)) + "\n")
        sheet = Image.fromarray(np.hstack(list(_feature_tiles(small, self.feature_channels))))
        sheet.save(self._file(number, f"feat{self.feature_channels}.png"))
        Image.fromarray(small // 128 * 255).save(self._file(number, "clusters.png"))

    def _file(self, number: int, suffix: str) -> Path:
        return self.path / f"{number:07}_{suffix}"


def _draw_animal(rng: np.random.Generator) -> tuple[Scene, Array, Array, tuple[int, int, int]]:
    """Return a scene, its image with an animal, the animal's mask, and a square box round it."""
    scene = draw_scene(rng, _FRAME_SIZE, shape_count=0)
    x, y, reach = int(rng.integers(35, 125)), int(rng.integers(40, 60)), int(rng.integers(14, 22))
    head = (x + int(rng.choice([-1, 1])) * reach, y - int(rng.integers(10, 22)))
    mask = np.zeros(_FRAME_SIZE, np.uint8)
    cv2.ellipse(mask, (x, y), (reach, reach // 2), 0, 0, 360, (255,), cv2.FILLED)
    cv2.line(mask, ((x + head[0]) // 2, y), head, (255,), 5)
    cv2.circle(mask, head, 5, (255,), cv2.FILLED)
    for hip in (x + np.array([-0.7, -0.4, 0.4, 0.7]) * reach).astype(int).tolist():
        cv2.line(mask, (hip, y), (hip + int(rng.integers(-4, 5)), y + reach), (255,), 2)
    image = scene.image.copy()
    image[mask > 0] = COLORS[str(rng.choice(list(COLORS)))]
    return scene, image, mask, (x - 2 * reach, y - 2 * reach, 4 * reach)


def _feature_tiles(image: Array, channels: int) -> Iterator[Array]:
    """Yield stand-ins for learned features: the colours, blurred more and more."""
    for tile in range(-(-channels // 3)):
        yield cv2.blur(image, (2 * tile + 1, 2 * tile + 1))
