"""The machinery behind a DataModule. The library's own code uses it; users never see it."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, cast

from lightning.fabric.utilities import AttributeDict

from lit_data.datasets.bad_samples import SkipCounter
from lit_data.datasets.base import RecordDataset, Transform, ViewDataset
from lit_data.datasets.layout import BatchLayout
from lit_data.datasets.mixture import SourceKey
from lit_data.datasets.user_transforms import TransformChain
from lit_data.errors import LitDataError
from lit_data.features.datasets import FeatureDataset, SweptDataset, VariantDataset
from lit_data.loading.batch_dataset import TrainingDataset
from lit_data.loading.loader import EvaluationLoader, LoaderOrigin, TrainingLoader
from lit_data.loading.original_loader import (
    OriginalEvaluationLoader,
    OriginalForm,
    OriginalTrainingLoader,
)
from lit_data.loading.padding import PaddingDataset
from lit_data.loading.position import LoaderCursor, PositionTracker
from lit_data.loading.precision import keep_full_precision
from lit_data.loading.samplers import BatchKeySampler, EvaluationSampler, TrainingSampler
from lit_data.loading.state import Fingerprint, LoaderState
from lit_data.loading.trainer_link import Ranks, TrainerLink
from lit_data.loading.workers import torch_arguments
from lit_data.modules.hyperparameters import plain_value
from lit_data.modules.recipes import recipe_of
from lit_data.modules.stored_features import StoredFeatures
from lit_data.options import LoaderOptions, storage_for
from lit_data.plans.base import Plan
from lit_data.rules import RULES, Rules

if TYPE_CHECKING:
    from lit_data.modules.base import BaseDataModule

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")

TransformPair = tuple[Transform | None, Transform | None]
"""A `transform` and a `train_transform`."""


@dataclass
class StreamingChoice:
    """Whether shards that may be streamed are read by their whole index instead.

    The two ways have different orders, so a run decides once, and its checkpoints store that.

    Attributes:
        is_indexed: Tells whether this node's cache holds that index.
        decision: True for the index. It is None until it is first needed.
    """

    is_indexed: Callable[[], bool]
    decision: bool | None = None

    def uses_index(self) -> bool:
        """Return the decision, which by default follows the cache."""
        if self.decision is None:
            self.decision = self.is_indexed()
        return self.decision


class Splits:
    """A DataModule's datasets, their samplers and loaders, and the run that goes through them.

    Attributes:
        data: The DataModule. Its options are read late, as Lightning's tuner changes them.
        built: The datasets that have been needed so far.
        advice: What to tell users about a split that is needed but absent.
        streaming: Set by a DataModule whose training shards may be streamed.
        train_transform: Kept here, as users' subclasses often have an attribute of that name.
        features: The stored features' settings.
        outer_transforms: Those of the mixture whose private copy of a source this is.
        edits: Counts the assignments that have changed the records, for a mixture to notice.
        edits_in_fit: Counts those that the loaders of a running Trainer must follow.
    """

    def __init__(self, data: "BaseDataModule[Any]") -> None:
        self.data = data
        self.built: dict[Split, RecordDataset | None] = {}
        self.advice = "See its arguments."
        self.streaming: StreamingChoice | None = None
        self.train_transform: Transform | None = None
        self.features = StoredFeatures()
        self.outer_transforms: TransformPair = None, None
        self.edits = self.edits_in_fit = 0
        self._evaluated_rules: Rules | None = None
        self._begin_run(TrainerLink(data), RULES)
        self._built_on: object = None

    @property
    def rules(self) -> Rules:
        """The run's rules, which are the latest unless a loaded state has others."""
        is_evaluating = not self.link.may_resume
        return (is_evaluating and self._evaluated_rules) or self.tracker.loaded.rules

    def stamp(self) -> object:
        """Return a value that changes when the loaders that exist have to be made again."""
        return self.rules, self.edits_in_fit

    def save_argument(self, name: str, value: Any) -> None:
        """Put an assigned value into the hyperparameters: new ones, as copies share them."""
        self.data._hparams = AttributeDict(self.data.hparams, **{name: plain_value(value)})

    def use_rules(self, rules: Rules) -> None:
        """Make the DataModule's storage, and so what is built from now on, follow some rules."""
        data, srgb = self.data, self.data.loader.srgb
        if rules != data.storage.rules:
            self._drop_cached_properties()
        if srgb is None:
            srgb = data._lit_converts_profiles and rules.converts_colors
        decoding = data.storage.decoding._replace(
            srgb=bool(srgb), converts_video=rules.converts_colors
        )
        vars(data)["storage"] = replace(data.storage, rules=rules, decoding=decoding)

    def set_loader(self, options: LoaderOptions) -> None:
        """Take other loader options, and build the datasets again if they rest on those."""
        data, old = self.data, self.data.loader
        vars(data)["loader"] = options
        if storage_for(options) != storage_for(old) or options.srgb != old.srgb:
            vars(data)["storage"] = replace(storage_for(options), cluster=data.storage.cluster)
            self.use_rules(self.rules)
            self.forget()

    def set_train_transform(self, transform: Transform | None) -> None:
        """Check and take a `train_transform`."""
        self.train_transform = self.data._as_transform(transform)

    def forget(self) -> None:
        """Drop all that was built from the DataModule's options."""
        self.built, self.edits = {}, self.edits + 1
        self._drop_cached_properties()

    def _drop_cached_properties(self) -> None:
        for name in list(vars(self.data)):
            if name[0] == "_" and isinstance(getattr(type(self.data), name, None), cached_property):
                del vars(self.data)[name]

    def refresh(self) -> None:
        """Forget what was built before a state with other rules was loaded."""
        before, self._built_on = self._built_on, self._basis()
        if before not in (None, self._built_on):
            self.forget()

    def build(self, split: Split) -> RecordDataset | None:
        """Index and check a split, and join it with any stored features."""
        return self.features.build(self, split)

    def records(self, split: Split) -> RecordDataset:
        """Return a split's records, or say why there are none."""
        records, name = self.data.dataset(split), type(self.data).__name__
        if records is None:
            tried = SPLITS if split == "train" else ()  # Indexing training data may take long.
            found = [other for other in tried if self.data.dataset(other) is not None]
            only = f", only {' and '.join(found)} data" if found else ""
            raise LitDataError(f"This {name} was given no {split} data{only}. {self.advice}")
        if not len(records):
            left_out = {reason: count for reason, count in records.left_out.items() if count}
            cause = f"Left out: {left_out}. " if left_out else ""
            raise LitDataError(
                f"The {split} data of this {name} has no records. {cause}"
                "Check the files and the options that filter them."
            )
        return records

    def batch_size(self, split: Split) -> int:
        """Return the size of a split's largest batches."""
        evaluates = split != "train" or isinstance(self.built.get(split), SweptDataset)
        own = evaluates and self.data.loader.eval_batch_size
        return _largest(own or self.data.batch_size)

    def batch_sizes(self, split: Split) -> dict[str, int]:
        """Return the size of each group's batches."""
        return self.records(split).group_batch_sizes(self.batch_size(split))

    def layout(self, split: Split) -> BatchLayout:
        """Return the layout of a split's batches, with any stored features."""
        records, layout = self.data.dataset(split), self.data.layout
        return records.layout_from(layout) if isinstance(records, FeatureDataset) else layout

    def given_transforms(
        self, augment: bool, outer: TransformPair | None = None
    ) -> list[Transform]:
        """Return the user's transforms and then a mixture's, with or without those for training."""
        pairs = (self.data.transform, self.train_transform), outer or self.outer_transforms
        return [step for pair in pairs for step in pair[: 1 + augment] if step is not None]

    def transform_steps(self, split: Split, outer: TransformPair | None = None) -> list[Transform]:
        """Return those that a split's samples go through. A variant has those of its sweep."""
        if not isinstance(records := self.data.dataset(split), VariantDataset):
            return self.given_transforms(split == "train", outer)
        return self.given_transforms(records.variants > 0, outer) if records.load_images else []

    def transform(self, split: Split) -> Transform | None:
        """Return them as one, if there are any."""
        if self.data.loader.device_transforms and (source := self.transformed_source(split)):
            raise LitDataError(
                f"A `transform` or `train_transform` needs finished images, which the workers of a "
                f"{type(source).__name__} do not make with `device_transforms`. Switch that off, "
                "or transform the batch in the model's `on_after_batch_transfer`."
            )
        return self._chained_transforms(split)

    def has_views(self, split: Split) -> bool:
        """Tell whether `device_transforms` covers a split's own samples."""
        records = self.data.dataset(split)
        return isinstance(records, ViewDataset) and records.has_views

    def transformed_source(self, split: Split) -> "BaseDataModule[Any] | None":
        """Return a DataModule, this or a source, whose views a user's transform would get."""
        return self.data if self.transform_steps(split) and self.has_views(split) else None

    def sampler(self, split: Split) -> BatchKeySampler:
        """Return a new sampler of a split."""
        if split == "train":
            return self._training_sampler()
        groups, pad = self.records(split).groups(), self.data.loader.pad_evaluation
        return EvaluationSampler(self.link, groups, self.batch_sizes(split), pad)

    def training_loader(self, form: OriginalForm | None = None) -> TrainingLoader:
        """Return a new loader that goes on where the run stands."""
        data, records, sampler = self.data, self.records("train"), self._training_sampler()
        transform, layout = self.transform("train"), self.layout("train")
        self._keep_full_precision()
        dataset = TrainingDataset(records, layout, transform, data.loader, sampler.plan)
        return (OriginalTrainingLoader if form else TrainingLoader)(
            form.around(dataset) if form else dataset,
            arrange=form and form.arrange,
            sampler=sampler,
            cursor=LoaderCursor(self.tracker, sampler, self._fingerprint(sampler.plan)),
            largest_batch=self.batch_size("train"),
            origin=LoaderOrigin(self.stamp, partial(self.training_loader, form)),
            skip_counter=self.skip_counters["train"],
            **torch_arguments(data.loader, data.num_workers),
        )

    def evaluation_loader(self, split: Split, form: OriginalForm | None = None) -> EvaluationLoader:
        """Return a new loader of the validation or test data."""
        data, records = self.data, self.records(split)
        self._keep_full_precision()
        dataset = PaddingDataset(records, self.layout(split), self.transform(split), data.loader)
        return (OriginalEvaluationLoader if form else EvaluationLoader)(
            form.around(dataset) if form else dataset,
            arrange=form and form.arrange,
            sampler=self.sampler(split),
            origin=LoaderOrigin(self.stamp, partial(self.evaluation_loader, split, form)),
            skip_counter=self.skip_counters[split],
            **torch_arguments(data.loader, data.num_workers),
        )

    def swept_as(self, split: Split) -> Split:
        """Return the split whose stored features serve this one."""
        return "val" if split == "test" and self.data._tests_on_val else split

    def recipe(self, augment: bool) -> dict[str, Any]:
        """Return what decides the samples that features are computed from."""
        return recipe_of(self.data, self.given_transforms(augment))

    def reopen_features(self) -> None:
        """Read the stores anew when they are next needed, as a sweep may add to them."""
        if self.features.roots:
            self.built, self.features.rules = {}, None

    def drop_features(self) -> None:
        """From now on have all records, indexed afresh, without `features` or streaming."""
        self.built, self.streaming, self.features = {}, None, StoredFeatures()

    def state_dict(self) -> dict[str, Any]:
        """Return the place of the next training batch, and what its plan rests on."""
        choice = {"true_counts": self.streaming.decision} if self.streaming else {}
        return self.tracker.state().to_dict() | choice

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` returned."""
        loaded = LoaderState.from_dict(state)
        if self.link.may_resume:
            self.tracker.load(loaded)
        else:  # A model is evaluated on the kind of samples that it was trained on.
            self._evaluated_rules = loaded.rules
        if state.get("true_counts") is not None:
            self.decide_streaming(use_index=state["true_counts"])

    def decide_streaming(self, *, use_index: bool) -> None:
        """Overrule the cache, if there is a choice to make."""
        if self.streaming and self.streaming.decision != use_index:
            self.streaming.decision = use_index
            self.built.pop("train", None)

    def agree_across_ranks(self) -> None:
        """Make all ranks of a fit follow one plan, although nodes have caches of their own."""
        if self.streaming and self.link.fitting and (trainer := self.link.trainer):
            everywhere = trainer.strategy.reduce_boolean_decision(self.streaming.uses_index())
            self.decide_streaming(use_index=everywhere)

    def for_ranks(self, ranks: Ranks | None) -> Self:
        """Copy the DataModule with its built datasets, to play a rank in a run of its own."""
        self.refresh()
        data = copy.copy(self.data)
        data.trainer, splits = None, cast(Self, splits_of(data))
        splits.built, splits.streaming = dict(self.built), copy.copy(self.streaming)
        splits.features = copy.copy(self.features)
        splits._begin_run(TrainerLink(data, ranks), self.rules)
        return splits

    def members(self) -> "list[Splits]":
        """Return those that find and index files: this one, or a mixture's sources."""
        return [self]

    def readers(self) -> "dict[SourceKey | None, Splits]":
        """Return those whose records are read, by their keys in a mixture."""
        return {None: self}

    def source_of(self, batch: Mapping[str, Any]) -> "BaseDataModule[Any]":
        """Return the DataModule that made a batch: this one, or one of a mixture's sources."""
        return self.data

    def cache_folders(self) -> list[Path]:
        """Return the folders for indexes and downloads. A mixture may have several."""
        return sorted({member.data.storage.cache_dir for member in self.members()})

    def _basis(self) -> object:
        return self.rules

    def _begin_run(self, link: TrainerLink, rules: Rules) -> None:
        self.link, self.tracker = link, PositionTracker(link, rules)
        limit, warned = self.data.loader.max_bad_fraction, set[str]()
        self.skip_counters = {split: SkipCounter(limit, warned) for split in SPLITS}

    def _fingerprint(self, plan: Plan) -> Fingerprint:
        records = self.records("train")
        return {
            "seed": self.data.seed,
            "batch_size": _largest(self.data.batch_size),
            "records": len(records),
            "data": records.fingerprint(),
            "plan": plan.fingerprint(),
        }

    def _chained_transforms(self, split: Split) -> Transform | None:
        return TransformChain(steps) if (steps := self.transform_steps(split)) else None

    def _keep_full_precision(self) -> None:
        if self.link.running is not None:
            keep_full_precision(self.link.running.precision_plugin, self.data.layout)

    def _training_sampler(self) -> TrainingSampler:
        plan = self.records("train").plan(self.batch_size("train"), self.data.seed)
        return TrainingSampler(self.link, plan, self.data.loader.steps_per_epoch)


def _largest(batch_size: int | Mapping[Any, int]) -> int:
    return int(max(batch_size.values()) if isinstance(batch_size, Mapping) else batch_size)


def splits_of(data: "BaseDataModule[Any]") -> Splits:
    """Return a DataModule's machinery."""
    return data._lit_splits
