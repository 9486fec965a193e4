"""Several DataModules in one plan."""

import copy
import dataclasses
import math
import numbers
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, cast

from lit_data.datasets.base import RecordDataset, Transform
from lit_data.datasets.layout import Batch, BatchLayout
from lit_data.datasets.mixture import (
    MixedDataset,
    MixedLayout,
    MixedTransform,
    MixtureSource,
    SourceKey,
)
from lit_data.datasets.user_transforms import TransformChain
from lit_data.errors import LitDataError, warn
from lit_data.loading.original_dataset import DatasetFacts
from lit_data.loading.state import Fingerprint
from lit_data.loading.trainer_link import Ranks
from lit_data.modules.base import BaseDataModule
from lit_data.modules.research import ResearchDataModule
from lit_data.modules.splits import Split, Splits, TransformPair, splits_of
from lit_data.modules.stored_features import FeaturePaths, StoredFeatures, roots_of
from lit_data.options import LoaderOptions
from lit_data.plans.base import Plan

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class MixedDataModule(ResearchDataModule[Batch]):
    """Interleaves DataModules, such as video with images at another batch size.

    A batch comes from one source, has that source's fields, and names it in `source`. All ranks
    take the same source at a step, so a model may use different parameters for each.

    Args:
        sources: The DataModules, by name or in a list; `sources[batch["source"]]` made the batch.
            Each keeps its `batch_size`, transforms and `sync_buckets`.
        weights: Each source's share of the steps, by name or in order. By default the shares are
            such that an epoch is one pass through every source. You may assign them later.
        features: Stores that a sweep of this mixture has filled. A source may also have its own.
        num_workers: Loading processes for each rank, which serve all sources.
        seed: Decides order and augmentation, together with each source's own.
        transform: A function of a sample and its random generator. It runs after the source's own,
            and sees `source`.
        train_transform: The same for training only, run last. It may be a torchvision v2 transform
            if every source takes one.
        loader: The options that batches are loaded with, such as `uint8`, `device_transforms`,
            `on_error` and `steps_per_epoch`. A source keeps its own storage and cache options,
            `fetch`, `index_dir`, size limits and `eval_batch_size`; those that it left unset are
            taken from these.

    Examples:
        >>> from lit_data import MixedDataModule, SyntheticCaptionDataModule
        >>> images = SyntheticCaptionDataModule(24, batch_size=8, buckets=False)
        >>> video = SyntheticCaptionDataModule(2, batch_size=2, buckets=False, clip="4:8")
        >>> data = MixedDataModule({"images": images, "video": video})
        >>> sorted(batch["source"] for batch in data.train_dataloader())
        ['images', 'images', 'images', 'video']
    """

    weights: dict[str, float] | list[float] | None

    def __init__(
        self,
        sources: dict[str, BaseDataModule] | list[BaseDataModule],  # type: ignore[type-arg]
        weights: dict[str, float] | list[float] | None = None,
        *,
        features: FeaturePaths = None,
        num_workers: int = 0,
        seed: int = 0,
        transform: Transform | None = None,
        train_transform: Transform | None = None,
        loader: LoaderOptions = LoaderOptions(),
    ) -> None:
        super().__init__(num_workers=num_workers, seed=seed, transform=transform, loader=loader)
        given = _by_key("sources", sources)
        built = {key: _as_source(key, value) for key, value in given.items()}
        self._lit_splits = MixedSplits(self, built, train_transform)
        self._lit_splits.features = StoredFeatures(roots_of(features))
        vars(self)["train_transform"] = train_transform
        if not self._sources:
            raise LitDataError("`sources` is empty. Give at least one DataModule.")
        _checked_weights(weights, list(self._sources))
        self.layout = MixedLayout({}, layouts={k: s.layout for k, s in self._sources.items()})
        if not self.num_workers and any(source.num_workers for source in self._sources.values()):
            warn("A source's `num_workers` load no batches. Set it on the MixedDataModule.")
        for source in self._sources.values():  # Each finds, checks and indexes its own files.
            vars(source).update(
                storage=dataclasses.replace(source.storage, cluster=self.storage.cluster),
                num_workers=source.num_workers or self.num_workers,
            )
        self._lit_splits.set_loader(self.loader)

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
        sources, weights = [], _checked_weights(self.weights, list(self._sources))
        for key, source in self._sources.items():
            splits, weight = cast(MixedSplits, self._lit_splits).reader(key), weights.get(key)
            if split == "train" or splits.data.dataset(split) is not None:
                size = splits.batch_size(split)
                sources.append(MixtureSource(key, splits.records(split), size, source.seed, weight))
        return MixedDataset(self.storage, sources) if sources else None

    @property
    def skipped(self) -> Counter[str]:
        """The bad samples that this rank has met so far, or that a source's scan left out."""
        return sum((source.skipped for source in self._sources.values()), super().skipped)

    def to_float(self, batch: Batch) -> Batch:
        """Finish a batch on its device as its source does."""
        return cast(Batch, self._sources[batch["source"]].to_float(batch))

    def as_original(self, batch: Batch, **options: Any) -> Any:
        """Return what `as_original` of the batch's source returns, with that method's options."""
        source, fields = self._split(batch)
        return source.as_original(fields, **options)

    def plot(self, batch: Batch, **options: Any) -> "Figure":
        """Draw a batch as its source does, with the options of that source's `plot`."""
        source, fields = self._split(batch)
        return cast("Figure", source.plot(fields, **options))

    def _lit_assign(self, name: str, value: Any) -> Any:
        if name == "batch_size":  # As Lightning's tuner would set it.
            raise LitDataError("A mixture has no `batch_size` of its own. Set each source's.")
        if name != "weights":
            return super()._lit_assign(name, value)
        _checked_weights(value, list(self._sources))
        return value

    def _lit_facts(self, split: Split) -> DatasetFacts:
        sources = (reader.data for reader in self._lit_splits.readers().values())
        ours = (source for source in sources if isinstance(source, ResearchDataModule))
        facts = [each._lit_facts(split) for each in ours if each.dataset(split) is not None]
        return DatasetFacts.of_mixture(facts)

    def _lit_check_trainer(self, trainer: str | None) -> None:
        for key, source in self._sources.items():
            if isinstance(source, ResearchDataModule):
                source._lit_check_trainer(trainer)
            elif not hasattr(source, "as_original"):
                raise LitDataError(
                    f"Source {key!r} is a {type(source).__name__}, which has no `as_original`. "
                    "Use `train_dataloader()` and its siblings."
                )

    @property
    def _sources(self) -> dict[SourceKey, BaseDataModule[Any]]:
        return cast(MixedSplits, self._lit_splits).sources

    def _split(self, batch: Batch) -> tuple[Any, Batch]:
        fields = dict(batch)
        return self._sources[fields.pop("source")], fields


