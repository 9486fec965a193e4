"""A DataModule's `features`: finding each split's stores, and attaching them to its records."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from lit_data.datasets.bad_samples import logger
from lit_data.datasets.base import RecordDataset
from lit_data.datasets.mixture import SourceKey
from lit_data.errors import LitDataError, NoDataError, for_message, warn
from lit_data.family import SPLITS, FamilySpec, Inventory, Split, SplitDescription
from lit_data.features.datasets import NOT_STORED, FeatureDataset, ListedRecords, keys_of
from lit_data.features.recipes import as_json
from lit_data.features.store import SETTINGS_NAME, FeatureStore, StoreSettings, differences
from lit_data.storage.files import Storage, join, resolve

_UNLISTED = "stored samples that the latest sweep did not list"

FeaturePaths = str | Path | Sequence[str | Path] | None
"""The folder or URL that a `FeatureWriter` was given, or a list of them."""

_Build = Callable[[], RecordDataset | None]
_Recipe = Callable[[bool], dict[str, Any]]


class FeatureFolder(NamedTuple):
    """A `FeatureWriter`'s folder and, if it swept a mixture, the key of one source."""

    path: str
    source: SourceKey | None = None

    def store(self, split: str) -> str:
        """Return where a split's store lies."""
        return join(self.path, store_name(split, self.source))


def store_name(split: str, source: SourceKey | None) -> str:
    """Name a store's folder within its writer's."""
    return split if source is None else f"{split}/source-{quote(str(source), safe='')}"


def feature_folders(paths: FeaturePaths) -> tuple[FeatureFolder, ...]:
    """Check a `features` argument."""
    given: Any = [paths] if isinstance(paths, str | os.PathLike) else paths or []
    if not isinstance(given, Sequence) or not all(isinstance(p, str | os.PathLike) for p in given):
        raise LitDataError(f"`features` must be a folder or URL, or a list; got {paths!r}.")
    return tuple(FeatureFolder(resolve(path)) for path in given)


@dataclass
class StoredFeatures:
    """The arguments `features` and `load_images`.

    Attributes:
        min_sizes: Set where a store, and not the batch size, says how rare buckets are merged.
        rules: Set where a store, and not the run, says which version of the rules holds.
    """

    folders: tuple[FeatureFolder, ...] = ()
    load_images: bool = True
    min_sizes: list[int] | None = None
    rules: int | None = None

    def stored_rules(self, storage: Storage) -> int | None:
        """Return the version of the rules that the first store was begun with, if there is one."""
        begun = (
            StoreSettings.read(storage, f.store(each)) for f in self.folders for each in SPLITS
        )
        return next((settings.rules for settings in begun if settings), None)

    def attach(
        self, split: Split, storage: Storage, spec: FamilySpec, recipe: _Recipe, build: _Build
    ) -> RecordDataset | None:
        """Return a split's records, with their features if it has any.

        Args:
            split: The split.
            storage: The DataModule's `storage`.
            spec: What its family declares.
            recipe: Returns what decides its samples, with or without augmentation.
            build: Indexes the split's data. It is not called if a store stands in for that.
        """
        if not self.folders:
            if not self.load_images:
                raise LitDataError("`load_images=False` needs `features` to take their place.")
            return build()
        opened = {f: _open(storage, f, spec.stored_as(split), recipe) for f in self.folders}
        stores = [store for store in opened.values() if store]
        _require_joinable(stores)
        if stores and split == "train":
            self.min_sizes = stores[0].settings.min_sizes
        lacking = [folder.path for folder, store in opened.items() if store is None]
        description = None if self.load_images else spec.describe_split(split)
        if description and not stores:
            raise LitDataError(_not_swept(lacking[0], split, "and `load_images` is false"))
        inner = _without_images(stores[0], description, build) if description else build()
        if inner is None:
            return None
        warn(*(_not_swept(path, split, "whose batches go without them") for path in lacking))
        if not stores or not len(inner):
            return inner
        keys = inner.index if isinstance(inner, ListedRecords) else keys_of(inner)
        dataset = FeatureDataset(inner, keys, stores, self.load_images, spec.caption_drop(split))
        _report_missing(split, dataset)
        return dataset


