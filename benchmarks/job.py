"""What a benchmark job consists of."""

from collections.abc import Callable, Iterable, Sized
from dataclasses import dataclass, field
from importlib import import_module
from itertools import chain, cycle, islice, repeat, takewhile
from pathlib import Path
from typing import Any

import simplejpeg
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler

from benchmarks.versions import loader_options


@dataclass(frozen=True)
class Ours:
    """Our loader for a job, in public names alone, so that any version can build it.

    Attributes:
        name: The DataModule's.
        arguments: Its own arguments.
        split: The loader to take.
        options: Loader options that the job needs.
    """

    name: str
    arguments: dict[str, Any]
    split: str = "train"
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        getattr(import_module("lit_data"), self.name)  # Imports it, which is not to be timed.

    def datamodule(self, batch_size: int, num_workers: int = 0, **options: Any) -> Any:
        """Build the DataModule with some more loader options."""
        lit_data = import_module("lit_data")  # Late, as a fork may have switched versions.
        loader = loader_options(**options | self.options)
        common = {"batch_size": batch_size, "num_workers": num_workers, "loader": loader}
        return getattr(lit_data, self.name)(**self.arguments, **common)

    def loader_of(self, data: Any) -> Iterable[Any]:
        """Return that DataModule's loader."""
        return getattr(data, f"{self.split}_dataloader")()

    def __call__(self, batch_size: int, num_workers: int = 0, **options: Any) -> Iterable[Any]:
        """Build both."""
        return self.loader_of(self.datamodule(batch_size, num_workers, **options))


@dataclass(frozen=True)
class Job:
    """One piece of work, done our way and the plain way.

    Attributes:
        ours: Builds our loader.
        baseline: The plain dataset, which gets a DataLoader with default collation.
        decode: Only decodes the files of the sample with a given number: the floor.
        collate: The baseline's `collate_fn`, where the default one cannot serve.
        batches: The baseline's batches of indices, where they must keep to buckets.
    """

    ours: Ours
    baseline: Dataset
    decode: Callable[[int], Any]
    collate: Callable[[list[Any]], Any] | None = None
    batches: Callable[[int], list[list[int]]] | None = None

    def plain(self, batch_size: int, num_workers: int) -> DataLoader:
        """Put the baseline in a DataLoader whose epoch never ends, so that it never stalls."""
        if self.batches:
            epochs = map(self.batches, repeat(batch_size))
        else:
            epochs = shuffled_epochs(self.baseline, batch_size)
        return DataLoader(
            self.baseline,
            batch_sampler=chain.from_iterable(takewhile(len, epochs)),
            collate_fn=self.collate,
            num_workers=num_workers,
        )


def shuffled_epochs(dataset: Sized, batch_size: int) -> Iterable[BatchSampler]:
    """Return endless epochs of shuffled, full batches of indices."""
    return repeat(BatchSampler(RandomSampler(dataset), batch_size, drop_last=True))


def repeated(photos: list[Path], count: int = 400) -> list[Path]:
    """Repeat a few photos, so that an epoch's start and end count for little."""
    return list(islice(cycle(photos), max(count, len(photos))))


def decode_jpeg(path: Path) -> Any:
    """Read and decode a photo, and do nothing else."""
    return simplejpeg.decode_jpeg(path.read_bytes(), strict=False)
