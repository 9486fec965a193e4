"""A cached listing of folder trees, which notices added, removed and renamed files."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from lit_data.arrays import Array
from lit_data.credentials import any_has_secrets
from lit_data.storage.files import Storage, is_remote, join
from lit_data.storage.folders import Listing, walk
from lit_data.storage.index_cache import cached_index, with_progress
from lit_data.storage.packed import PackedIndex, pack_strings, starts_of

Selection = Callable[[int, str, list[str]], list[str]]
"""From a root's position, a folder and its sorted names to those to index, in the order wanted."""

Marker = Callable[[list[str]], bool]
"""Tells from all of a folder's names whether it is to be marked."""

_SECOND = 10**9
# How long a file system may go on giving one time stamp, if it counts fractions and if not.
_FINE_TICK, _COARSE_TICK = _SECOND // 50, 2 * _SECOND
_NO_STAMP = -1


class IndexedFolder(NamedTuple):
    """A folder that has selected files.

    Attributes:
        root: The position of its root.
        path: Its whole path.
        files: The rows of its files.
        is_marked: What the index's `mark` said of it.
    """

    root: int
    path: str
    files: range
    is_marked: bool


class FolderIndex:
    """Chosen files below some roots, numbered folder by folder.

    A folder's modification time changes with its entries, so checking the cached index takes one
    `stat` a folder, however many files there are. Object stores keep no such time, and are listed
    anew each time.

    `kind` names `select` and `mark`, with a version to raise when they change, and `settings` are
    the JSON values that they depend on.
    """

    def __init__(
        self,
        storage: Storage,
        roots: Sequence[str],
        kind: str,
        select: Selection,
        mark: Marker,
        settings: Any = None,
    ) -> None:
        @cache
        def build() -> PackedIndex:
            return _list_trees(storage, roots, select, mark)

        def is_current(index: PackedIndex) -> bool:
            is_stamped = not any(map(is_remote, roots))
            return has_same_stamps(index) if is_stamped else _same_listing(index, build())

        self._packed = cached_index(storage, kind, [], build, [*roots, settings], is_current)

    def folders(self) -> Iterator[IndexedFolder]:
        """Yield the folders that have selected files, root by root in sorted order."""
        starts, roots, marks = (self._packed[name] for name in ("file_starts", "roots", "marks"))
        for number in np.flatnonzero(np.diff(starts)).tolist():
            path = self._packed.string("folders", number)
            files = range(starts[number], starts[number + 1])
            yield IndexedFolder(int(roots[number]), path, files, bool(marks[number]))

    def path(self, file: int) -> str:
        """Return a file's path."""
        folder = int(self._packed["file_starts"].searchsorted(file, "right")) - 1
        return join(self._packed.string("folders", folder), self._packed.string("files", file))


def pack_stamps(folders: Sequence[str]) -> dict[str, Array]:
    """Return the arrays by which an index can tell that some local folders have changed."""
    stamps = np.array(list(map(_settled_stamp, folders)), np.int64)
    return {"stamps": stamps, **pack_strings("folders", folders)}


def has_same_stamps(index: PackedIndex) -> bool:
    """Tell whether no file was added to, removed from or renamed in an index's local folders."""
    return np.array_equal(list(map(_stamp, index.strings("folders"))), index["stamps"])


def _list_trees(
    storage: Storage, roots: Sequence[str], select: Selection, mark: Marker
) -> PackedIndex:
    root_numbers, folders, stamps, files, marks = [], [], [], [], []
    for number, root in enumerate(roots):
        for folder, stamp, listing in with_progress(_stamped_walk(storage, root), root, "folders"):
            root_numbers.append(number)
            folders.append(folder)
            stamps.append(stamp)
            files.append(select(number, folder, listing.files))
            marks.append(mark(listing.files))
    return PackedIndex(
        {
            "roots": np.array(root_numbers, np.int32),
            "stamps": np.array(stamps, np.int64),
            "marks": np.array(marks, bool),
            "file_starts": starts_of(map(len, files)),
            **pack_strings("folders", folders),
            **pack_strings("files", (name for names in files for name in names)),
        },
        {"private": any_has_secrets(roots)},
    )


def _stamped_walk(storage: Storage, root: str) -> Iterator[tuple[str, int, Listing]]:
    """Walk a tree, stamping each folder before it is listed, so that no later change is missed."""
    stamps = {root: _settled_stamp(root)}
    for folder, listing in walk(storage, root):
        yield folder, stamps.pop(folder), listing
        below = (join(folder, name) for name in listing.folders)
        stamps |= {path: _settled_stamp(path) for path in below}


def _settled_stamp(folder: str) -> int:
    """Return a folder's stamp, once so much time has passed that a change would get a new one."""
    stamp = _stamp(folder)
    tick = _FINE_TICK if stamp % _SECOND else _COARSE_TICK
    if 0 <= (age := time.time_ns() - stamp) < tick:
        time.sleep((tick - age) / _SECOND)
    return stamp


def _stamp(folder: str) -> int:
    """Return when a folder last changed. Unlike its modification time, tar cannot set this back."""
    try:
        status = os.stat(folder)  # noqa: PTH116 (making a Path would take longer than the call)
    except (OSError, ValueError):  # A URL, or a folder that is gone.
        return _NO_STAMP
    return max(status.st_mtime_ns, status.st_ctime_ns)


def _same_listing(first: PackedIndex, second: PackedIndex) -> bool:
    names = ("folders", "folders.starts", "files", "files.starts", "file_starts", "marks")
    return all(np.array_equal(first[name], second[name]) for name in names)
