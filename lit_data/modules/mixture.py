"""Several DataModules in one plan."""

import dataclasses
import math
import numbers
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self, cast

from lit_data.datasets.base import Transform
from lit_data.datasets.layout import Batch
from lit_data.datasets.mixture import MixedDataset, MixedLayout, MixedTransform, Part, SourceKey
from lit_data.errors import LitDataError, warn
from lit_data.loading.samplers import EvaluationSampler, TicketSampler
from lit_data.loading.trainer_link import Ranks
from lit_data.modules.base import BaseDataModule, Split
from lit_data.options import LoaderOptions, storage_for

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class MixedDataModule(BaseDataModule[Batch]):
    """Interleaves DataModules, such as video with images at another batch size.

    A batch comes from one source, has that source's fields, and names it in `source`. All ranks
    take the same source at a step. Evaluation goes through each source that has the split.

    Args:
        sources: The DataModules, by name or in a list; `sources[batch["source"]]` made the batch.
            Each keeps its `batch_size`, `transform` and `sync_buckets`.
        weights: Each source's share of the steps, by name or in order. By default the shares are
            such that an epoch is one pass through every source.
        num_workers: Loading processes for each rank, which serve all sources.
        seed: Decides order and augmentation, together with each source's own.
        transform: A function of a sample and its random generator, run after the source's own.
        loader: The rarer options. A source's own decide how it reaches and indexes its files, and
            its `eval_batch_size`. It is given these in place of those that it left unset.
    """

    def __init__(
        self,
        sources: dict[str, BaseDataModule] | list[BaseDataModule],  # type: ignore[type-arg]
        weights: dict[str, float] | list[float] | None = None,
        *,
        num_workers: int = 0,
        seed: int = 0,
        transform: Transform | None = None,
        loader: LoaderOptions = LoaderOptions(),
    ) -> None:
        super().__init__(num_workers=num_workers, seed=seed, transform=transform, loader=loader)
        self._unused_batch_size = self.batch_size
        given = _by_key("sources", sources)
        self._sources = {key: _as_source(key, value) for key, value in given.items()}
        if not self._sources:
            raise LitDataError("`sources` is empty. Give at least one DataModule.")
        self._weights = _checked_weights(weights, list(self._sources))
        self.layout = MixedLayout({}, layouts={k: s.layout for k, s in self._sources.items()})
        transforms = {
            key: [step for step in (source.transform, transform) if step is not None]
            for key, source in self._sources.items()
        }
        self.transform = MixedTransform(transforms) if any(transforms.values()) else None
        if not self.num_workers and any(source.num_workers for source in self._sources.values()):
            warn("A source's `num_workers` load no batches. Set it on the MixedDataModule.")
        for source in self._sources.values():  # Each finds, checks and indexes its own files.
            source.loader = _laid_over(source.loader, self.loader)
            source.storage = storage_for(source.loader)
            source.num_workers = source.num_workers or self.num_workers

    def prepare_data(self) -> None:
        """Call each source's hook of this name."""
        for source in self._sources.values():
            source.prepare_data()

    def teardown(self, stage: str) -> None:
        """Call each source's hook of this name."""
        for source in self._sources.values():
            source.teardown(stage)

    def build_dataset(self, split: Split) -> MixedDataset | None:
        """Join the sources' records. Every source trains; any of them may evaluate."""
        parts = []
        for key, source in self._sources.items():
            if split == "train" or source.dataset(split) is not None:
                size, weight = source._batch_size_of(split), self._weights.get(key)
                parts.append(Part(key, source._records(split), size, source.seed, weight))
        return MixedDataset(self.storage, parts) if parts else None

    @property
    def skipped(self) -> Counter[str]:
        """The bad samples that this rank has met so far, or that a source's scan left out."""
        return sum((source.skipped for source in self._sources.values()), super().skipped)

    def state_dict(self) -> dict[str, Any]:
        """Return the place of the next training batch, and what each source's plan rests on."""
        sources = {key: source.state_dict() for key, source in self._sources.items()}
        return super().state_dict() | {"sources": sources}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a saved place, with any number of ranks and workers."""
        super().load_state_dict(state_dict)
        for key, state in state_dict.get("sources", {}).items():
            if key in self._sources:
                self._sources[key].load_state_dict(state)
        self._datasets.clear()  # A source may have other records now.

    def to_float(self, batch: Batch) -> Batch:
        """Normalise a `uint8=True` batch as its source does. A Trainer does this for you."""
        return cast(Batch, self._source_of(batch).to_float(batch))

    def as_original(self, batch: Batch, **options: Any) -> Any:
        """Return what `as_original` of the batch's source returns, with that method's options."""
        source, fields = self._split(batch)
        return source.as_original(fields, **options)

    def plot(self, batch: Batch, **options: Any) -> "Figure":
        """Draw a batch as its source does, with the options of that source's `plot`."""
        source, fields = self._split(batch)
        return cast("Figure", source.plot(fields, **options))

    def _copy_for(self, ranks: Ranks) -> Self:
        data = super()._copy_for(ranks)
        data._sources = {key: source._copy_for(ranks) for key, source in self._sources.items()}
        return data

    def _file_owners(self) -> list[BaseDataModule[Any]]:
        return list(self._sources.values())

    def _source_of(self, batch: Batch) -> BaseDataModule[Any]:
        return self._sources[batch["source"]]

    def _agree_across_ranks(self) -> None:
        for source in self._sources.values():
            source.trainer = self.trainer
            source._agree_across_ranks()
        self._datasets.clear()  # A source may have other records now.

    def _split(self, batch: Batch) -> tuple[Any, Batch]:
        fields = dict(batch)
        return self._sources[fields.pop("source")], fields

    def _batch_size_of(self, split: Split) -> int:
        if self.batch_size != self._unused_batch_size:  # As `Tuner.scale_batch_size` would set it.
            raise LitDataError("A mixture has no `batch_size` of its own. Set each source's.")
        return max(part.batch_size for part in cast(MixedDataset, self._records(split)).parts)

    def _sampler(self, split: Split) -> TicketSampler:
        if split == "train":
            return super()._sampler(split)
        batches = cast(MixedDataset, self._records(split)).evaluation_batches()
        return EvaluationSampler(self._link, batches, self._batch_size_of(split))


