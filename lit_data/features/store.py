"""Reading the stored features of one split, and the settings that they were made with."""

import io
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any, NamedTuple, Self, cast

import deflate
import msgspec
import numpy as np
from torch import Tensor

from lit_data.arrays import Array, places_in_sorted
from lit_data.datasets.bad_samples import logger
from lit_data.errors import BadSampleError, LitDataError, for_message, only
from lit_data.features.files import (
    FeatureSlice,
    StoredRow,
    damaged,
    is_finite,
    read_table,
    tensor_of,
)
from lit_data.features.recipes import differences, recipe_for
from lit_data.loading.buffers import BufferPool
from lit_data.readers.text import decode_json
from lit_data.rules import FIRST_RULES
from lit_data.storage.changes import mixed, stamps_of_texts
from lit_data.storage.files import Storage, join
from lit_data.storage.indexes import cached_index, look_up_all
from lit_data.storage.packed import PackedIndex
from lit_data.storage.shard_cache import open_unbuffered

FORMAT_VERSION = 2
SETTINGS_NAME = "settings.json"
INDEX_NAME = "index.safetensors"
FILE_PREFIX = "features-"
ROWS = "rows"
"""The tensor of a file that holds its encoded rows."""

UNCHECKED = 0
"""The revision of a row of format 1, which has no stamps."""

NOT_FINITE = "infinite or NaN features"

Numbers = Sequence[int] | Array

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
        class_names: The names of the numbers in `label`, if the model was given that.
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
    class_names: list[str] = []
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
    """A sample's features, and its row."""

    features: dict[str, Tensor]
    row: StoredRow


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
        return places_in_sorted(self.index["keys"], caption_keys)

    def read_captions(self, captions: list[str]) -> list[StoredSample | BadSampleError]:
        """Read some captions' features."""
        entries = self.entries_of(stamps_of_texts(captions))
        known = entries[entries >= 0]
        found = iter(self.read_all(known, np.zeros_like(known)))
        reason = "caption without stored features"
        return [
            next(found)
            if entry >= 0
            else BadSampleError(self.folder, reason, f"{text[:60]!r}; run the sweep again")
            for text, entry in zip(captions, entries.tolist(), strict=True)
        ]

    def row(self, entry: int, variant: int) -> StoredRow:
        """Read one variant of a sample without its features, or raise `BadSampleError`."""
        return only(self.read_all([entry], [variant], ())).row

    def read_all(
        self, entries: Numbers, variants: Numbers, names: Iterable[str] | None = None
    ) -> list[StoredSample | BadSampleError]:
        """Read one variant of each of some samples, with all their features or the named ones."""
        index, places = self.index, (np.asarray(entries, np.intp), np.asarray(variants, np.intp))
        columns = [index[name][places].tolist() for name in ("starts", "sizes")]
        rows = list(
            zip(*columns, index["keys"][places[0]].tolist(), places[1].tolist(), strict=True)
        )
        slots_by_file = defaultdict(list)
        for slot, file in enumerate(index["files"][places].tolist()):
            slots_by_file[file].append(slot)
        features = [
            _Column(name, self.features[name], len(rows), self._memory)
            for name in (self.features if names is None else names)
        ]
        found: list[Any] = [None] * len(rows)
        for number, slots in slots_by_file.items():
            file = index.meta["files"][number]
            path, offsets = join(self.folder, file["name"]), file["offsets"]
            with ExitStack() as stack:
                opened = None
                for slot in slots:
                    try:
                        opened = opened or stack.enter_context(open_unbuffered(self.storage, path))
                        found[slot] = self._read(opened, offsets, rows[slot], slot, features)
                    except (OSError, ValueError) as error:
                        detail = f"{error}; copy it again, or remove it and run the sweep again"
                        found[slot] = BadSampleError(path, "damaged features", detail)
        return found

    @cached_property
    def _file_ids(self) -> Array:
        return stamps_of_texts(file["name"] for file in self.index.meta["files"])

    @cached_property
    def _memory(self) -> BufferPool:
        return BufferPool(max_lent=2 * len(self.features))

    def _read(
        self,
        file: io.RawIOBase,
        offsets: dict[str, int],
        place: tuple[int, int, int, int],
        slot: int,
        columns: list["_Column"],
    ) -> StoredSample | BadSampleError:
        start, size, key, variant = place
        file.seek(offsets[ROWS] + start)
        row = StoredRow.decode(file.read(size) or b"")
        if row.key != key or row.variant != variant:
            raise ValueError("it is not the file that was indexed")
        features = {}
        for column in columns:
            piece = row.pieces[column.name]
            features[column.name], memory = column.room_for(slot, piece)
            file.seek(offsets[column.tensor_name] + piece.start)
            if piece.size and (
                file.readinto(memory) != piece.size or deflate.crc32(memory) != piece.checksum
            ):
                raise ValueError(f"`{column.name}` has the wrong checksum")
        if not row.signature and not all(map(is_finite, features.values())):  # Format 1 took any.
            return BadSampleError(self.folder, NOT_FINITE, "sweep into a new folder")
        return StoredSample(features, row)

    def _require_size(self, path: str, written: int) -> None:
        if not self.storage.exists(path):
            raise damaged(path, "it is missing")
        if (size := self.storage.info(path)["size"]) not in (written, None):
            raise damaged(path, f"it has {size:,} of {written:,} bytes")


class _Column:
    """The memory that one feature of a batch is read into. It is reused, to spare page faults."""

    def __init__(self, name: str, kind: dict[str, Any], count: int, pool: BufferPool) -> None:
        self.name, self.tensor_name = name, tensor_name(name)
        self._dtype, self._count, self._pool = kind["dtype"], count, pool
        self._is_stacked = count > 1 and not kind["ragged"]
        self._shape: list[int] | None = None

    def room_for(self, slot: int, piece: FeatureSlice) -> tuple[Tensor, memoryview]:
        """Return a sample's empty tensor, and its bytes."""
        size = piece.size
        if self._shape is None and self._is_stacked and size:
            self._shape = piece.shape
            self._bytes = self._pool.allocate_private(self._count * size).memory.data
            self._tensors = tensor_of(
                self._dtype, [self._count, *piece.shape], self._bytes
            ).unbind()
        if piece.shape == self._shape:
            return self._tensors[slot], self._bytes[slot * size : (slot + 1) * size]
        own = np.empty(size, np.uint8).data
        return tensor_of(self._dtype, piece.shape, own), own
