"""Balanced single frames at 256 with flips and no features, from PNG and from JPEG crops."""

from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from benchmarks.baselines.quadruped import PlainFrames
from benchmarks.job import Job, Ours, repeated
from lit_data.readers.images.decode import decode_image
from lit_data.storage.files import Blob

SIDE, CATEGORIES, SEQUENCE_LENGTH = 256, 4, 25
FRAME_WIDTH, FRAME_HEIGHT = 1920, 1080


def frames(photos: list[Path], folder: Path, file_type: str) -> Job:
    """Crops of the photos with drawn masks, placed in full HD frames."""
    root, rng = folder / "crops", np.random.default_rng(0)
    for number, photo in enumerate(repeated(photos[:400])):
        sequence = number // SEQUENCE_LENGTH
        stem = root / f"animal_{sequence % CATEGORIES}/train/{sequence:03}/{number:07}"
        stem.parent.mkdir(parents=True, exist_ok=True)
        with Image.open(photo) as image:
            crop = ImageOps.fit(image.convert("RGB"), (SIDE, SIDE))
        crop.save(f"{stem}_rgb.{file_type}", quality=95)
        Image.fromarray(_draw_mask(rng)).save(f"{stem}_mask.png")
        side = rng.integers(300, 900)
        x, y = (rng.integers(-50, length - side + 50) for length in (FRAME_WIDTH, FRAME_HEIGHT))
        box = (number, x, y, side, side, FRAME_WIDTH, FRAME_HEIGHT, 100.0, sequence % CATEGORIES)
        Path(f"{stem}_box.txt").write_text(" ".join(map(str, box)))
    baseline = PlainFrames(root)

    def decode(number: int) -> None:
        path = baseline.paths[number % len(baseline)]
        decode_image(Blob(path.read_bytes(), path.name))
        Image.open(path.with_name(path.name.replace(f"rgb.{file_type}", "mask.png"))).load()

    return Job(Ours("QuadrupedDataModule", {"root": root, "flip": True}), baseline, decode)


def _draw_mask(rng: np.random.Generator) -> np.ndarray:
    """Draw a body, a neck and four legs that span most of the crop."""
    mask = np.zeros((SIDE, SIDE), np.uint8)
    radii = rng.integers((60, 25), (85, 40)).tolist()
    cv2.ellipse(mask, (120, 120), radii, rng.uniform(-15, 15), 0, 360, 255, cv2.FILLED)
    cv2.line(mask, (170, 115), rng.integers((195, 50), (220, 110)).tolist(), 255, 26)
    for hip in (70, 90, 150, 170):
        cv2.line(mask, (hip, 130), (hip + int(rng.integers(-20, 20)), 210), 255, 10)
    return mask


JOBS = {
    "quadruped": partial(frames, file_type="png"),
    "quadruped-jpeg": partial(frames, file_type="jpg"),
}
