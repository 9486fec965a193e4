"""No loading library: a decoder, a memmap or a loop, behind torch's DataLoader."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from numpy.lib.format import open_memmap
from PIL import Image

from benchmarks.inputs import caption_of
from benchmarks.measure import Batch
from benchmarks.peers import common
from benchmarks.workloads.catalog import Task


def images(task: Task) -> Iterable[Batch]:
    """Decode loose files with simplejpeg or OpenCV, and resize them with torchvision."""
    return common.file_loader(task, lambda path: common.as_tensor(common.decode(path.read_bytes())))


def resized_images(task: Task) -> Iterable[Batch]:
    """Read uint8 squares that were cropped and resized beforehand."""
    work = task.work

    def write(folder: Path) -> None:
        shape, captions = (work.input.count, 3, work.side, work.side), []
        squares = open_memmap(folder / "images.npy", "w+", np.uint8, shape)
        for square, (data, caption) in zip(squares, common.samples_of(task), strict=True):
            square[:] = common.square_of(common.as_tensor(common.decode(data)), work).numpy()
            captions.append(caption)
        (folder / "captions.txt").write_text("\n".join(captions))

    folder = common.own_copy(task, f"resized-{work.side}", write)
    squares = torch.from_numpy(np.load(folder / "images.npy", mmap_mode="c"))
    captions = (folder / "captions.txt").read_text().splitlines()

    def load(number: int) -> common.Sample:
        return {"image": common.mirrored_or_not(squares[number]), "caption": captions[number]}

    return common.loader_of(range(len(captions)), load, work)


def features(task: Task) -> Iterable[Batch]:
    """Take each feature of a whole batch from its memmap in one call."""
    work, count = task.work, task.work.input.count

    def write(folder: Path) -> None:
        for name, shape in work.features.items():
            rows = open_memmap(folder / f"{name}.npy", "w+", np.int16, (count, *shape))
            for number, row in enumerate(rows):
                row[:] = common.features_of(work, number)[name]

    folder = common.own_copy(task, f"memmap-{common.features_name(work)}", write)
    arrays = {name: np.asarray(np.load(folder / f"{name}.npy", "r")) for name in work.features}
    captions = list(map(caption_of, range(count)))

    def load(numbers: list[int]) -> common.Sample:
        batch = {name: common.as_bf16(rows[numbers]) for name, rows in arrays.items()}
        return batch | {"caption": [captions[number] for number in numbers]}

    return common.batch_loader_of(count, load, work)


def scan(task: Task) -> list[tuple[str, tuple[int, int], str]]:
    """Return each photo's path, size and caption. Paths are strings, as `Path` would slow it."""
    rows = []
    for folder, _, names in os.walk(task.data):
        for stem in (f"{folder}/{name[:-4]}" for name in names if name.endswith(".jpg")):
            with Image.open(f"{stem}.jpg") as image, open(f"{stem}.txt") as text:  # noqa: PTH123
                rows.append((f"{stem}.jpg", image.size, text.read()))
    return rows
