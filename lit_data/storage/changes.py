"""Telling which of many loose files have changed, so that only those are read again."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from types import TracebackType
from typing import Any, Self

import msgspec
import numpy as np

from lit_data.arrays import Array
from lit_data.errors import NoDataError
from lit_data.parallel import thread_map
from lit_data.storage.files import Blob, Info, Storage, is_remote, revision_tag
from lit_data.storage.indexes import cached_index, current_revision, last_index, look_up_all
from lit_data.storage.packed import BytesColumnWriter, PackedIndex
from lit_data.storage.remote import is_http, with_retries
from lit_data.storage.stamps import stamp_of

MISSING = 1
"""The revision of a file that is not there."""

UNENCODABLE = (UnicodeEncodeError, OverflowError, TypeError, RecursionError)
"""What MessagePack raises for a value that it cannot hold."""

FILE_STATE = np.dtype([("revision", np.uint64), ("identity", np.uint64)])
"""A `revision` changes whenever a file may have. An `identity` outlasts `chmod` and a new link."""

_WORTH_A_LISTING = 256
_SECOND = 10**9
# The resolution of a file system's times, if they have fractions of a second and if not.
_FINE_TICK, _COARSE_TICK = _SECOND // 50, 2 * _SECOND


def file_states(storage: Storage, paths: Sequence[str], below: str = "") -> Array:
    """Look up each file's `FILE_STATE`. `below` is a folder that holds few others."""
    return storage.looked_up(hash(tuple(paths)), lambda: _look_up(storage, paths, below))


def shard_revisions(storage: Storage, paths: Sequence[str], reading: str = "") -> Array:
    """Hash each shard's `current_revision` with a way of reading it, or give `MISSING`."""

    def look_up(path: str) -> int:
        try:
            return stamp_of(f"{current_revision(storage, path)} {reading}".encode())
        except NoDataError:
            return MISSING

    return np.array(look_up_all(look_up, paths), np.uint64)


def is_as_indexed(blob: Blob, revision: int, identity: int) -> bool:
    """Tell whether a loose file that has just been read has a `FILE_STATE`.

    A server's answer tells only its size.
    """
    if blob.status is None:
        return identity in (0, blob.size)
    now = _local_state(blob.status)
    return revision == now[0] or identity == now[1]


def has_revision(storage: Storage, url: str, revision: int) -> bool:
    """Ask an object store whether a file is still as a listing has described it."""
    info = storage.info_if_present(url, fresh=True)
    if info is None or not revision_tag(info) or _remote_state(storage, info)[0] == revision:
        return True
    # A back end may describe a file otherwise in a listing.
    return bool(_look_up(storage, [url], url.rpartition("/")[0])["revision"][0] == revision)


def settle(changed_at: int) -> None:
    """Wait until a file or folder that changed at some time would get another for a new change."""
    tick = _FINE_TICK if changed_at % _SECOND else _COARSE_TICK
    if 0 <= (age := time.time_ns() - changed_at) < tick:
        time.sleep((tick - age) / _SECOND)


