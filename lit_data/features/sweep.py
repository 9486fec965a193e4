"""The loader that visits each variant of each sample once."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lit_data.arrays import Array
from lit_data.credentials import without_secrets, without_spaces_in_secrets
from lit_data.datasets.base import Sample
from lit_data.errors import LitDataError
from lit_data.family import SplitDescription
from lit_data.features.datasets import SweptDataset
from lit_data.features.rows import encode_fields
from lit_data.loading.loader import EvaluationLoader
from lit_data.loading.padding import PaddingDataset
from lit_data.loading.samplers import EvaluationSampler
from lit_data.loading.trainer_link import TrainerLink
from lit_data.plans.buckets import Groups
from lit_data.plans.evaluation import EvaluationPlan

_RECEIPTS = "\0receipts"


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


class Receipt(NamedTuple):
    """What the writer needs of a sample, which Lightning and the model must not get to change."""

    record: int
    sample_id: str
    fields: bytes


class Delivery(NamedTuple):
    """A batch's receipts, and the names of its fields. A filler has no receipts."""

    receipts: list[Receipt]
    field_names: list[str]


class _StoredFields(NamedTuple):
    """Which of a sample's fields beside its images go into a receipt."""

    has_arrays: bool  # Else only numbers and strings.
    left_out: tuple[str, ...]

    @classmethod
    def of(cls, description: SplitDescription | None) -> "_StoredFields":
        return cls(True, description.unstored) if description else cls(False, ())


@dataclass(eq=False)
class SweepDataset(PaddingDataset):
    """Gives each sample a receipt once a writer has asked for them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._stored: list[tuple[int, _StoredFields]] = []

    def write_receipts(self, parts: Sequence[SweepPart]) -> None:
        """Say which stores the samples are for. Without any they get no receipts."""
        self._stored = [(part.first, _StoredFields.of(part.description)) for part in parts]

    def _accepted(self, record: int, sample: Sample) -> Sample:
        if not self._stored:
            return sample
        has_arrays, unstored = next(own for first, own in self._stored[::-1] if first <= record)
        left_out = {"sample_id", *self.layout.for_fields(sample).pixels, *unstored}
        fields = {
            name: value
            for name, value in sample.items()
            if name not in left_out and (has_arrays or isinstance(value, str | int | float))
        }
        if isinstance(meta := fields.get("meta"), dict):  # A kept column may be the table's URLs.
            fields["meta"] = {name: _masked(value) for name, value in meta.items()}
        try:
            receipt = Receipt(record, self.records.sample_id(record), encode_fields(fields))
        except TypeError as error:
            raise LitDataError(
                f"A field of {sample['sample_id']!r} is not plain: {error}. Let `transform` add "
                "only tensors, numbers, strings, and lists or dictionaries of those."
            ) from error
        return sample | {_RECEIPTS: receipt}


def _masked(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_masked, value))
    return without_secrets(without_spaces_in_secrets(value)) if isinstance(value, str) else value


class SweepSampler(EvaluationSampler):
    """Also holds what a writer and the loader share, as Lightning rebuilds the loader itself.

    Attributes:
        parts: The stores that the sweep is for.
        remake: Makes the sweep again with other `rules` or `min_sizes`, by the names of its parts.
        deliveries: One for each batch that is on its way to a writer, or None without one.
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
        self.deliveries: deque[Delivery] | None = None
        self.steps_done = 0

    def serve_writer(self, link: TrainerLink, is_done: Array) -> None:
        """Pass over the records that are stored, and take the ranks from the writer's Trainer."""
        arrays = {name: np.asarray(group) for name, group in self.all_groups.items()}
        self.groups = {name: group[~is_done[group]] for name, group in arrays.items()}
        self.link, self.deliveries, self.steps_done, self._plan = link, deque(), 0, None

    def leave_writer(self) -> None:
        """Become a whole sweep again."""
        self.link, self.groups = self._own_link, self.all_groups
        self.deliveries, self._plan = None, None

    def warnings(self) -> list[str]:
        """Spare a writer those on uneven steps, as it has no collective call in a step."""
        return super().warnings() if self.deliveries is None else []

    def _new_plan(self, ranks: int, padded: bool) -> EvaluationPlan:
        may_idle = self.deliveries is not None
        plan = EvaluationPlan(self.groups, self.batch_sizes, ranks, padded, may_idle)
        plan.interleave()
        return plan


class SweepLoader(EvaluationLoader):
    """Yields each variant once across the ranks; to a `FeatureWriter`, those that it lacks."""

    dataset: SweepDataset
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
        self.dataset.write_receipts(() if sampler.deliveries is None else sampler.parts)
        if sampler.deliveries is None:
            yield from super().__iter__()
            return
        self.skip_counter.judge_afresh()
        for batch in self._batches(sampler.batch_keys(), len(self)):
            sampler.steps_done += 1
            if batch is not None:
                receipts = batch.pop(_RECEIPTS)
                own = [] if batch.get("is_padding") else receipts
                sampler.deliveries.append(Delivery(own, list(batch)))
                yield batch