class MixedSplits(Splits):
    """A mixture's machinery, which passes on to its `sources` what is theirs to decide."""

    def __init__(
        self,
        data: MixedDataModule,
        sources: dict[SourceKey, BaseDataModule[Any]],
        train_transform: Transform | None,
    ) -> None:
        super().__init__(data)
        self.sources = sources
        self._own_options: dict[SourceKey, LoaderOptions] = {}
        self._laid_options: dict[SourceKey, LoaderOptions] = {}
        self._with_features: dict[SourceKey, Splits] = {}
        self.set_train_transform(train_transform)

    def set_loader(self, options: LoaderOptions) -> None:
        """Also give the sources those of the options that they have not set themselves."""
        super().set_loader(options)
        self._lay_options()

    def _lay_options(self) -> None:
        own, laid = dict(self._own_options), dict(self._laid_options)  # Copies share them.
        for key, source in self.sources.items():
            if source.loader is not laid.get(key):  # The user has given or assigned it.
                own[key] = source.loader
            laid[key] = _laid_over(own[key], self.data.loader)
            splits_of(source).set_loader(laid[key])
        self._own_options, self._laid_options = own, laid

    def stamp(self) -> object:
        """Cover the sources and the weights too."""
        weights = copy.copy(cast(MixedDataModule, self.data).weights)
        return super().stamp(), weights, [member.edits_in_fit for member in self.members()]

    def set_train_transform(self, transform: Transform | None) -> None:
        """Give it the form that each source needs."""
        self._train_transforms = {k: s._as_transform(transform) for k, s in self.sources.items()}
        self.forget()

    def forget(self) -> None:
        """Also drop the copies that read features."""
        super().forget()
        self._with_features = {}

    def refresh(self) -> None:
        """Pass the run's rules on, and notice what has been assigned here or to a source."""
        if any(each.loader is not self._laid_options[key] for key, each in self.sources.items()):
            self._lay_options()
        if isinstance(saved := self.data.hparams.get("sources"), dict | list):
            sources = self.sources if isinstance(saved, dict) else list(self.sources.values())
            self.save_argument("sources", sources)
        for member in self.members():
            if member.rules != self.rules:
                member.tracker.load(dataclasses.replace(member.tracker.loaded, rules=self.rules))
            member.refresh()
        super().refresh()

    def build(self, split: Split) -> RecordDataset | None:
        """Leave the features to the sources."""
        return self.data.build_dataset(split)

    def reader(self, key: SourceKey) -> Splits:
        """Return a source's machinery or, with features, a copy that knows of this mixture."""
        own = splits_of(self.sources[key])
        roots = (*own.features.roots, *(root._replace(source=key) for root in self.features.roots))
        if roots and key not in self._with_features:
            reader = self._with_features[key] = own.for_ranks(None)
            reader.built, reader.outer_transforms = {}, self._outer_transforms(key)
            reader.features = StoredFeatures(roots, own.features.load_images)
        return self._with_features.get(key, own)

    def readers(self) -> dict[SourceKey | None, Splits]:
        """Return each source's."""
        return {key: self.reader(key) for key in self.sources}

    def batch_size(self, split: Split) -> int:
        """Return the largest of the sources' batch sizes."""
        return max(source.batch_size for source in cast(MixedDataset, self.records(split)).sources)

    def layout(self, split: Split) -> BatchLayout:
        """Return the layout that stands for each source's."""
        layouts = {key: self.reader(key).layout(split) for key in self.sources}
        return MixedLayout({}, layouts=layouts)

    def transformed_source(self, split: Split) -> BaseDataModule[Any] | None:
        """Return the first source whose views a user's transform would get."""
        transformed = (self.reader(key) for key in self.sources if self._steps_of(key, split))
        return next((reader.data for reader in transformed if reader.has_views(split)), None)

    def reopen_features(self) -> None:
        """Forget the copies that have read any."""
        self.built, self._with_features = {}, {}

    def drop_features(self) -> None:
        """Drop the sources' too."""
        super().drop_features()
        self._with_features = {}
        for member in self.members():
            member.drop_features()

    def state_dict(self) -> dict[str, Any]:
        """Add what each source's plan rests on."""
        sources = {key: source.state_dict() for key, source in self.sources.items()}
        return super().state_dict() | {"sources": sources}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Also load each source's state."""
        super().load_state_dict(state)
        for key, own in state.get("sources", {}).items():
            if key in self.sources:
                self.sources[key].load_state_dict(own)
        self.built.clear()  # A source may have other records now.

    def agree_across_ranks(self) -> None:
        """Let each source agree, through the mixture's Trainer."""
        for member in self.members():
            member.data.trainer = self.data.trainer
            member.agree_across_ranks()
        self.built.clear()

    def for_ranks(self, ranks: Ranks | None) -> Self:
        """Copy the sources too."""
        splits = super().for_ranks(ranks)
        splits.sources = {k: splits_of(s).for_ranks(ranks).data for k, s in self.sources.items()}
        splits._with_features = dict(self._with_features)
        for key, source in splits.sources.items():
            splits_of(source).outer_transforms = self._outer_transforms(key)
        return splits

    def members(self) -> list[Splits]:
        """Return the sources' machinery."""
        return list(map(splits_of, self.sources.values()))

    def source_of(self, batch: Mapping[str, Any]) -> BaseDataModule[Any]:
        """Return the source that a batch names."""
        return self.sources[batch["source"]]

    def _basis(self) -> object:
        own = [(m.edits, m.data.batch_size, m.given_transforms(True)) for m in self.members()]
        return own, copy.copy(cast(MixedDataModule, self.data).weights), self.data.transform

    def _steps_of(self, key: SourceKey, split: Split) -> list[Transform]:
        """Return a source's transforms, followed by the mixture's."""
        return self.reader(key).transform_steps(split, self._outer_transforms(key))

    def _outer_transforms(self, key: SourceKey) -> TransformPair:
        return self.data.transform, self._train_transforms[key]

    def _chained_transforms(self, split: Split) -> Transform | None:
        kept = "sample_id", "source"
        chains = {key: TransformChain(self._steps_of(key, split), kept) for key in self.sources}
        return MixedTransform(chains) if any(chain.steps for chain in chains.values()) else None

    def _fingerprint(self, plan: Plan) -> Fingerprint:
        sources = cast(MixedDataset, self.records("train")).fingerprint_of_sources()
        return {**super()._fingerprint(plan), "sources": sources}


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
    # Ours go by their public names, whatever module an older checkpoint says that they lay in.
    is_ours = module.partition(".")[0] == "lit_data"
    kind = getattr(sys.modules.get("lit_data" if is_ours else module), name, None)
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
