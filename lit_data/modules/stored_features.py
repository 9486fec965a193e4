"""A DataModule's `features`: finding each split's stores, and the dataset that reads them."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote

from lit_data.datasets.bad_samples import logger
from lit_data.datasets.base import RecordDataset
from lit_data.datasets.mixture import SourceKey
from lit_data.errors import LitDataError, NoDataError, for_message, warn
from lit_data.features.datasets import NOT_STORED, FeatureDataset
from lit_data.features.keys import keys_of
from lit_data.features.listed import Inventory, ListedRecords, Listing
from lit_data.features.settings import SETTINGS_NAME, Settings, differences
from lit_data.features.store import FeatureStore
from lit_data.modules.recipes import as_json
from lit_data.rules import FIRST_RULES, rules_of
from lit_data.storage.files import Storage, join, resolve

if TYPE_CHECKING:
    from lit_data.modules.splits import Split, Splits

_SPLITS = ("train", "val", "test")
_UNLISTED = "stored samples that the latest sweep did not list"

FeaturePaths = str | Path | Sequence[str | Path] | None
"""The folder or URL that a `FeatureWriter` was given, or a list of them."""


class Root(NamedTuple):
    """A `FeatureWriter`'s folder and, if it swept a mixture, the key of one source."""

    path: str
    source: SourceKey | None = None

    def folder(self, split: str) -> str:
        """Return where a split's store lies."""
        return join(self.path, store_name(split, self.source))


def store_name(split: str, source: SourceKey | None) -> str:
    """Name a store's folder within its writer's."""
    return split if source is None else f"{split}/source-{quote(str(source), safe='')}"


def roots_of(paths: FeaturePaths) -> tuple[Root, ...]:
    """Check a `features` argument."""
    given: Any = [paths] if isinstance(paths, str | os.PathLike) else paths or []
    if not isinstance(given, Sequence) or not all(isinstance(p, str | os.PathLike) for p in given):
        raise LitDataError(f"`features` must be a folder or URL, or a list; got {paths!r}.")
    return tuple(Root(resolve(path)) for path in given)


@dataclass
class StoredFeatures:
    """The arguments `features` and `load_images`.

    Attributes:
        min_sizes: Set where a store, and not the batch size, says how rare buckets are merged.
        rules: Set where a store, and not the run, says which version of the rules holds.
    """

    roots: tuple[Root, ...] = ()
    load_images: bool = True
    min_sizes: list[int] | None = None
    rules: int | None = None

    def require_images(self) -> None:
        """Fail in `as_original` if the batches have none."""
        if not self.load_images:
            raise LitDataError("`as_original` needs the images. Leave `load_images` on.")

    def caption_option(self, caption: object) -> dict[str, Any]:
        """Return the caption's columns for a recipe, if a store must have been swept with them.

        The first rules chose among captions that now have to be named. Where samples are made, the
        keys show whether the named one is the one that was stored.
        """
        is_shown_by_keys = self.rules == FIRST_RULES.version and self.load_images
        return {} if is_shown_by_keys else {"columns.caption": caption}

    def stored_rules(self, storage: Storage) -> int | None:
        """Return the version of the rules that the first store was begun with, if there is one."""
        begun = (Settings.read(storage, r.folder(each)) for r in self.roots for each in _SPLITS)
        return next((settings.rules for settings in begun if settings), None)

    def build(self, splits: "Splits", split: "Split") -> RecordDataset | None:
        """Return a split's records, with their features if it has any."""
        data = splits.data
        if self.rules is None:
            self.rules = self.stored_rules(data.storage)
        splits.use_rules(rules_of(self.rules) if self.rules else splits.rules)
        if not self.roots:
            if not self.load_images:
                raise LitDataError("`load_images=False` needs `features` to take their place.")
            return data.build_dataset(split)
        splits.streaming = None  # Every sample must be known, to tell which are stored.
        opened = {root: _open(splits, root, split) for root in self.roots}
        stores = [store for store in opened.values() if store]
        _require_joinable(stores)
        if stores and split == "train":
            self.min_sizes = stores[0].settings.min_sizes
        lacking = [root.path for root, store in opened.items() if store is None]
        listing = None if self.load_images else data._lit_listing(split)
        if listing and not stores:
            raise LitDataError(_not_swept(lacking[0], split, "and `load_images` is false"))
        inner = _without_images(splits, split, stores[0], listing) if listing else None
        if inner is None and (inner := data.build_dataset(split)) is None:
            return None
        warn(*(_not_swept(path, split, "whose batches go without them") for path in lacking))
        if not stores or not len(inner):
            return inner
        keys = inner.keys if isinstance(inner, ListedRecords) else keys_of(inner)
        dataset = FeatureDataset(inner, keys, stores, self.load_images, data._lit_revisit(split))
        _report(splits, split, dataset)
        return dataset


def _open(splits: "Splits", root: Root, split: "Split") -> FeatureStore | None:
    storage, folder = splits.data.storage, root.folder(splits.swept_as(split))
    if settings := Settings.read(storage, folder):
        if settings.rules != storage.rules.version:
            raise LitDataError(
                f"The features in {folder} are of samples made by rules {settings.rules}, and "
                f"the others by rules {storage.rules.version}, so their colours, flips and buckets "
                "may differ. Sweep the newer ones again, into a new folder and from a DataModule "
                "whose `features` is the older store."
            )
        settings.require(splits.recipe(augment=settings.variants > 0), folder)
        return FeatureStore(storage, folder, settings)
    if not any(Settings.read(storage, root.folder(other)) for other in _SPLITS):
        raise LitDataError(
            f"{root.path} holds no features: there is no {join(folder, SETTINGS_NAME)}. Give the "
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
    splits: "Splits", split: "Split", store: FeatureStore, listing: Listing
) -> RecordDataset | None:
    """Take the store's list of records, unless the options or the files may give others now."""
    swept, present = store.index.meta["listed"], None
    changes = differences(swept["selection"], as_json(listing.selection))
    with suppress(NoDataError):
        present = None if changes else listing.inventory()
    if not changes and present is None:
        return _in_place_of_data(store, listing)
    if present == Inventory(*swept["inventory"]):
        return ListedRecords(store, listing)
    try:
        return splits.data.build_dataset(split)
    except LitDataError as error:
        if present and present.kind != Inventory(*swept["inventory"]).kind:  # Such as sidecars.
            return _in_place_of_data(store, listing)
        raise LitDataError(
            f"{error} The data is needed in spite of `load_images=False`, as it is not as it was "
            f"swept into {store.folder}: {changes or 'its files have changed'}."
        ) from error


def _in_place_of_data(store: FeatureStore, listing: Listing) -> ListedRecords:
    """Take the store's list for data that is gone, and say where it may not be what is meant."""
    records, names = ListedRecords(store, listing), store.index.meta["listed"]["names"]
    unlisted = records.left_out[_UNLISTED] = len(store.index["keys"]) - len(records)
    if unlisted or names != listing.names:
        message = (
            f"The data {listing.names} is gone. In its place are the {len(records):,} samples of "
            f"the latest sweep into {store.folder}, of {names}. {unlisted:,} others are left out."
        )
        logger.warning("%s", for_message(message))
    return records


def _report(splits: "Splits", split: "Split", dataset: FeatureDataset) -> None:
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
    unused = len(splits.given_transforms(True)) > len(splits.given_transforms(False))
    if unused and split == "train" and not dataset.variants:
        warn(f"`train_transform` is not applied, as {folders} was swept without `variants`.")