def _open(
    storage: Storage, folder: FeatureFolder, split: Split, recipe: _Recipe
) -> FeatureStore | None:
    """Return a split's store, or None if only other splits were swept into the folder."""
    if settings := StoreSettings.read(storage, path := folder.store(split)):
        if settings.rules != storage.rules.version:
            raise LitDataError(
                f"The features in {path} are of samples made by rules {settings.rules}, and "
                f"the others by rules {storage.rules.version}, so their colours, flips and buckets "
                "may differ. Sweep the newer ones again, into a new folder and from a DataModule "
                "whose `features` is the older store."
            )
        settings.require(recipe(settings.variants > 0), path)
        return FeatureStore(storage, path, settings)
    if not any(StoreSettings.read(storage, folder.store(other)) for other in SPLITS):
        raise LitDataError(
            f"{folder.path} holds no features: there is no {join(path, SETTINGS_NAME)}. Give the "
            "folder that `FeatureWriter` was given, once it has swept this data."
        )
    return None


def _not_swept(path: str, split: str, consequence: str) -> str:
    return (
        f"{path} has no features of the {split} data, {consequence}. "
        f"Write them there too, from `data.sweep({split!r})`."
    )


def _require_joinable(stores: Sequence[FeatureStore]) -> None:
    if len(set((variants := {s.folder: s.settings.variants for s in stores}).values())) > 1:
        raise LitDataError(
            f"These features are of different draws, as their `variants` differ: {variants}. "
            "Sweep all with the same number."
        )
    names = Counter(name for store in stores for name in store.features)
    if twice := [name for name, count in names.items() if count > 1]:
        folders = [store.folder for store in stores if twice[0] in store.features]
        raise LitDataError(
            f"Each of {folders} has `{twice[0]}`. Give one of them. To add samples to a store, "
            "run its sweep again."
        )


def _without_images(
    store: FeatureStore, description: SplitDescription, build: _Build
) -> RecordDataset | None:
    """Take the store's list of records, unless the options or the files may give others now."""
    swept, present = store.index.meta["listed"], None
    changes = differences(swept["selection"], as_json(description.selection))
    with suppress(NoDataError):
        present = None if changes else description.inventory()
    if not changes and present is None:
        return _in_place_of_data(store, description)
    if present == Inventory(*swept["inventory"]):
        return ListedRecords(store, description)
    try:
        return build()
    except LitDataError as error:
        if present and present.kind != Inventory(*swept["inventory"]).kind:  # Such as sidecars.
            return _in_place_of_data(store, description)
        raise LitDataError(
            f"{error} The data is needed in spite of `load_images=False`, as it is not as it was "
            f"swept into {store.folder}: {changes or 'its files have changed'}."
        ) from error


def _in_place_of_data(store: FeatureStore, description: SplitDescription) -> ListedRecords:
    """Take the store's list for data that is gone, and say where it may not be what is meant."""
    records, names = ListedRecords(store, description), store.index.meta["listed"]["names"]
    unlisted = records.left_out[_UNLISTED] = len(store.index["keys"]) - len(records)
    if unlisted or names != description.names:
        message = (
            f"The data {description.names} is gone. In its place are the {len(records):,} samples "
            f"of the latest sweep into {store.folder}, of {names}. "
            f"{unlisted:,} others are left out."
        )
        logger.warning("%s", for_message(message))
    return records


def _report_missing(split: Split, dataset: FeatureDataset) -> None:
    folders, missing = " and ".join(s.folder for s in dataset.stores), dataset.left_out[NOT_STORED]
    if not len(dataset):
        raise LitDataError(
            f"None of the {missing:,} samples of the {split} data, such as "
            f"{dataset.inner.sample_id(0)!r}, is in {folders} with its present caption, size and "
            "bucket. Check that this is the data that was swept, and that it is split as it was."
        )
    if missing:
        message = f"Left out {missing:,} of {missing + len(dataset):,} {split} samples"
        advice = "Running the sweep again adds those that can be read."
        logger.warning("%s", for_message(f"{message}, which are not in {folders}. {advice}"))
    if missing and len({str(store.settings.min_sizes) for store in dataset.stores}) > 1:
        warn(
            f"{folders} were swept at different batch sizes, so the samples of rare buckets are "
            "left out. Sweep into new folders with one `batch_size` or `min_bucket_size`."
        )
