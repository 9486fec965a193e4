"""Mosaic's `streaming`: uncompressed local MDS shards of arrays whose shapes are fixed."""

import atexit
from collections.abc import Iterable
from multiprocessing.util import Finalize
from pathlib import Path

import streaming
from torch.utils.data import DataLoader

from benchmarks.measure import Batch
from benchmarks.peers import common
from benchmarks.workloads.catalog import Task


def features(task: Task) -> Iterable[Batch]:
    """Read features and captions. Call it in a fork."""
    work = task.work

    def write(folder: Path) -> None:
        shapes = {name: ",".join(map(str, shape)) for name, shape in work.features.items()}
        columns = {name: f"ndarray:int16:{shape}" for name, shape in shapes.items()}
        with streaming.MDSWriter(out=str(folder), columns=columns | {"caption": "str"}) as writer:
            for number in range(work.input.count):
                writer.write(common.features_of(work, number))

    folder = common.own_copy(task, f"mosaic-{common.features_name(work)}", write)
    atexit._clear()  # The parent's handlers must not run in this fork.
    dataset = streaming.StreamingDataset(
        local=str(folder), shuffle=True, batch_size=work.batch_size
    )
    Finalize(None, _close, [dataset], exitpriority=-1)
    return DataLoader(
        dataset,
        work.batch_size,
        collate_fn=common.collate_features,
        num_workers=work.workers,
        persistent_workers=work.workers > 0,
        drop_last=True,
    )


def _close(dataset: streaming.StreamingDataset) -> None:
    """Stop its threads, and free its shared memory by the exit handlers that a fork would skip."""
    if iterator := getattr(dataset, "_iterator", None):
        iterator.exit()
    atexit._run_exitfuncs()
