"""Text-to-image and super-resolution, written plainly. The tests use them as oracles."""

import json
import math
import random
from collections import defaultdict
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.functional import pil_to_tensor


def fit(image: Image.Image, height: int, width: int) -> Image.Image:
    """Resize an image to cover a size, and crop the centre."""
    covering = (
        max(width, image.width * height // image.height),
        max(height, image.height * width // image.width),
    )
    left, top = (covering[0] - width) // 2, (covering[1] - height) // 2
    return image.resize(covering, Image.LANCZOS).crop((left, top, left + width, top + height))


def gaussian(size: int, sigma_x: float, sigma_y: float, angle: float) -> np.ndarray:
    """Return a rotated Gaussian kernel."""
    turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    precision = np.linalg.inv(turn @ np.diag([sigma_x**2, sigma_y**2]) @ turn.T)
    grid = np.dstack(np.meshgrid(*[np.arange(size) - size // 2] * 2))
    kernel = np.exp(-0.5 * (grid @ precision * grid).sum(axis=2))
    return kernel / kernel.sum()


def degrade(
    image: np.ndarray, kernel: np.ndarray, scale: float, noise: float, quality: int
) -> np.ndarray:
    """Blur, shrink, add noise to, compress and enlarge float RGB in 0..1."""
    height, width = image.shape[:2]
    small = cv2.resize(cv2.filter2D(image, -1, kernel), (int(width // scale), int(height // scale)))
    small += np.random.default_rng().standard_normal(small.shape, np.float32) * (noise / 255)
    levels = cv2.cvtColor(np.uint8((small.clip(0, 1) * 255).round()), cv2.COLOR_RGB2BGR)
    _, encoded = cv2.imencode(".jpg", levels, [cv2.IMWRITE_JPEG_QUALITY, quality])
    decoded = cv2.cvtColor(cv2.imdecode(encoded, cv2.IMREAD_COLOR), cv2.COLOR_BGR2RGB)
    return cv2.resize(np.float32(decoded) / 255, (width, height))


def degrade_at_random(image: np.ndarray) -> Tensor:
    """Degrade uint8 RGB by the default ranges, and return `[3, H, W]` in -1..1."""
    sigma_x = random.uniform(0.1, 12)
    sigma_y = sigma_x if random.random() < 0.5 else random.uniform(0.1, 12)
    kernel = gaussian(41, sigma_x, sigma_y, random.uniform(-math.pi, math.pi))
    draws = random.uniform(1, 12), random.uniform(0, 15), random.randint(30, 99)
    return torch.from_numpy(degrade(np.float32(image) / 255, kernel, *draws) * 2 - 1).movedim(2, 0)


class PlainTextToImage(Dataset):
    """An image at the size of its bucket, with one of its captions."""

    def __init__(self, metadata: Path, sizes: dict[float, tuple[int, int]]) -> None:
        self.records = [json.loads(line) for line in metadata.read_text().splitlines()]
        ratios = [min(sizes, key=lambda r: abs(r - row["h_div_w"])) for row in self.records]
        self.sizes = [sizes[ratio] for ratio in ratios]

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"image": symmetric(self.image(index)), "caption": self.caption(index)}

    def image(self, index: int) -> Image.Image:
        """Read and fit an image."""
        return fit(Image.open(self.records[index]["image_path"]).convert("RGB"), *self.sizes[index])

    def caption(self, index: int) -> str:
        """Draw a caption."""
        return self.records[index]["text" if random.random() < 0.2 else "long_caption"]

    def batches(self, batch_size: int) -> list[list[int]]:
        """Return shuffled, full batches that each keep to one size."""
        buckets = defaultdict(list)
        for index in random.sample(range(len(self)), len(self)):
            buckets[self.sizes[index]].append(index)
        batches = [
            bucket[start : start + batch_size]
            for bucket in buckets.values()
            for start in range(0, len(bucket) - batch_size + 1, batch_size)
        ]
        return random.sample(batches, len(batches))


class PlainSuperResolution(PlainTextToImage):
    """The same, mirrored half of the time, with a degraded copy."""

    def __getitem__(self, index: int) -> dict[str, Any]:
        image = self.image(index)
        if random.random() < 0.5:
            image = image.transpose(Image.FLIP_LEFT_RIGHT)
        return {
            "image": symmetric(image),
            "low_quality": degrade_at_random(np.asarray(image)),
            "caption": self.caption(index),
        }


def symmetric(image: Image.Image) -> Tensor:
    """Return `[3, H, W]` in -1..1."""
    return pil_to_tensor(image).float().div_(127.5).sub_(1)
