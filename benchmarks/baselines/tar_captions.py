"""Images and clips from a captioned tar, written plainly. The tests use them as oracles."""

import csv
import io
import math
import random
import tarfile
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.functional import center_crop, hflip, normalize, to_tensor


def view(picture: Image.Image, bucket: str, image_size: int, flip: bool) -> Tensor:
    """Crop a picture to its bucket, resize it, flip it if asked, and scale it to -1..1."""
    across, down = map(int, bucket.split(":"))
    width, height = picture.size
    window = min(height, round(width * down / across)), min(width, round(height * across / down))
    ratios = across / down, down / across
    size = [round(math.sqrt(image_size**2 * ratio) / 8) * 8 for ratio in ratios]
    picture = center_crop(picture, window).resize(size, Image.BILINEAR)
    return normalize(to_tensor(hflip(picture) if flip else picture), 0.5, 0.5, inplace=True)


class PlainImages(Dataset):
    """The images of one shard TSV. Members are read by offset, from an index made once."""

    def __init__(self, table: Path, root: Path, image_size: int = 256) -> None:
        with table.open(newline="", encoding="utf-8") as file:
            self.rows = list(csv.DictReader(file, delimiter="\t"))
        self.tar = root / self.rows[0]["tar"]
        with tarfile.open(self.tar) as tar:
            self.members = {member.name: (member.offset_data, member.size) for member in tar}
        self.image_size = image_size

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.load(index, flip=random.random() < 0.5)

    def load(self, index: int, flip: bool) -> dict[str, Any]:
        """Make the sample for a given coin."""
        row = self.rows[index]
        picture = Image.open(self.read(row["file"])).convert("RGB")
        image = view(picture, row["image_bucket"], self.image_size, flip)
        return {"image": image, "caption": row["caption"]}

    def read(self, name: str) -> io.BytesIO:
        """Return a member of the tar."""
        offset, size = self.members[name]
        with self.tar.open("rb") as file:
            file.seek(offset)
            return io.BytesIO(file.read(size))

    def batches(self, batch_size: int) -> list[list[int]]:
        """Cut each bucket into batches, and shuffle those."""
        buckets: dict[str, list[int]] = {}
        for index in random.sample(range(len(self)), len(self)):
            buckets.setdefault(self.rows[index]["image_bucket"], []).append(index)
        batches = [
            bucket[stop - batch_size : stop]
            for bucket in buckets.values()
            for stop in range(batch_size, len(bucket) + 1, batch_size)
        ]
        return random.sample(batches, len(batches))


class PlainClips(PlainImages):
    """Clips of the videos of one shard TSV, decoded by decord."""

    length, rate = 16, 8

    def load(self, index: int, flip: bool, start: int | None = None) -> dict[str, Any]:
        """Make the sample for a given coin, from a given frame or a random one."""
        from decord import VideoReader  # Some platforms have none, and can run the other jobs.

        row = self.rows[index]
        video = VideoReader(self.read(row["file"]), num_threads=1)
        step = max(video.get_avg_fps() / self.rate, 1)
        if start is None:
            start = random.randint(0, math.floor(len(video) - step * (self.length - 1) - 1))
        numbers = [round(start + step * place) for place in range(self.length)]
        frames = map(Image.fromarray, video.get_batch(numbers).asnumpy())
        views = [view(frame, row["image_bucket"], self.image_size, flip) for frame in frames]
        return {"image": torch.stack(views), "caption": row["caption"]}
