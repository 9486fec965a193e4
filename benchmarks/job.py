"""What a benchmark job consists of."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain, cycle, islice, repeat, takewhile
from pathlib import Path
from typing import Any

import simplejpeg
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler


@dataclass(frozen=True)
class Job:
    """One piece of work, done our way and the plain way.

    Attributes:
        ours: Takes `batch_size`, `num_workers` and `loader`, and returns our loader.
        baseline: The plain dataset, which gets a DataLoader with default collation.
        decode: Only decodes the files of the sample with a given number: the floor.
        target: The ratio to reach.
        collate: The baseline's `collate_fn`, where the default one cannot serve.
        batches: The baseline's batches of indices, where they must keep to buckets.
    """

    ours: Callable[..., Iterable[Any]]
    baseline: Dataset
    decode: Callable[[int], Any]
    target: float
    collate: Callable[[list[Any]], Any] | None = None
    batches: Callable[[int], list[list[int]]] | None = None

    def plain(self, batch_size: int, num_workers: int) -> DataLoader:
        """Put the baseline in a DataLoader whose epoch never ends, so that it never stalls."""
        if self.batches:
            epochs = map(self.batches, repeat(batch_size))
        else:
            epochs = repeat(BatchSampler(RandomSampler(self.baseline), batch_size, drop_last=True))
        return DataLoader(
            self.baseline,
            batch_sampler=chain.from_iterable(takewhile(len, epochs)),
            collate_fn=self.collate,
            num_workers=num_workers,
        )


def repeated(photos: list[Path], count: int = 400) -> list[Path]:
    """Repeat a few photos, so that an epoch's start and end count for little."""
    return list(islice(cycle(photos), max(count, len(photos))))


def decode_jpeg(path: Path) -> Any:
    """Read and decode a photo, and do nothing else."""
    return simplejpeg.decode_jpeg(path.read_bytes(), strict=False)
