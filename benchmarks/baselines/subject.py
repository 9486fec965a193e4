"""Subject prompts from detector-style shards, written plainly. The tests use it as an oracle."""

import io
import json
import math
import random
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from open_clip.tokenizer import SimpleTokenizer
from PIL import Image, ImageDraw
from torch import Tensor
from torch.utils.data import Dataset
from torchvision import transforms
from torchvision.transforms import functional as tf

from benchmarks.baselines.region import CLIP

NEAREST = transforms.InterpolationMode.NEAREST
AUGMENT = transforms.Compose(
    [
        transforms.RandomHorizontalFlip(),
        transforms.RandomRotation(10),
        transforms.RandomPerspective(0.5),
    ]
)


def area(x0: float, y0: float, x1: float, y1: float) -> float:
    """Return the area of a box, or 0 if it is empty."""
    return max(0, x1 - x0) * max(0, y1 - y0)


def passes_json_tests(entry: dict, caption: str, size: tuple[int, int]) -> bool:
    """Test a box's size, shape, logit and label."""
    x0, y0, x1, y1 = entry["box"]
    fits = 0.08 < area(*entry["box"]) / math.prod(size) < 0.7 and 0.3 < (x1 - x0) / (y1 - y0) < 3
    return fits and entry["logit"] > 0.3 and " " not in entry["label"] and entry["label"] in caption


def subjects_of(entries: list[dict], ids: np.ndarray) -> list[dict]:
    """Keep the boxes that one id dominates and that overlap no better one."""
    kept: list[dict] = []
    for entry in sorted(entries, key=lambda entry: -entry["logit"]):
        box = entry["box"]
        inside = ids[int(box[1]) : int(box[3]), int(box[0]) : int(box[2])]
        values, counts = np.unique(inside, return_counts=True)
        if not 2 <= len(values) <= 5 or counts.max() < 0.6 * inside.size:
            continue
        value = values[(counts * (values > 0)).argmax()]
        overlaps = [
            area(*map(max, box[:2], other[:2]), *map(min, box[2:], other[2:]))
            / min(area(*box), area(*other))
            for other in (each["box"] for each in kept)
        ]
        if (ids == value).sum() <= inside.size and max(overlaps, default=0) <= 0.8:
            kept.append(entry | {"id": value})
    return kept


def filled(mask: np.ndarray) -> np.ndarray:
    """Fill the holes of a mask along rows and columns."""
    rows, columns = mask.cumsum(1, np.int16), mask.cumsum(0, np.int16)
    return (rows > 0) & (rows < rows[:, -1:]) & (columns > 0) & (columns < columns[-1])


