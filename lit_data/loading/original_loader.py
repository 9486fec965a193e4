"""Loaders that stand in for the research projects' own."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

from lit_data.datasets.layout import Batch
from lit_data.loading.batch_dataset import BatchDataset
from lit_data.loading.loader import EvaluationLoader, Loader, TrainingLoader
from lit_data.loading.original_dataset import DatasetFacts, OriginalDataset


class OriginalForm(NamedTuple):
    """What makes a loader a stand-in: a function of each batch, and the facts of its split."""

    arrange: Callable[[Batch], Any]
    facts: DatasetFacts

    def around(self, dataset: BatchDataset) -> BatchDataset:
        """Return a dataset with the facts added."""
        return cast(BatchDataset, OriginalDataset(dataset, self.facts))


class OriginalLoader(Loader):
    """Has the attributes that open_clip's loop reads, on which DeCLIP's and CLIPSelf's build."""

    @property
    def num_batches(self) -> int:
        """This rank's steps in an epoch."""
        return len(self)

    @property
    def num_samples(self) -> int:
        """The count of records, over all ranks."""
        return len(self.dataset)

    def set_epoch(self, epoch: int) -> None:
        """Ask for an epoch by number. It is optional, as a loader counts epochs itself."""
        cast(OriginalDataset, self.dataset).set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        dataset = cast(OriginalDataset, self.dataset)  # It goes to workers, so it has no sampler.
        if dataset.requested_epoch is not None:
            self.sampler.set_epoch(dataset.requested_epoch)
            dataset.requested_epoch = None
        return super().__iter__()


class OriginalTrainingLoader(OriginalLoader, TrainingLoader):
    """Yields training batches in a project's own form."""


class OriginalEvaluationLoader(OriginalLoader, EvaluationLoader):
    """Yields evaluation batches in a project's own form."""
