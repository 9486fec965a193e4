"""Reading the stored features of one split, and the settings that they were made with."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple, Self, cast

import deflate
import msgspec
import numpy as np
from torch import Tensor

from lit_data.arrays import Array
from lit_data.datasets.bad_samples import logger
from lit_data.errors import BadSampleError, LitDataError, for_message
from lit_data.features.files import (
    FeatureSlice,
    Stamps,
    StoredRow,
    damaged,
    is_finite,
    read_table,
    tensor_of,
)
from lit_data.features.recipes import differences, recipe_for
from lit_data.readers.text import decode_json
from lit_data.rules import FIRST_RULES
from lit_data.storage.changes import mixed, stamps_of_texts
from lit_data.storage.files import Storage, join
from lit_data.storage.indexes import cached_index, look_up_all
from lit_data.storage.packed import PackedIndex
from lit_data.storage.shard_cache import reading_ranges

FORMAT_VERSION = 2
SETTINGS_NAME = "settings.json"
INDEX_NAME = "index.safetensors"
FILE_PREFIX = "features-"
ROWS = "rows"
"""The tensor of a file that holds its encoded rows."""

UNCHECKED = 0
"""The revision of a row of format 1, which has no stamps."""

NOT_FINITE = "infinite or NaN features"

_STORE_FILE = re.compile(
    rf"(^|/)(train|val|test)/(source-[^/]*/)?"
    rf"({SETTINGS_NAME}|{INDEX_NAME}|{FILE_PREFIX}[^/]*\.safetensors)"
    r"(\.partial|\.\d+\.claim)?$"
)


class _Version(msgspec.Struct):
    lit_data_format: int


class StoreSettings(msgspec.Struct):
    """What all the files of a store have in common.

    Attributes:
        variants: How many augmented draws each sample has, or 0 for the plain sample.
        recipe: The options that decide what a sample is, as JSON values.
        min_sizes: Those of the sweep's `SplitDescription`.
        weights: A checksum of the model that began the store, unless its weights were sharded.
        rules: The version of the rules that made its samples. Format 1 lacks it and the rest.
        fields: Those that the model was given, or None for all.
        per_caption: Whether it has a row for each distinct caption, and not for each sample.
        transformed: Whether a sweep's samples went through transforms of the user's.
        begun_by: Tells the sweep that began it from any other.
    """

    variants: int
    recipe: dict[str, Any]
    min_sizes: list[int] | None = None
    weights: str | None = None
    rules: int = FIRST_RULES.version
    fields: list[str] | None = None
    per_caption: bool = False
    transformed: bool = False
    begun_by: str = ""
    lit_data_format: int = FORMAT_VERSION

    def write(self, storage: Storage, folder: str) -> None:
        """Begin a store."""
        content = msgspec.json.format(msgspec.json.encode(self), indent=1)
        storage.write(join(folder, SETTINGS_NAME), content + b"\n")

    @staticmethod
    def read(storage: Storage, folder: str) -> "StoreSettings | None":
        """Return a store's settings, or None if none was begun in the folder."""
        if not storage.exists(path := join(folder, SETTINGS_NAME), fresh=True):
            return None
        content, expected = storage.read(path), "the settings that `FeatureWriter` wrote"
        version = decode_json(content, _Version, path, expected).lit_data_format
        if version > FORMAT_VERSION:
            raise LitDataError(
                f"The features in {folder} have format {version}, and this release reads up to "
                f"format {FORMAT_VERSION}. Upgrade lit_data."
            )
        return cast(StoreSettings, decode_json(content, StoreSettings, path, expected))

    def require(self, recipe: dict[str, Any], folder: str) -> None:
        """Fail unless some options give the samples that were swept."""
        if changes := differences(self.recipe, recipe_for(recipe, self.fields, self.per_caption)):
            raise LitDataError(
                f"The features in {folder} are of other samples: {changes}. Use the options of "
                "their sweep, or sweep again into another folder."
            )


def say_unchecked(folder: str) -> None:
    """Log that a store has rows of format 1."""
    message = (
        f"{folder} has rows of format 1, which cannot be checked: they are served even if their "
        "images have been edited. If any was, sweep into a new folder."
    )
    logger.warning("%s", for_message(message))


def is_of_a_store(name: str) -> bool:
    """Tell whether a relative path is a file of a store that lies among the user's images."""
    return bool(_STORE_FILE.search(name))


def tensor_name(feature: str) -> str:
    """Return what a file calls a feature's flat tensor."""
    return f"features.{feature}"


class StoredSample(NamedTuple):
    """A sample's features, and the parts of its row that are named alike."""

    features: dict[str, Tensor]
    fields: bytes
    stamps: Stamps
    signature: bytes