class PlainSubjects(Dataset):
    """Filters while it loads: a rejected sample is followed by the next.

    `pick(low, high)` and `augment` make all random choices, so that a test can pin them.
    """

    def __init__(
        self,
        shards: Path,
        backgrounds: Path | None,
        size: int = 512,
        subject_size: int = 224,
        pick: Callable[[int, int], int] = random.randint,
        augment: Callable[[Tensor], Tensor] = AUGMENT,
    ) -> None:
        self.size, self.subject_size, self.pick, self.augment = size, subject_size, pick, augment
        self.backgrounds = sorted(backgrounds.iterdir()) if backgrounds else []
        self.tokenizer = SimpleTokenizer()
        self.members: dict[str, tuple[Path, tarfile.TarInfo]] = {}
        for shard in sorted(shards.glob("*.tar")):
            with tarfile.open(shard) as tar:
                self.members |= {member.name: (shard, member) for member in tar}
        self.keys = [name[:-4] for name in self.members if name.endswith(".jpg")]

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> dict[str, Any]:
        for _ in range(1000):
            if sample := self.load(self.keys[index]):
                return sample
            index = random.randrange(len(self))
        raise ValueError("Hardly any sample is accepted.")

    def load(self, key: str) -> dict[str, Any] | None:
        """Return a sample, or None if it is rejected."""
        content, image = json.load(self.open(f"{key}.json")), Image.open(self.open(f"{key}.jpg"))
        caption, entries = content["caption"], content["mask"][1:]
        candidates = [entry for entry in entries if passes_json_tests(entry, caption, image.size)]
        if not candidates:
            return None
        ids = Image.open(self.open(f"{key}.png"))
        if not (subjects := subjects_of(candidates, np.asarray(ids))):
            return None
        image = image.convert("RGB")
        if (tf.to_tensor(image) > 0.9).all(0).float().mean() > 0.1:
            return None

        square = self.cropper(image.size, np.array([entry["box"] for entry in entries], int))
        pixels, segmentation = tf.to_tensor(square(image)), np.array(square(ids, NEAREST))
        images = torch.zeros(2, 3, self.subject_size, self.subject_size)
        masks, boxes, labels = torch.zeros(2, self.size, self.size), torch.zeros(2, 4), []
        for subject in subjects:
            drawn = Image.new("L", image.size)
            ImageDraw.Draw(drawn).rectangle(list(map(int, subject["box"])), fill=255)
            x0, y0, x1, y1 = np.array(square(drawn, NEAREST).getbbox() or [0] * 4) - (0, 0, 1, 1)
            slot = len(labels)
            if slot < 2 and area(x0, y0, x1, y1) > 200 and 0.3 < (y1 - y0) / (x1 - x0) < 3:
                masks[slot] = torch.from_numpy(filled(segmentation == subject["id"]))
                images[slot] = self.cut_out(pixels[:, y0:y1, x0:x1], masks[[slot], y0:y1, x0:x1])
                boxes[slot] = torch.tensor([x0, y0, x1, y1]) / self.size
                labels.append(subject["label"])
        if not labels:
            return None

        prompt = caption.strip() + "".join(f", the {label} is sks" for label in labels)
        tokens = self.tokenizer([prompt])[0]
        tokens[tokens.argmax() :] = self.tokenizer.eot_token_id
        return {
            "image": pixels,
            "prompt": prompt,
            "tokens": tokens,
            "segmentation": torch.from_numpy(segmentation[None]) / 255,
            "subject_images": images,
            "subject_masks": masks,
            "subject_boxes": boxes,
            "subject_valid": torch.arange(2) < len(labels),
            "subject_token_mask": tokens == self.tokenizer.encoder["sks</w>"],
        }

    def open(self, name: str) -> io.BytesIO:
        """Read one member."""
        shard, member = self.members[name]
        with shard.open("rb") as file:
            file.seek(member.offset_data)
            return io.BytesIO(file.read(member.size))

    def cropper(self, size: tuple[int, int], boxes: np.ndarray) -> Callable[..., Image.Image]:
        """Return a function that cuts the same square out of the image and its maps."""
        side = min(size)
        low = np.maximum(boxes[:, 2:].max(0) - side, 0)
        high = np.minimum(boxes[:, :2].min(0), np.array(size) - side)
        if (low > high).any():
            return lambda image, *how: tf.center_crop(tf.resize(image, self.size, *how), self.size)
        x, y = map(self.pick, low.tolist(), high.tolist())
        return lambda image, *how: tf.resized_crop(image, y, x, side, side, [self.size] * 2, *how)

    def cut_out(self, pixels: Tensor, mask: Tensor) -> Tensor:
        """Put a subject on white or on a background, augment it and normalise it."""
        side, (height, width) = self.subject_size, mask.shape[1:]
        if self.backgrounds:
            file = self.backgrounds[self.pick(0, len(self.backgrounds) - 1)]
            image = self.crop(tf.to_tensor(tf.resize(Image.open(file).convert("RGB"), side)))
            scale = math.sqrt(side * side / 2 / (height * width))
            height, width = min(side, int(height * scale)), min(side, int(width * scale))
            pixels, mask = tf.resize(pixels, [height, width]), tf.resize(mask, [height, width])
            y, x = self.pick(0, side - height), self.pick(0, side - width)
            image[:, y : y + height, x : x + width].lerp_(pixels, mask)
        else:
            padding = [max(0, height - width) // 2, max(0, width - height) // 2]
            image = tf.pad(pixels * mask + 1 - mask, padding, fill=1)
        return tf.normalize(self.crop(tf.resize(self.augment(image), side, NEAREST)), *CLIP)

    def crop(self, image: Tensor) -> Tensor:
        """Cut a random square of the subject's size."""
        y, x = (self.pick(0, length - self.subject_size) for length in image.shape[1:])
        return tf.crop(image, y, x, self.subject_size, self.subject_size)
