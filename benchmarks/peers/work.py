"""The work that every library does, and the shards that it is done on."""

from dataclasses import dataclass
from pathlib import Path

import simplejpeg
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as tf

from benchmarks.job import repeated
from lit_data.families.subject.writing import write_shards

SIDE = 256
SHUFFLE_BUFFER = 1000
_SAMPLES, _SHARDS_A_WORKER = 2000, 2


@dataclass(frozen=True)
class Work:
    """Captioned photos in WebDataset shards, and the shape of their loader.

    Attributes:
        folder: Where a library may keep its indexes or its own copy.
        samples: Each sample's photo and caption. Samples of one photo have one caption.
        shards: The tars, with a `jpg` and a `txt` for each sample.
        shard_size: The samples in each tar but the last.
        batch_size: Samples in a batch.
        workers: Processes or threads that load.
    """

    folder: Path
    samples: list[tuple[Path, str]]
    shards: list[Path]
    shard_size: int
    batch_size: int
    workers: int

    @classmethod
    def write(cls, photos: list[Path], folder: Path, batch_size: int, workers: int) -> "Work":
        """Write as many shards for each worker, since some libraries deal out whole shards."""
        captions = {photo: f"Photo number {number}." for number, photo in enumerate(photos)}
        samples = [(photo, captions[photo]) for photo in repeated(photos, _SAMPLES)]
        members = (
            (key_of(number), {"jpg": photo.read_bytes(), "txt": caption.encode()})
            for number, (photo, caption) in enumerate(samples)
        )
        shard_size = -(-len(samples) // (_SHARDS_A_WORKER * workers))
        shards = write_shards(members, folder, "photos", shard_size)
        return cls(folder, samples, shards, shard_size, batch_size, workers)


def key_of(number: int) -> str:
    """Return the name of a sample's members, without an extension."""
    return f"{number:06}"


def with_simplejpeg(data: bytes) -> Tensor:
    """Decode as we do, for the libraries that let their users choose."""
    return torch.from_numpy(simplejpeg.decode_jpeg(data, strict=False)).permute(2, 0, 1)


def finish(image: Tensor) -> Tensor:
    """Do all that follows decoding, with torchvision's v2 kernels and on bytes while it can."""
    square = tf.center_crop(image, [min(image.shape[1:])] * 2)
    small = tf.resize(square, [SIDE, SIDE], antialias=True)
    if torch.rand(()) < 0.5:
        small = tf.horizontal_flip(small)
    return small.float().div_(127.5).sub_(1)
