"""The loader that visits each variant of each sample once."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lit_data.arrays import Array
from lit_data.credentials import without_secrets, without_spaces_in_secrets
from lit_data.datasets.base import Sample
from lit_data.errors import LitDataError
from lit_data.family import SplitDescription
from lit_data.features.datasets import SweptDataset
from lit_data.features.files import encode_fields
from lit_data.loading.batches import BatchDataset
from lit_data.loading.lightning import TrainerLink
from lit_data.loading.loader import EvaluationLoader
from lit_data.loading.samplers import EvaluationSampler
from lit_data.plans.buckets import Groups
from lit_data.plans.evaluation import EvaluationPlan

_SWEPT_FIELD = "\0swept"


class SweepPart(NamedTuple):
    """What goes into one store: a split, or one source of a mixture's.

    Attributes:
        name: Its folder below the user's.
        records: Its variants.
        first: The sweep's number for the first of them.
        recipe: Returns the options that decide what its samples are.
        description: Set if training can do without its images.
    """

    name: str
    records: SweptDataset
    first: int
    recipe: Callable[[], dict[str, Any]]
    description: SplitDescription | None


class SweptSample(NamedTuple):
    """What the writer needs of a sample. It travels beside the batch, so no model can change it."""

    record: int
    sample_id: str
    fields: bytes


class SweptBatch(NamedTuple):
    """A batch's samples, of which a padding batch has none, and the names of its fields."""

    samples: list[SweptSample]
    field_names: list[str]


class _FieldEncoder:
    """Adds a `SweptSample` to each sample, in a worker.

    A store that may stand in for the data keeps all fields but the images. Any other store keeps
    only numbers and strings.
    """

    def __init__(self, dataset: BatchDataset, parts: Sequence[SweepPart]) -> None:
        self.records, self.layout = dataset.records, dataset.layout
        self.unstored = {
            part.first: part.description and part.description.unstored for part in parts
        }

    def __call__(self, record: int, sample: Sample) -> Sample:
        unstored = self.unstored[max(first for first in self.unstored if first <= record)]
        left_out = {"sample_id", *self.layout.for_fields(sample).pixels, *(unstored or ())}
        fields = {name: value for name, value in sample.items() if name not in left_out}
        if unstored is None:
            fields = {
                n: value for n, value in fields.items() if isinstance(value, str | int | float)
            }
        if isinstance(meta := fields.get("meta"), dict):  # A kept column may be the table's URLs.
            fields["meta"] = {name: _masked(value) for name, value in meta.items()}
        try:
            swept = SweptSample(record, self.records.sample_id(record), encode_fields(fields))
        except TypeError as error:
            raise LitDataError(
                f"A field of {sample['sample_id']!r} is not plain: {error}. Let `transform` add "
                "only tensors, numbers, strings, and lists or dictionaries of those."
            ) from error
        return sample | {_SWEPT_FIELD: swept}


def _masked(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_masked, value))
    return without_secrets(without_spaces_in_secrets(value)) if isinstance(value, str) else value


class SweepSampler(EvaluationSampler):
    """Deals out a sweep's records, and holds what its loader and a writer share.

    That is kept here because Lightning rebuilds the loader for prediction, but keeps its sampler.

    Attributes:
        parts: The stores that the sweep is for.
        remake: Makes the sweep again with other `rules` or `min_sizes`, by the names of its parts.
        pending: The batches that are on their way to a writer, or None without a writer.
        steps_done: How many of this rank's steps have been read.
    """

    def __init__(
        self,
        link: TrainerLink,
        groups: Groups,
        batch_sizes: Mapping[str, int],
        pad: bool | None,
        parts: Sequence[SweepPart],
        remake: "Callable[..., SweepLoader]",
    ) -> None:
        super().__init__(link, groups, batch_sizes, pad)
        self.parts, self.remake, self._own_link, self.all_groups = parts, remake, link, groups
        self.pending: deque[SweptBatch] | None = None
        self.steps_done = 0

    def serve_writer(self, link: TrainerLink, is_done: Array) -> None:
        """Pass over the records that are stored, and take the ranks from the writer's Trainer."""
        arrays = {name: np.asarray(group) for name, group in self.all_groups.items()}
        self.groups = {name: group[~is_done[group]] for name, group in arrays.items()}
        self.link, self.pending, self.steps_done, self._plan = link, deque(), 0, None

    def leave_writer(self) -> None:
        """Become a whole sweep again."""
        self.link, self.groups = self._own_link, self.all_groups
        self.pending, self._plan = None, None

    def warnings(self) -> list[str]:
        """Do not warn a writer of uneven steps, as it makes no collective call in a step."""
        return super().warnings() if self.pending is None else []

    def _new_plan(self, ranks: int, padded: bool) -> EvaluationPlan:
        may_idle = self.pending is not None
        plan = EvaluationPlan(self.groups, self.batch_sizes, ranks, padded, may_idle)
        plan.interleave()
        return plan


class SweepLoader(EvaluationLoader):
    """Yields each variant once across the ranks; to a `FeatureWriter`, those that it lacks."""

    sampler: SweepSampler

    def match_stores(self, **settings: Mapping[str, Any]) -> None:
        """Make the samples as some stores did, which have other `rules` or `min_sizes`."""
        other, sampler = self.sampler.remake(**settings), self.sampler
        sampler.remake = other.sampler.remake
        self.dataset.records, sampler.parts = other.dataset.records, other.sampler.parts
        sampler.all_groups, sampler.batch_sizes = other.sampler.groups, other.sampler.batch_sizes

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # A generator, because Lightning calls `iter` before a writer learns of the loader.
        sampler = self.sampler
        if sampler.pending is None:
            self.dataset.annotate = None
            yield from super().__iter__()
            return
        self.dataset.annotate = _FieldEncoder(self.dataset, sampler.parts)
        self.skip_counter.judge_afresh()
        for batch in self._batches(sampler.batch_keys(), len(self)):
            sampler.steps_done += 1
            if batch is not None:
                samples = batch.pop(_SWEPT_FIELD)
                own = [] if batch.get("is_padding") else samples
                sampler.pending.append(SweptBatch(own, list(batch)))
                yield batch