class FeatureStore:
    """The rows of a store. It holds no open file.

    Its index has an *entry* for each sample: its `keys`, and for each variant the `files`,
    `starts`, `sizes` and `revisions` of its row. In a finished store the latest sweep's come first,
    in their records' order, and the index counts them as `swept`. Captions are sorted by key.
    """

    def __init__(
        self, storage: Storage, folder: str, settings: StoreSettings, index: PackedIndex
    ) -> None:
        self.storage, self.folder, self.settings, self.index = storage, folder, settings, index

    @classmethod
    def open(cls, storage: Storage, folder: str, settings: StoreSettings) -> Self:
        """Open a finished store, whose index is then memory-mapped from the cache.

        Raises:
            LitDataError: If it is unfinished, or a file is missing or has another length.
        """
        if not storage.exists(path := join(folder, INDEX_NAME)):
            raise LitDataError(
                f"The features in {folder} are unfinished: there is no {INDEX_NAME}. Run their "
                "sweep again, to its end. It goes on where it stopped."
            )

        def copy() -> PackedIndex:
            return PackedIndex(*read_table(storage, path)[:2])

        store = cls(
            storage, folder, settings, cached_index(storage, "features-1", copy, files=[path])
        )
        files = {join(folder, file["name"]): file["size"] for file in store.index.meta["files"]}
        look_up_all(lambda file: store._require_size(file, files[file]), list(files))
        return store

    @property
    def features(self) -> dict[str, dict[str, Any]]:
        """Each feature's `dtype`, and whether it is `ragged`."""
        features: dict[str, dict[str, Any]] = self.index.meta["features"]
        return features

    @property
    def has_unchecked_rows(self) -> bool:
        """Whether any row is of format 1."""
        index = self.index
        return "revisions" not in index or bool(
            index["sizes"][index["revisions"] == UNCHECKED].any()
        )

    def of_entries(self, name: str, entries: Array) -> Array:
        """Return a column of the index for each variant of some entries, with 0 for entry -1."""
        if name not in self.index or not len(self.index["keys"]):
            return np.zeros((len(entries), max(1, self.settings.variants)), np.uint64)
        return np.asarray(self.index[name][entries] * (entries >= 0)[:, None])

    def row_ids(self, entries: Array) -> Array:
        """Return for each entry a number that changes when any of its rows is replaced."""
        files = self._file_ids[self.index["files"][entries]]
        return mixed(*files.T, *self.index["starts"][entries].T, *self.index["sizes"][entries].T)

    def entries_of(self, caption_keys: Array) -> Array:
        """Return the entries of some captions in a finished store, or -1."""
        if not len(known := self.index["keys"]):
            return np.full(len(caption_keys), -1)
        places = known.searchsorted(caption_keys).clip(max=len(known) - 1)
        return np.where(known[places] == caption_keys, places, -1)

    def read_caption(self, caption: str) -> StoredSample:
        """Read a caption's features, or raise `BadSampleError`."""
        if (entry := int(self.entries_of(stamps_of_texts([caption]))[0])) < 0:
            detail = f"{caption[:60]!r}; run the sweep again"
            raise BadSampleError(self.folder, "caption without stored features", detail)
        return self.read(entry, 0)

    def row(self, entry: int, variant: int) -> StoredRow:
        """Read one variant of a sample without its features, or raise `BadSampleError`."""
        return self._read(entry, variant, ())[0]

    def read(self, entry: int, variant: int, names: Iterable[str] = ()) -> StoredSample:
        """Read one variant of a sample with some or all features, or raise `BadSampleError`."""
        row, features = self._read(entry, variant, names or self.features)
        if not row.signature and not all(map(is_finite, features.values())):  # Format 1 took any.
            raise BadSampleError(self.folder, NOT_FINITE, "sweep into a new folder")
        return StoredSample(features, row.fields, row.stamps, row.signature)

    @cached_property
    def _file_ids(self) -> Array:
        return stamps_of_texts(file["name"] for file in self.index.meta["files"])

    def _read(
        self, entry: int, variant: int, names: Iterable[str]
    ) -> tuple[StoredRow, dict[str, Tensor]]:
        index = self.index
        file = index.meta["files"][index["files"][entry, variant]]
        path, offsets = join(self.folder, file["name"]), file["offsets"]
        start = offsets[ROWS] + int(index["starts"][entry, variant])
        try:
            with reading_ranges(self.storage, path) as read:
                row = StoredRow.decode(read(start, start + int(index["sizes"][entry, variant])))
                if (row.key, row.variant) != (int(index["keys"][entry]), variant):
                    raise ValueError("it is not the file that was indexed")
                return row, {
                    name: self._read_piece(read, offsets[tensor_name(name)], name, row.pieces[name])
                    for name in names
                }
        except (OSError, ValueError) as error:
            detail = f"{error}; copy it again, or remove it and run the sweep again"
            raise BadSampleError(path, "damaged features", detail) from error

    def _read_piece(
        self, read: Callable[[int, int], bytes], offset: int, name: str, piece: FeatureSlice
    ) -> Tensor:
        start = offset + piece.start
        content = read(start, start + piece.size) if piece.size else b""
        if deflate.crc32(content) != piece.checksum:
            raise ValueError(f"`{name}` has the wrong checksum")
        return tensor_of(self.features[name]["dtype"], piece.shape, content)

    def _require_size(self, path: str, written: int) -> None:
        if not self.storage.exists(path):
            raise damaged(path, "it is missing")
        if (size := self.storage.info(path)["size"]) not in (written, None):
            raise damaged(path, f"it has {size:,} of {written:,} bytes")
