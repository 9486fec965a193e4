"""Filler batches, which give every rank as many evaluation steps as the others."""

from dataclasses import dataclass
from typing import Any

from lit_data.datasets.bad_samples import SkipCounter
from lit_data.datasets.layout import Batch
from lit_data.errors import LitDataError
from lit_data.loading.batch_dataset import BatchResult, EvaluationDataset
from lit_data.plans.evaluation import PaddedKey


@dataclass(frozen=True)
class FillerResult:
    """A worker's answer for a step that has no readable record of its own.

    Attributes:
        own: What reading the step's records gave. Only this is counted.
        filler: A batch of one sample, which some step evaluates as its own.
    """

    own: BatchResult
    filler: BatchResult

    def accept(self, skip_counter: SkipCounter) -> Batch:
        """Count the step's bad samples, and return the filler, marked as one."""
        self.own.accept(skip_counter)
        return (self.filler.batch() or {}) | {"is_padding": True}

    def pin_memory(self) -> "FillerResult":
        """Copy the filler to page-locked memory."""
        return FillerResult(self.own, self.filler.pin_memory())


class PaddingDataset(EvaluationDataset):
    """Also reads a `PaddedKey`, for which it always makes a batch."""

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, PaddedKey):
            return super().__getitem__(key)
        own = super().__getitem__(key.records)
        if own.content is not None or own.error:
            return own
        for record in key.fillers:
            filler = super().__getitem__([record])
            if filler.error:
                return filler
            if filler.content is not None:
                return FillerResult(own, filler)
        error = LitDataError(
            f"Found no sample to pad evaluation with: all {len(key.fillers)} records tried are "
            f"bad, such as {filler.skips[-1]}. Repair or remove them."
        )
        return BatchResult(None, own.skips, error)