def _by_key(name: str, values: Mapping[str, Any] | Iterable[Any]) -> dict[SourceKey, Any]:
    if not isinstance(values, Iterable):
        raise LitDataError(f"`{name}` must be a dictionary or a list; got {type(values).__name__}.")
    return dict(values.items() if isinstance(values, Mapping) else enumerate(values))


def _as_source(key: SourceKey, value: Any) -> BaseDataModule[Any]:
    if isinstance(value, Mapping) and "class_path" in value:  # As a checkpoint stores it.
        value = _datamodule_class(value["class_path"])(**value.get("init_args", {}))
    if isinstance(value, MixedDataModule):
        raise LitDataError(f"Source {key!r} is itself a mixture. List its sources in its place.")
    if not isinstance(value, BaseDataModule):
        raise LitDataError(
            f"Source {key!r} must be a lit_data DataModule; got {type(value).__name__}."
        )
    return value


def _datamodule_class(path: str) -> type[BaseDataModule[Any]]:
    """Find a class by name. A checkpoint may not make us import or call anything else."""
    module, _, name = path.rpartition(".")
    is_ours = module == "lit_data" or module.startswith("lit_data.families.")
    kind = getattr(import_module(module) if is_ours else sys.modules.get(module), name, None)
    if not (isinstance(kind, type) and issubclass(kind, BaseDataModule)):
        raise LitDataError(
            f"Found no lit_data DataModule {path!r}. Import it first, or pass `sources` again."
        )
    return kind


def _checked_weights(
    weights: Mapping[str, float] | Sequence[float] | None, keys: list[SourceKey]
) -> dict[SourceKey, float]:
    if weights is None:
        return {}
    given = _by_key("weights", weights)
    if not isinstance(weights, Mapping) and len(given) == len(keys):
        given = dict(zip(keys, given.values(), strict=True))
    if given.keys() != set(keys):
        raise LitDataError(f"`weights` needs one number for each of {keys}; got {weights!r}.")
    for key, weight in given.items():
        if not isinstance(weight, numbers.Real) or not 0 < float(weight) < math.inf:
            raise LitDataError(
                f"The weight of source {key!r} must be a positive number; got {weight!r}."
            )
    return {key: float(weight) for key, weight in given.items()}


def _laid_over(own: LoaderOptions, common: LoaderOptions) -> LoaderOptions:
    """Return the common options, but for those that a source has set itself."""
    names = (field.name for field in dataclasses.fields(own))
    changed = [name for name in names if getattr(own, name) != getattr(LoaderOptions(), name)]
    return dataclasses.replace(common, **{name: getattr(own, name) for name in changed})
