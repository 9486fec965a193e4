"""Hugging Face `datasets`: a mapped Arrow file, OpenCV, and transforms of a whole batch."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch

from benchmarks.measure import Batch
from benchmarks.peers import common
from benchmarks.workloads.catalog import Task


def images(task: Task) -> Iterable[Batch]:
    """Read Parquet whose images have the batch's size already."""

    def write(folder: Path) -> None:
        datasets.disable_progress_bars()
        table, cache = str(task.data / "train.parquet"), str(task.scratch / "datasets")
        rows = datasets.Dataset.from_parquet(table, cache_dir=cache).flatten()
        rows.select_columns(["image.bytes", "text"]).save_to_disk(folder)

    rows = datasets.load_from_disk(common.own_copy(task, "datasets", write))
    return common.batch_loader_of(len(rows), rows.with_transform(_batch).__getitem__, task.work)


def _batch(columns: dict[str, list[Any]]) -> common.Sample:
    decoded = np.stack([common.decode(data) for data in columns["image.bytes"]])
    pixels = torch.from_numpy(decoded).permute(0, 3, 1, 2).contiguous()
    mirrored = torch.rand(len(pixels)) < 0.5
    pixels[mirrored] = pixels[mirrored].flip(-1)
    return {"image": pixels.float().mul_(1 / 127.5).sub_(1), "caption": columns["text"]}