def mixed(*columns: Array) -> Array:
    """Hash some columns of 64-bit numbers, row by row."""
    result = np.zeros(np.broadcast_shapes(*(each.shape for each in columns)), np.uint64)
    for column in columns:
        result = (result ^ column.astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        result ^= result >> np.uint64(29)
    return result


def stamps_of_texts(texts: Iterable[str]) -> Array:
    """Hash each text."""
    encoded = map(str.encode, texts, repeat("utf-8"), repeat("surrogatepass"))
    return np.fromiter(map(stamp_of, encoded), np.uint64)


def digest_of(*arrays: Array) -> str:
    """Return a string that changes with some arrays."""
    contents = (np.ascontiguousarray(each).reshape(-1).view(np.uint8).data for each in arrays)
    return "".join(f"{stamp_of(content):016x}" for content in contents)


class Memo:
    """Keeps what was worked out from each file in the node's cache, for a later pass to reuse.

    A `with` block is one pass. What it does not ask for is forgotten. `kind` and `settings` are as
    for `cached_index`.
    """

    def __init__(self, storage: Storage, kind: str, settings: Any) -> None:
        self._storage, self._kind, self._settings = storage, kind, settings
        self._last = last_index(storage, kind, settings)
        self._keys: list[Array] = [np.empty(0, np.uint64)]
        self._values = BytesColumnWriter(storage.cache_dir)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        try:
            if error is None and len(keys := np.concatenate(self._keys)):
                order = keys.argsort()
                arrays = {"keys": keys[order], "rows": order, **self._values.arrays("values")}
                cached_index(
                    self._storage,
                    self._kind,
                    lambda: PackedIndex(arrays, {"private": True}),
                    settings=self._settings,
                    revision=digest_of(keys, np.diff(arrays["values.starts"])),
                )
        finally:
            self._values.close()

    def values(self, keys: Array, compute: Callable[[list[int]], Iterable[Any]]) -> list[Any]:
        """Return a value for each key. `compute` is given the places of those that are not known.

        A key covers a file's name and revision, or is 0 if that is unknown. A value is kept only if
        MessagePack can hold it, so an error is not.
        """
        encoded = self._known(keys)
        values = [msgspec.msgpack.decode(each) if each else None for each in encoded]
        unknown = [place for place, each in enumerate(encoded) if not each]
        for place, value in zip(unknown, compute(unknown), strict=True):
            values[place], encoded[place] = value, _encoded(value) if keys[place] else b""
        self._keys.append(keys)
        self._values.extend(encoded)
        return values

    def _known(self, keys: Array) -> list[bytes]:
        if (last := self._last) is None:
            return [b""] * len(keys)
        places = last["keys"].searchsorted(keys).clip(max=len(last["keys"]) - 1)
        rows, content = last["rows"][places], last["values"].data
        starts = last["values.starts"][rows]
        stops = np.where(last["keys"][places] == keys, last["values.starts"][rows + 1], starts)
        return [bytes(content[a:b]) for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]


def _encoded(value: Any) -> bytes:
    try:
        return msgspec.msgpack.encode(value)
    except UNENCODABLE:
        return b""


def _look_up(storage: Storage, paths: Sequence[str], below: str) -> Array:
    remote, newest = defaultdict[str, list[int]](list), 0

    def state_of(place: int, path: str) -> tuple[int, int]:
        nonlocal newest
        if is_remote(path):
            remote[below or path.rpartition("/")[0]].append(place)
            return MISSING, MISSING
        try:
            status = os.stat(path)  # noqa: PTH116 (making a Path would take longer than the call)
        except (OSError, ValueError):  # ValueError: a NUL in the name.
            return MISSING, MISSING
        newest = max(newest, status.st_ctime_ns)
        return _local_state(status)

    states = np.fromiter(map(state_of, range(len(paths)), paths), FILE_STATE, len(paths))
    settle(newest)
    single: list[int] = []
    for folder, places in remote.items():
        if is_http(folder) or not (below or len(places) >= _WORTH_A_LISTING):
            single += places
            continue
        listed = _listing(storage, folder, is_deep=bool(below))
        states[places] = [_remote_state(storage, listed.get(paths[n])) for n in places]
    infos = thread_map(lambda place: storage.info_if_present(paths[place]), single)
    states[single] = [_remote_state(storage, info) for info in infos]
    return states


def _listing(storage: Storage, folder: str, is_deep: bool) -> dict[str, Info]:
    """Describe a remote folder's files by their URLs, with a request for each thousand or so."""
    filesystem, inner = storage.filesystem(folder)
    filesystem.invalidate_cache(inner)
    depth = None if is_deep else 1
    listed = with_retries(folder, lambda: filesystem.find(inner, maxdepth=depth, detail=True))
    start = len(inner.rstrip("/"))
    return {folder.rstrip("/") + path[start:]: info for path, info in listed.items()}


def _local_state(status: os.stat_result) -> tuple[int, int]:
    """Count the time of the last change too, which a rename sets and no tool can set back."""
    size, modified = status.st_size, status.st_mtime_ns
    return (
        stamp_of(b"%d %d %d" % (size, modified, status.st_ctime_ns)),
        stamp_of(b"%d %d %d" % (size, modified, status.st_ino)),
    )


def _remote_state(storage: Storage, info: Info | None) -> tuple[int, int]:
    """A file that its server gives no `ETag` or time is taken to be new in each run."""
    if info is None:
        return MISSING, MISSING
    text = f"{info['size']} {revision_tag(info) or storage.started}"
    return stamp_of(text.encode()), info["size"] or 0
