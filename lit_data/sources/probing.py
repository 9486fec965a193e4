"""Reading some files at the first setup, to see whether the sizes that a table gives can be used.

Tools often record a photo's size before its EXIF rotation, which would choose the wrong bucket.
Measuring every file would make large tables slow, so that is done only if a probe finds one.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from lit_data.arrays import Array
from lit_data.errors import BadSampleError, NoDataError
from lit_data.plans.seeding import Permutation
from lit_data.readers.images.orientation import SIDEWAYS, turn_for, was_misrecorded
from lit_data.readers.media import MediaKind, stored_and_shown_size
from lit_data.sources.base import Source
from lit_data.storage.files import Blob, Storage
from lit_data.storage.index_dir import shared_index
from lit_data.storage.overlap import overlapped
from lit_data.storage.packed import PackedIndex

_LOCAL_IMAGES, _OTHER_FILES = 2048, 32
_MOST_BYTES = 2**27

Reader = Callable[[int], tuple[Blob, float]]
"""Returns a row's file or its start, and the height / width that was recorded for it."""


def trusts_sizes(storage: Storage) -> bool:
    """Tell whether the options leave it to a probe to say that files must be measured."""
    return storage.decoding.orientation == "auto" and storage.rules.limits_crops


def probe_source(source: Source) -> bool:
    """Tell whether an indexed source's sizes are from before a rotation.

    Remote shards are not probed, as a look at one file may fetch a whole shard.
    """

    def read(number: int) -> tuple[Blob, float]:
        row = source.row(number)
        return source.read_header(row), source.ratio(row)

    def rows(count: int) -> Array:
        if not source.is_sharded:
            return some_of(len(source), count)
        found, shards = np.empty(0, np.int64), source.packed["shards"]
        for shard in some_of(source.shard_count, count):  # A shard is opened for all its rows.
            own = np.flatnonzero(shards == shard)
            found = np.append(found, own[some_of(len(own), count - len(found))])
            if len(found) == count:
                break
        return found

    with suppress(NoDataError):  # A run that needs the files says so later.
        if len(source) and ((is_local := source.is_local) or not source.is_sharded):
            return probe(source.storage, source.packed, rows, read, source.media_kind, is_local)
    return False


def probe(
    storage: Storage,
    index: PackedIndex,
    rows: Callable[[int], Array],
    read: Reader,
    kind: MediaKind,
    is_local: bool,
    settings: Any = None,
) -> bool:
    """Tell whether any of some rows of an index was recorded before its rotation. It is cached.

    Args:
        storage: Says where the cache is.
        index: What the answer belongs to.
        rows: Chooses up to so many rows.
        read: Reads one.
        kind: What the files are.
        is_local: Whether they are cheap to read.
        settings: Further JSON values that the answer depends on.
    """
    count = _LOCAL_IMAGES if is_local and kind == "images" else _OTHER_FILES
    if index.stored is None:
        return bool(_probe(rows(count).tolist(), read, kind))
    name, checksum = index.stored[0].name, index.stored[1]

    def build() -> PackedIndex:
        return PackedIndex({}, {"of": checksum, "found": _probe(rows(count).tolist(), read, kind)})

    def is_current(found: PackedIndex) -> bool:
        return found.meta["of"] == checksum and found.meta["found"] is not None

    key = [name, settings]
    found = shared_index(storage, "probe-1", [], build, key, is_current, revision=checksum)
    return bool(found.meta["found"])


def some_of(size: int, count: int) -> Array:
    """Return up to `count` numbers under `size`, the same ones in every run."""
    return Permutation(size, "probe").take(range(min(size, count)))


def _probe(rows: Sequence[int], read: Reader, kind: MediaKind) -> bool | None:
    """Return None if no file could be read."""
    total = 0
    with overlapped(partial(_look_at, read, kind, row) for row in rows) as results:
        for size, is_misrecorded in results:
            if is_misrecorded or (total := total + size) > _MOST_BYTES:
                return is_misrecorded
    return False if total else None


def _look_at(read: Reader, kind: MediaKind, row: int) -> tuple[int, bool]:
    try:
        blob, ratio = read(row)
        may_turn = kind == "videos" or turn_for(blob, upright=True) in SIDEWAYS
        found = may_turn and was_misrecorded(ratio, *stored_and_shown_size(blob, kind))
    except (BadSampleError, NoDataError):  # Loading meets it again, and names it.
        return 0, False
    return len(blob.data), found
