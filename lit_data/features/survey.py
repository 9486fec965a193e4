"""Going through a store's files: to learn what is left to do, and to write its index."""

from typing import Any

import numpy as np

from lit_data.arrays import Array
from lit_data.datasets.base import RecordDataset
from lit_data.errors import LitDataError
from lit_data.features.file_writer import Schema
from lit_data.features.keys import places_among
from lit_data.features.listed import list_records
from lit_data.features.store import FILE_PREFIX, INDEX_NAME
from lit_data.features.tensor_files import read_table, write_table
from lit_data.storage.files import Storage, join
from lit_data.storage.folders import list_folder
from lit_data.storage.overlap import in_threads


class Survey:
    """The rows that a store's files hold, finished or not. Of two alike, one counts.

    Attributes:
        files: Each file's `name`, `size` and tensors' `offsets`.
        schema: What they have in common.
        keys: The samples that have any row.
        places: The `files`, `starts` and `sizes` of their rows, by variant; 0 where absent.
    """

    def __init__(self, storage: Storage, folder: str, draws: int) -> None:
        self.storage, self.folder = storage, folder
        listed = list_folder(storage, folder).files
        names = [n for n in listed if n.startswith(FILE_PREFIX) and n.endswith(".safetensors")]
        tables = list(in_threads(lambda name: read_table(storage, join(folder, name)), names))
        self.files: list[dict[str, Any]] = [
            {"name": name, "size": table.size, "offsets": table.offsets}
            for name, table in zip(names, tables, strict=True)
        ]
        self.schema = Schema()
        for table in tables:
            self.schema.add(Schema(**table.meta), folder)

        def column(name: str) -> Array:
            return np.concatenate([np.empty(0, np.uint64), *(t.arrays[name] for t in tables)])

        self.keys, entries = np.unique(column("keys"), return_inverse=True)
        shape, rows = (len(self.keys), draws), (entries, column("variants"))
        self.places: dict[str, Array] = {
            "files": np.zeros(shape, np.int32),
            "starts": np.zeros(shape, np.int64),
            "sizes": np.zeros(shape, np.int32),
        }
        counts = [len(table.arrays["keys"]) for table in tables]
        self.places["files"][rows] = np.arange(len(tables)).repeat(counts)
        self.places["starts"][rows], self.places["sizes"][rows] = column("starts"), column("sizes")

    def has(self, keys: Array) -> Array:
        """Tell for each variant of some samples whether it is stored."""
        present = np.pad(self.places["sizes"] > 0, ((0, 1), (0, 0)))  # The last is for place -1.
        return np.asarray(present[places_among(self.keys, keys)])

    def write_index(self, records: RecordDataset, keys: Array, origin: dict[str, Any]) -> int:
        """Finish the store, and count the swept records that have all their variants in it.

        They are listed in it if their `origin` is given: parts of a `SplitDescription`.
        """
        stored = np.asarray(self.has(keys).all(axis=1))
        if not stored.any():
            raise LitDataError(f"Nothing was stored in {self.folder}, as every sample is bad.")
        swept = places_among(self.keys, keys[stored])
        is_other = np.asarray(self.places["sizes"].all(axis=1))
        is_other[swept] = False
        order = np.concatenate([swept, np.flatnonzero(is_other)])
        arrays = {name: array[order] for name, array in {"keys": self.keys, **self.places}.items()}
        meta: dict[str, Any] = {"features": self.schema.features, "files": self.files}
        meta["swept"] = len(swept)
        if origin:
            columns, listed = list_records(records, stored)
            arrays, meta["listed"] = arrays | columns, listed | origin
        write_table(self.storage, join(self.folder, INDEX_NAME), arrays, meta, {})
        return len(swept)
