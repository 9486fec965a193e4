"""Listing folders without hidden files and clutter, and keeping such listings in the cache."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from lit_data.arrays import Array
from lit_data.credentials import any_has_secrets
from lit_data.errors import NoDataError
from lit_data.progress import with_progress
from lit_data.storage.changes import digest_of, file_states, settle, stamps_of_texts
from lit_data.storage.files import Storage, is_remote, join
from lit_data.storage.indexes import cached_index
from lit_data.storage.packed import PackedIndex, pack_strings, starts_of
from lit_data.storage.remote import with_retries

_CLUTTER = frozenset({".ds_store", "__macosx", "thumbs.db", "desktop.ini", ".ipynb_checkpoints"})
_SYSTEM_FOLDERS = frozenset(
    {"@eadir", "@tmp", "#recycle", "#snapshot"}  # Synology.
    | {"@recycle", "@recently-snapshot", "@__thumb", "@transcode", "~snapshot"}  # QNAP and NetApp.
    | {"$recycle.bin", "recycler", "system volume information", "lost+found"}
    | {"network trash folder", "temporary items", "__pycache__"}
    | {"_temporary", "_delta_log", "_spark_metadata"}  # Spark.
)

HIDDEN = "images and videos in hidden or system folders"
"""The reason under which `summary()` counts hidden files, and those in hidden folders."""


class FolderNames(NamedTuple):
    """The sorted names in a folder. `hidden` has the others, each with whether it is a folder."""

    files: list[str]
    folders: list[str]
    hidden: list[tuple[str, bool]]


class Tree(NamedTuple):
    """The relative paths of the `files` below a folder, of `hidden` ones, and of the `folders`."""

    root: str
    files: list[str]
    hidden: list[str]
    folders: list[str]


def is_hidden(name: str) -> bool:
    """Tell whether a file or folder is hidden, or is a system's own, such as a recycle bin."""
    return (name.startswith(".") and name not in (".", "..")) or name.lower() in _SYSTEM_FOLDERS


def is_clutter(path: str) -> bool:
    """Tell whether a relative path, in a folder or a tar, is an operating system's own file."""
    return "/._" in f"/{path}" or not _CLUTTER.isdisjoint(path.lower().split("/"))


def is_folder(storage: Storage, path: str) -> bool:
    """Tell whether a path or URL is a folder."""
    if not is_remote(path):
        return os.path.isdir(path)  # noqa: PTH112 (unlike Path's, it never raises)
    filesystem, inner = storage.filesystem(path)
    return with_retries(path, lambda: bool(filesystem.isdir(inner)))


def list_folder(storage: Storage, folder: str) -> FolderNames:
    """List one folder. Its name is never taken for a pattern."""
    return storage.looked_up(("listing", folder), lambda: _list_folder(storage, folder))


def _list_folder(storage: Storage, folder: str) -> FolderNames:
    try:
        entries = _remote_entries(storage, folder) if is_remote(folder) else _local_entries(folder)
    except OSError as error:
        cause = error.strerror or "no such folder"
        raise NoDataError(f"Cannot list {folder}: {cause}. Check the path.") from error
    kept, hidden = [], []
    for name, is_dir in sorted(entries):
        if is_hidden(name):
            hidden += [(name, is_dir)] * (is_dir or not is_clutter(name))
        elif name.lower() not in _CLUTTER:
            kept.append((name, is_dir))
    return FolderNames(
        files=[name for name, is_dir in kept if not is_dir],
        folders=[name for name, is_dir in kept if is_dir],
        hidden=hidden,
    )


def walk(storage: Storage, root: str) -> Iterator[tuple[str, FolderNames]]:
    """Yield a folder and all below it in sorted order. Links are followed, but never in circles."""
    pending: list[tuple[str, frozenset[str]]] = [(root, frozenset())]
    while pending:
        folder, ancestors = pending.pop()
        identity = folder if is_remote(folder) else os.path.realpath(folder)
        if identity not in ancestors:
            listing = list_folder(storage, folder)
            yield folder, listing
            below = (join(folder, name) for name in reversed(listing.folders))
            pending += [(path, ancestors | {identity}) for path in below]


def files_below(storage: Storage, root: str) -> list[str]:
    """Return the relative paths of all files below a folder, in `walk`'s order."""
    return [
        prefix + name for prefix, listing in _walk_below(storage, root) for name in listing.files
    ]


def tree_of(storage: Storage, root: str) -> Tree:
    """Do as `files_below` does, and also list what that passes over, so that it can be counted."""
    tree = Tree(root, [], [], [])
    for prefix, listing in _walk_below(storage, root):
        tree.folders.append(prefix)
        tree.files.extend(prefix + name for name in listing.files)
        for name, is_dir in listing.hidden:
            below = _all_below(storage, join(root, prefix + name)) if is_dir else [""]
            tree.hidden.extend(prefix + name + each for each in below)
    return tree


def _walk_below(storage: Storage, root: str) -> Iterator[tuple[str, FolderNames]]:
    start = len(join(root, ""))
    return ((join(folder, "")[start:], listing) for folder, listing in walk(storage, root))


