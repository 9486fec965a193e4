"""What the peers share: reading the inputs, and all that a user would write around a library."""

import random
import tarfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pyarrow.parquet as pq
import simplejpeg
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate, get_worker_info
from torchvision.transforms.v2 import functional as tf

from benchmarks.inputs import caption_of, kept
from benchmarks.job import shuffled_epochs
from benchmarks.workloads.catalog import Task, Workload

Sample = dict[str, Any]
SHUFFLE_BUFFER = 1000
_SMALL_IMAGE = 3 * 64 * 64


class NotRunnableError(Exception):
    """A library is installed, but lacks something that it needs."""


def own_copy(task: Task, name: str, write: Callable[[Path], None]) -> Path:
    """Return the folder of a library's own form of the input, which is written once."""
    return kept(task.data.with_name(f"{task.data.name}.{name}"), write)


def files_in(folder: Path, suffix: str) -> list[tuple[Path, str]]:
    """List loose files with their captions, which a user would keep in memory."""
    paths = sorted(folder.glob(f"*.{suffix}"))
    return [(path, path.with_suffix(".txt").read_text().strip()) for path in paths]


def samples_of(task: Task) -> Iterator[tuple[bytes, str]]:
    """Yield each sample's file and caption, whatever the input's layout."""
    suffix, shards = task.work.input.suffix, sorted(task.data.glob("*.tar"))
    for shard in shards:
        with tarfile.open(shard) as tar:
            files = {member.name: tar.extractfile(member).read() for member in tar}
        for key in (name.removesuffix(suffix) for name in files if name.endswith(suffix)):
            yield files[key + suffix], files[f"{key}txt"].decode()
    for table in () if shards else task.data.glob("*.parquet"):
        yield from ((r["image"]["bytes"], r["text"]) for r in pq.read_table(table).to_pylist())
    yield from ((path.read_bytes(), caption) for path, caption in files_in(task.data, suffix))


def features_of(work: Workload, number: int) -> Sample:
    """Return a caption and random features, as int16 since NumPy has no bf16."""
    rng, shapes = np.random.default_rng(number), work.features.items()
    features = {name: rng.integers(2**14, size=shape, dtype=np.int16) for name, shape in shapes}
    return features | {"caption": caption_of(number)}


def features_name(work: Workload) -> str:
    """Return a part of a folder's name that tells one set of features from another."""
    return "-".join("x".join(map(str, shape)) for shape in work.features.values())


def decode(data: bytes) -> np.ndarray:
    """Return `[H, W, 3]` RGB: with simplejpeg as we do, or for other formats with OpenCV."""
    if data[:2] == b"\xff\xd8":
        return simplejpeg.decode_jpeg(data, strict=False)
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)


def as_tensor(image: np.ndarray) -> Tensor:
    """View `[H, W, 3]` as `[3, H, W]`."""
    return torch.from_numpy(image).permute(2, 0, 1)


def square_of(image: Tensor, work: Workload) -> Tensor:
    """Crop and resize with torchvision's v2 kernels, which are fastest on bytes."""
    height, width = image.shape[-2:]
    if height == width == work.side:
        return image
    side, place = min(height, width), random.random() if work.crop == "random" else 0.5
    square = tf.crop(image, int(place * (height - side)), int(place * (width - side)), side, side)
    return tf.resize(square, [work.side] * 2, antialias=True)


def mirrored_or_not(image: Tensor) -> Tensor:
    """Mirror half of the images."""
    return tf.horizontal_flip(image) if random.random() < 0.5 else image


def sample_of(image: Tensor, caption: str, work: Workload) -> Sample:
    """Do all that lies between decoding and collation."""
    return {"image": mirrored_or_not(square_of(image, work)), "caption": caption}


def collate(samples: Sequence[Sample]) -> Sample:
    """Collate as torch does, but normalise uint8 images straight into the batch."""
    batch = {}
    for name, first in samples[0].items():
        values = [sample[name] for sample in samples]
        if torch.is_tensor(first) and first.dtype == torch.uint8:
            batch[name] = _normalised(values)
        else:
            batch[name] = default_collate(values)
    return batch


def collate_features(samples: Sequence[Sample]) -> Sample:
    """Collate int16 arrays as the bf16 tensors that they hold."""
    batch = {name: [sample[name] for sample in samples] for name in samples[0]}
    return {
        name: values if name == "caption" else as_bf16(np.stack(values))
        for name, values in batch.items()
    }


def as_bf16(array: np.ndarray) -> Tensor:
    """View int16 as bf16."""
    return torch.from_numpy(array).view(torch.bfloat16)


def _normalised(images: list[Tensor]) -> Tensor:
    """Convert small images all at once, and large ones singly, while each is in the CPU's cache."""
    batch = _empty(len(images), *images[0].shape)
    if images[0].numel() <= _SMALL_IMAGE:
        return batch.copy_(torch.stack(images)).mul_(1 / 127.5).sub_(1)
    for row, image in zip(batch, images, strict=True):
        row.copy_(image).mul_(1 / 127.5).sub_(1)
    return batch


def _empty(*shape: int) -> Tensor:
    """Return a float32 tensor. A worker's is in shared memory, as in torch's own collation."""
    if get_worker_info() is None:
        return torch.empty(shape)
    storage = torch.UntypedStorage._new_shared(4 * int(np.prod(shape)))
    return torch.empty(0).set_(storage).view(shape)


@dataclass
class _Mapped:
    items: Sequence[Any]
    load: Callable[[Any], Sample]

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Sample:
        return self.load(self.items[index])


def loader_of(items: Sequence[Any], load: Callable[[Any], Sample], work: Workload) -> DataLoader:
    """Load shuffled items one by one, in an epoch that never ends."""
    return DataLoader(
        _Mapped(items, load),
        batch_sampler=chain.from_iterable(shuffled_epochs(items, work.batch_size)),
        collate_fn=collate,
        num_workers=work.workers,
    )


def batch_loader_of(count: int, load: Callable[[list[int]], Sample], work: Workload) -> DataLoader:
    """Load whole batches of shuffled numbers, in an epoch that never ends."""
    batches = chain.from_iterable(shuffled_epochs(range(count), work.batch_size))
    return DataLoader(
        _ByBatch(load), None, sampler=batches, collate_fn=dict, num_workers=work.workers
    )


@dataclass
class _ByBatch:
    load: Callable[[list[int]], Sample]

    def __getitem__(self, numbers: list[int]) -> Sample:
        return self.load(numbers)


def file_loader(task: Task, read: Callable[[Path], Tensor]) -> DataLoader:
    """Load loose images with a function that returns `[3, H, W]` uint8."""
    files = files_in(task.data, task.work.input.suffix)
    return loader_of(files, lambda file: sample_of(read(file[0]), file[1], task.work), task.work)
