"""Reading the stored features of one split."""

import re
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import deflate
from torch import Tensor

from lit_data.errors import BadSampleError, LitDataError
from lit_data.features.rows import Piece, Row, tensor_of
from lit_data.features.settings import SETTINGS_NAME, Settings
from lit_data.features.tensor_files import damaged, read_table
from lit_data.storage.files import Storage, join
from lit_data.storage.index_cache import cached_index, look_up_all
from lit_data.storage.packed import PackedIndex
from lit_data.storage.ranges import read_range

INDEX_NAME = "index.safetensors"
FILE_PREFIX = "features-"
ROWS = "rows"
"""The tensor of a file that holds its encoded rows."""

_STORE_FILE = re.compile(
    rf"(^|/)(train|val|test)/(source-[^/]*/)?"
    rf"({SETTINGS_NAME}|{INDEX_NAME}|{FILE_PREFIX}[^/]*\.safetensors)(\.partial)?$"
)


def is_of_a_store(name: str) -> bool:
    """Tell whether a relative path is a file of a store that lies among the user's images."""
    return bool(_STORE_FILE.search(name))


def tensor_name(feature: str) -> str:
    """Return what a file calls a feature's flat tensor."""
    return f"features.{feature}"


class Stored(NamedTuple):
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

    def __init__(self, storage: Storage, folder: str, settings: Settings) -> None:
        self.storage, self.folder, self.settings = storage, folder, settings
        if not storage.exists(path := join(folder, INDEX_NAME)):
            raise LitDataError(
                f"The features in {folder} are unfinished: there is no {INDEX_NAME}. Run their "
                "sweep again, to its end. It goes on where it stopped."
            )
        self.index = cached_index(storage, "features-1", [path], partial(self._copy_of, path))
        files = {join(folder, file["name"]): file["size"] for file in self.index.meta["files"]}
        look_up_all(lambda file: self._require_size(file, files[file]), list(files))

    @property
    def features(self) -> dict[str, dict[str, Any]]:
        """Each feature's `dtype`, and whether it is `ragged`."""
        features: dict[str, dict[str, Any]] = self.index.meta["features"]
        return features

    def read(self, entry: int, variant: int, names: Iterable[str] = ()) -> Stored:
        """Read one variant of a sample with some or all features, or raise `BadSampleError`."""
        index = self.index
        file = index.meta["files"][index["files"][entry, variant]]
        path, offsets = join(self.folder, file["name"]), file["offsets"]
        start = offsets[ROWS] + int(index["starts"][entry, variant])
        try:
            stop = start + int(index["sizes"][entry, variant])
            row = Row.decode(read_range(self.storage, path, start, stop))
            if (row.key, row.variant) != (int(index["keys"][entry]), variant):
                raise ValueError("it is not the file that was indexed")
            features = {
                name: self._read_piece(path, offsets[tensor_name(name)], name, row.pieces[name])
                for name in names or self.features
            }
        except (OSError, ValueError) as error:
            detail = f"{error}; copy it again, or remove it and run the sweep again"
            raise BadSampleError(path, "damaged features", detail) from error
        return Stored(features, row.fields)

    def _read_piece(self, path: str, offset: int, name: str, piece: Piece) -> Tensor:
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
