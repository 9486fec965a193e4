"""Writing a source's rows into one packed index. `Source` reads it."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import msgspec
import numpy as np

from lit_data.arrays import Array
from lit_data.credentials import any_has_secrets
from lit_data.errors import BadSampleError
from lit_data.sources.captions import CaptionRule
from lit_data.sources.row_filter import RowFilter
from lit_data.storage.files import Storage
from lit_data.storage.packed import BytesColumnWriter, PackedIndex, pack_strings

_UNENCODABLE = (UnicodeEncodeError, OverflowError, TypeError, RecursionError)


class Numbering(dict[Any, int]):
    """Numbers its keys in the order in which they are first looked up."""

    def __missing__(self, key: Any) -> int:
        return self.setdefault(key, len(self))


class RowWriter:
    """Stores the cells of the rows that are kept, and numbers their shards. Close it after use.

    A shard is the number of one of the source's files, and a name within that. `arrays` names
    further ones that `add` will be given.

    Attributes:
        left_out: The other rows, by reason.
        faults: The first case of each reason that is a fault in the files.
    """

    def __init__(self, storage: Storage, arrays: Sequence[str] = ()) -> None:
        self.left_out, self.faults = Counter[str](), dict[str, str]()
        self.count, self._is_private = 0, False
        self._cells = BytesColumnWriter(storage.cache_dir)
        self._bad: list[BadSampleError] = []
        self._shards, self._forms = Numbering(), Numbering()
        self._arrays: defaultdict[str, list[Array]] = defaultdict(list)
        for name in ("shards", "weights", *arrays):  # So that a source may be empty.
            self._arrays[name].append(np.empty(0, np.int32))

    def add(
        self,
        rows: RowFilter,
        cells: Mapping[str, Sequence[Any]],
        rule: CaptionRule,
        shards: tuple[int, Sequence[str]],
        **arrays: Array,
    ) -> None:
        """Add a block. The first of `cells` names the rows' files. All go by the block's rows."""
        try:
            self._cells.extend(_encoded(cells, rows.kept))
        except _UNENCODABLE:
            odd = np.array([not _can_encode(row) for row in zip(*cells.values(), strict=True)])
            rows.drop(odd, "rows with an unusable value", "a name is no text, or a number too long")
            self._cells.extend(_encoded(cells, rows.kept))
        home, names = shards[0], list(compress(shards[1], rows.kept.tolist()))
        distinct = list(dict.fromkeys(names))
        files = compress(next(iter(cells.values())), rows.kept.tolist())
        self._is_private = self._is_private or any_has_secrets([*distinct, *files])
        shard_of = {name: self._shards[home, name] for name in distinct}
        form = self._forms[tuple(cells), tuple(rule.sources), tuple(rule.weights)]
        self._arrays["shards"].append(np.fromiter(map(shard_of.get, names), np.int32, len(names)))
        self._arrays["forms"].append(np.full(len(names), form, np.int32))
        for name, values in arrays.items():
            self._arrays[name].append(np.broadcast_to(values, rows.kept.shape)[rows.kept])
        self.count += len(names)

    def add_fault(self, error: BadSampleError) -> None:
        """Count a row that could not be read, and name it."""
        self.left_out[error.reason] += 1
        self.faults.setdefault(error.reason, str(error))
        self._bad.append(error)

    def finish(self, arrays: Mapping[str, Array], meta: Mapping[str, Any]) -> PackedIndex:
        """Return the index, with the caller's own values."""
        joined = {name: np.concatenate(self._arrays.pop(name)) for name in list(self._arrays)}
        joined |= self._cells.arrays("cells")
        joined |= pack_strings("shard_names", (name for _, name in self._shards))
        joined |= pack_strings("bad_reasons", (error.reason for error in self._bad))
        joined |= pack_strings("bad_cases", map(str, self._bad))
        joined["shard_homes"] = np.array([home for home, _ in self._shards], np.int32)
        own: dict[str, Any] = {
            "forms": list(self._forms),
            "left_out": self.left_out,
            "faults": self.faults,
        }
        own["private"] = self._is_private
        return PackedIndex(joined | dict(arrays), own | dict(meta))

    def close(self) -> None:
        """Close the file that the cells grow in."""
        self._cells.close()


def _encoded(cells: Mapping[str, Sequence[Any]], kept: Array) -> list[bytes]:
    rows = compress(zip(*cells.values(), strict=True), kept.tolist())
    return list(map(msgspec.msgpack.Encoder().encode, rows))


def _can_encode(row: Sequence[Any]) -> bool:
    try:
        msgspec.msgpack.encode(row)
    except _UNENCODABLE:
        return False
    return True
