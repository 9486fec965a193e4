"""LitData as its docs advise: the samples in its own chunks, streamed through torchvision v2."""

import os
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import litdata

from benchmarks.measure import Batch
from benchmarks.peers import common
from benchmarks.workloads.catalog import Task


def images(task: Task) -> Iterable[Batch]:
    """Store the files' bytes as they are, and decode them with simplejpeg or OpenCV."""

    def write(folder: Path) -> None:
        rows = [{"image": data, "caption": caption} for data, caption in common.samples_of(task)]
        _optimize(task, rows.__getitem__, folder)

    def transform(row: common.Sample) -> common.Sample:
        image = common.as_tensor(common.decode(row["image"]))
        return common.sample_of(image, row["caption"], task.work)

    folder = common.own_copy(task, "litdata", write)
    return _loader(task, folder, common.collate, transform=transform)


def features(task: Task) -> Iterable[Batch]:
    """Store NumPy arrays."""
    write = partial(_optimize, task, partial(common.features_of, task.work))
    folder = common.own_copy(task, f"litdata-{common.features_name(task.work)}", write)
    return _loader(task, folder, common.collate_features)


def _optimize(task: Task, row_of: Callable[[int], common.Sample], folder: Path) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Keeps its messages out of the table.
    os.environ["DATA_OPTIMIZER_CACHE_FOLDER"] = str(task.scratch / "litdata-chunks")
    os.environ["DATA_OPTIMIZER_DATA_CACHE_FOLDER"] = str(task.scratch / "litdata-data")
    litdata.optimize(
        lambda number: row_of(number),  # It needs a function with a name.
        list(range(task.work.input.count)),
        str(folder),
        chunk_bytes="64MB",
        num_workers=1,
        start_method="fork",
        verbose=False,
    )


def _loader(task: Task, folder: Path, collate: Any, **options: Any) -> Iterable[Batch]:
    cache, work = str(task.scratch / "litdata-cache"), task.work
    # Decoding by windows gains nothing here, and is 50 times slower in a chunk that workers share.
    dataset = litdata.StreamingDataset(
        str(folder), cache_dir=cache, shuffle=True, drop_last=True, batch_decode=0, **options
    )
    return litdata.StreamingDataLoader(
        dataset,
        batch_size=work.batch_size,
        num_workers=work.workers,
        persistent_workers=work.workers > 0,
        collate_fn=collate,
    )
