"""Gathering one rank's features, and writing them a file at a time."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import deflate
import numpy as np

from lit_data.arrays import Array
from lit_data.errors import LitDataError
from lit_data.features.outputs import Column
from lit_data.features.rows import Piece, Row, bytes_of, dtype_name, tensor_of
from lit_data.features.store import ROWS, tensor_name
from lit_data.features.sweep import Receipt
from lit_data.features.tensor_files import write_table
from lit_data.storage.files import Storage, join


@dataclass
class Schema:
    """What must hold throughout a store, so that any samples of a group make a batch.

    Attributes:
        features: Each feature's `dtype`, and whether it is `ragged`.
        shapes: For each group, the shapes of those that are not.
    """

    features: dict[str, dict[str, Any]] = field(default_factory=dict)
    shapes: dict[str, dict[str, list[int]]] = field(default_factory=dict)

    def add(self, other: "Schema", folder: str) -> None:
        """Take in the schema of more samples, or say how it differs."""
        self.features = self.features or other.features
        if other.features != self.features:
            raise LitDataError(
                f"{folder} holds {_listed(self.features)}, and cannot also take "
                f"{_listed(other.features)}. Keep the model and `precision` as they were, or "
                "write to another folder."
            )
        for group, shapes in other.shapes.items():
            for name, known in self.shapes.setdefault(group, shapes).items():
                if shapes[name] != known:
                    raise LitDataError(
                        f"Samples that may share a batch have `{name}` of shapes {known} and "
                        f"{shapes[name]}. Pad it to one size, or return a list with a tensor for "
                        f"each sample; then write to another folder than {folder}."
                    )


class FileWriter:
    """Writes `<prefix>-00000.safetensors` and so on into a store's folder.

    Attributes:
        files: How many it has written.
    """

    def __init__(self, storage: Storage, folder: str, prefix: str, schema: Schema) -> None:
        self.storage, self.folder, self.prefix, self.schema = storage, folder, prefix, schema
        self.files = 0
        self._begin_file()

    @property
    def size(self) -> int:
        """The bytes that are not written yet."""
        return len(self._rows) + sum(map(len, self._features.values()))

    def add(
        self,
        group: str,
        places: Sequence[tuple[int, int]],
        receipts: Sequence[Receipt],
        columns: Mapping[str, Column],
    ) -> None:
        """Add a batch of one group. `places` has each sample's key and variant."""
        for schema in _schemas_of(group, columns):
            self.schema.add(schema, self.folder)
        for slot, ((key, variant), receipt) in enumerate(zip(places, receipts, strict=True)):
            pieces = {}
            for name, column in columns.items():
                tensor, flat = column.tensors[slot], self._features[name]
                content = bytes_of(tensor)
                checksum = deflate.crc32(content)
                pieces[name] = Piece(len(flat), len(content), list(tensor.shape), checksum)
                flat += content
            name_in_bytes = receipt.sample_id.encode(errors="surrogatepass")
            row = Row(key, variant, name_in_bytes, receipt.fields, pieces).encode()
            self._table.append((key, variant, len(self._rows), len(row)))
            self._rows += row

    def flush(self) -> None:
        """Write what has been added, if anything has."""
        if not self._table:
            return
        table: Array = np.array(self._table, np.uint64)
        arrays = dict(zip(("keys", "variants", "starts", "sizes"), table.T, strict=True))
        tensors = {ROWS: tensor_of("uint8", [-1], self._rows)}
        for name, flat in self._features.items():
            dtype = self.schema.features[name]["dtype"]
            tensors[tensor_name(name)] = tensor_of(dtype, [-1 if flat else 0], flat)
        path = join(self.folder, f"{self.prefix}-{self.files:05}.safetensors")
        self._begin_file()  # So that a write that fails is not tried again on the way out.
        write_table(self.storage, path, arrays, asdict(self.schema), tensors)
        self.files += 1

    def _begin_file(self) -> None:
        self._table: list[tuple[int, int, int, int]] = []
        self._rows, self._features = bytearray(), defaultdict[str, bytearray](bytearray)


def _schemas_of(group: str, columns: Mapping[str, Column]) -> list[Schema]:
    """Return a batch's schema, and a second one if its lists mix types."""
    shapes = {name: list(c.tensors[0].shape) for name, c in columns.items() if not c.ragged}
    dtypes = {name: sorted(set(map(dtype_name, c.tensors))) for name, c in columns.items()}
    return [
        Schema(
            {name: {"dtype": dtypes[name][end], "ragged": c.ragged} for name, c in columns.items()},
            {group: shapes},
        )
        for end in (0, -1)
    ]


def _listed(features: Mapping[str, Mapping[str, Any]]) -> str:
    return ", ".join(
        f"`{name}` ({'lists of ' * kind['ragged']}{kind['dtype']})"
        for name, kind in features.items()
    )
