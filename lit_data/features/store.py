"""Reading the stored features of one split, and the settings that they were made with."""

import re
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple, cast

import deflate
import msgspec
from torch import Tensor

from lit_data.errors import BadSampleError, LitDataError
from lit_data.features.files import FeatureSlice, StoredRow, damaged, read_table, tensor_of
from lit_data.readers.text import decode_json
from lit_data.rules import FIRST_RULES
from lit_data.storage.files import Storage, join
from lit_data.storage.indexes import cached_index, look_up_all
from lit_data.storage.packed import PackedIndex
from lit_data.storage.shard_cache import read_range

FORMAT_VERSION = 2
SETTINGS_NAME = "settings.json"
INDEX_NAME = "index.safetensors"
FILE_PREFIX = "features-"
ROWS = "rows"
"""The tensor of a file that holds its encoded rows."""

_STORE_FILE = re.compile(
    rf"(^|/)(train|val|test)/(source-[^/]*/)?"
    rf"({SETTINGS_NAME}|{INDEX_NAME}|{FILE_PREFIX}[^/]*\.safetensors)(\.partial)?$"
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
        rules: The version of the rules that made its samples. Format 1 lacks it.
    """

    variants: int
    recipe: dict[str, Any]
    min_sizes: list[int] | None = None
    weights: str | None = None
    rules: int = FIRST_RULES.version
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
        if changes := differences(self.recipe, recipe):
            raise LitDataError(
                f"The features in {folder} are of other samples: {changes}. Use the options of "
                "their sweep, or sweep again into another folder."
            )


def differences(stored: dict[str, Any], present: dict[str, Any]) -> str:
    """Name the options that have changed, among those that both sides have."""
    return "; ".join(
        f"`{name}` was {old!r} and is now {present[name]!r}"
        for name, old in stored.items()
        if present.get(name, old) != old
    )


def is_of_a_store(name: str) -> bool:
    """Tell whether a relative path is a file of a store that lies among the user's images."""
    return bool(_STORE_FILE.search(name))


def tensor_name(feature: str) -> str:
    """Return what a file calls a feature's flat tensor."""
    return f"features.{feature}"


class StoredSample(NamedTuple):
    """A sample's features, and its other fields as `encode_fields` left them."""

    features: dict[str, Tensor]
    fields: bytes


class FeatureStore:
    """A finished store. It holds no open file, and its index is memory-mapped from the cache.

    The index has an *entry* for each sample: its `keys`, and for each variant the `files`,
    `starts` and `sizes` of its row. The latest sweep's come first, in their records' order, and
    the index counts them as `swept`.

    Raises:
        LitDataError: If it is unfinished, or a file is missing or has another length.
    """

    def __init__(self, storage: Storage, folder: str, settings: StoreSettings) -> None:
        self.storage, self.folder, self.settings = storage, folder, settings
        if not storage.exists(path := join(folder, INDEX_NAME)):
            raise LitDataError(
                f"The features in {folder} are unfinished: there is no {INDEX_NAME}. Run their "
                "sweep again, to its end. It goes on where it stopped."
            )
        self.index = cached_index(storage, "features-1", partial(self._copy_of, path), files=[path])
        files = {join(folder, file["name"]): file["size"] for file in self.index.meta["files"]}
        look_up_all(lambda file: self._require_size(file, files[file]), list(files))

    @property
    def features(self) -> dict[str, dict[str, Any]]:
        """Each feature's `dtype`, and whether it is `ragged`."""
        features: dict[str, dict[str, Any]] = self.index.meta["features"]
        return features

    def read(self, entry: int, variant: int, names: Iterable[str] = ()) -> StoredSample:
        """Read one variant of a sample with some or all features, or raise `BadSampleError`."""
        index = self.index
        file = index.meta["files"][index["files"][entry, variant]]
        path, offsets = join(self.folder, file["name"]), file["offsets"]
        start = offsets[ROWS] + int(index["starts"][entry, variant])
        try:
            stop = start + int(index["sizes"][entry, variant])
            row = StoredRow.decode(read_range(self.storage, path, start, stop))
            if (row.key, row.variant) != (int(index["keys"][entry]), variant):
                raise ValueError("it is not the file that was indexed")
            features = {
                name: self._read_piece(path, offsets[tensor_name(name)], name, row.pieces[name])
                for name in names or self.features
            }
        except (OSError, ValueError) as error:
            detail = f"{error}; copy it again, or remove it and run the sweep again"
            raise BadSampleError(path, "damaged features", detail) from error
        return StoredSample(features, row.fields)

    def _read_piece(self, path: str, offset: int, name: str, piece: FeatureSlice) -> Tensor:
        start = offset + piece.start
        content = read_range(self.storage, path, start, start + piece.size) if piece.size else b""
        if deflate.crc32(content) != piece.checksum:
            raise ValueError(f"`{name}` has the wrong checksum")
        return tensor_of(self.features[name]["dtype"], piece.shape, content)

    def _copy_of(self, path: str) -> PackedIndex:
        table = read_table(self.storage, path)
        return PackedIndex(table.arrays, table.meta)

    def _require_size(self, path: str, written: int) -> None:
        if not self.storage.exists(path):
            raise damaged(path, "it is missing")
        if (size := self.storage.info(path)["size"]) not in (written, None):
            raise damaged(path, f"it has {size:,} of {written:,} bytes")