def _all_below(storage: Storage, folder: str) -> list[str]:
    """List a hidden folder as far as it can be read, without following links."""
    if is_remote(folder):
        filesystem, inner = storage.filesystem(folder)
        paths = with_retries(folder, lambda: filesystem.find(inner))
    else:
        inner = folder
        paths = (f"{at}/{name}" for at, _, names in os.walk(folder) for name in names)
    return [name for path in paths if not is_clutter(name := path.removeprefix(inner))]


def states_below(storage: Storage, root: str, names: Sequence[str]) -> Array:
    """Return the `FILE_STATE` of each of some files below a folder."""
    return file_states(storage, [join(root, name) for name in names], below=root)


def revision_of_files(storage: Storage, root: str, names: Sequence[str]) -> str:
    """Return a string that changes with any of some files below a folder."""
    revisions = states_below(storage, root, names)["revision"]
    return digest_of(stamps_of_texts(["\0".join(names)]), revisions)


def _local_entries(folder: str) -> list[tuple[str, bool]]:
    with os.scandir(folder) as entries:
        return [(entry.name, entry.is_dir()) for entry in entries]


def _remote_entries(storage: Storage, folder: str) -> list[tuple[str, bool]]:
    filesystem, inner = storage.filesystem(folder)
    filesystem.invalidate_cache(inner)
    listed = with_retries(folder, lambda: filesystem.ls(inner, detail=True))
    return [
        (entry["name"].rstrip("/").rpartition("/")[2], entry["type"] == "directory")
        for entry in listed
        if entry["name"].rstrip("/") != inner.rstrip("/")  # Object stores list the folder itself.
    ]


# Cached listings

SelectFiles = Callable[[int, str, list[str]], list[str]]
"""Takes a root's position, a folder and its sorted names, and returns those to index, in order."""

Marker = Callable[[list[str]], bool]
"""Tells from all of a folder's names whether it is to be marked."""

_NO_TIME = -1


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
        select: SelectFiles,
        mark: Marker,
        settings: Any = None,
    ) -> None:
        @cache
        def build() -> PackedIndex:
            return _list_trees(storage, roots, select, mark)

        def is_current(index: PackedIndex) -> bool:
            has_times = not any(map(is_remote, roots))
            return has_same_times(index) if has_times else _same_listing(index, build())

        self._packed = cached_index(
            storage, kind, build, settings=[*roots, settings], is_current=is_current
        )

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


def pack_change_times(folders: Sequence[str]) -> dict[str, Array]:
    """Return the arrays by which an index can tell that some local folders have changed."""
    times = np.array(list(map(_settled_time, folders)), np.int64)
    return {"times": times, **pack_strings("folders", folders)}


def has_same_times(index: PackedIndex) -> bool:
    """Tell whether no file was added to, removed from or renamed in an index's local folders."""
    return np.array_equal(list(map(_change_time, index.strings("folders"))), index["times"])


def _list_trees(
    storage: Storage, roots: Sequence[str], select: SelectFiles, mark: Marker
) -> PackedIndex:
    root_numbers, folders, times, files, marks = [], [], [], [], []
    for number, root in enumerate(roots):
        for folder, time, listing in with_progress(_timed_walk(storage, root), root, "folders"):
            root_numbers.append(number)
            folders.append(folder)
            times.append(time)
            files.append(select(number, folder, listing.files))
            marks.append(mark(listing.files))
    return PackedIndex(
        {
            "roots": np.array(root_numbers, np.int32),
            "times": np.array(times, np.int64),
            "marks": np.array(marks, bool),
            "file_starts": starts_of(map(len, files)),
            **pack_strings("folders", folders),
            **pack_strings("files", (name for names in files for name in names)),
        },
        {"private": any_has_secrets(roots)},
    )


def _timed_walk(storage: Storage, root: str) -> Iterator[tuple[str, int, FolderNames]]:
    """Walk a tree, taking each folder's time before it is listed, so that no change is missed."""
    times = {root: _settled_time(root)}
    for folder, listing in walk(storage, root):
        yield folder, times.pop(folder), listing
        below = (join(folder, name) for name in listing.folders)
        times |= {path: _settled_time(path) for path in below}


def _settled_time(folder: str) -> int:
    """Return a folder's time, after waiting until any further change would get a new one."""
    changed_at = _change_time(folder)
    settle(changed_at)
    return changed_at


def _change_time(folder: str) -> int:
    """Return when a folder last changed. Unlike its modification time, tar cannot set this back."""
    try:
        status = os.stat(folder)  # noqa: PTH116 (making a Path would take longer than the call)
    except (OSError, ValueError):  # A URL, or a folder that is gone.
        return _NO_TIME
    return max(status.st_mtime_ns, status.st_ctime_ns)


def _same_listing(first: PackedIndex, second: PackedIndex) -> bool:
    names = ("folders", "folders.starts", "files", "files.starts", "file_starts", "marks")
    return all(np.array_equal(first[name], second[name]) for name in names)
