"""Listing folders, without hidden folders and the clutter that laptops leave in them."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from lit_data.errors import NoDataError
from lit_data.storage.files import Storage, is_remote, join, revision_of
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
"""The reason under which `summary()` counts them, and hidden files too."""


class Listing(NamedTuple):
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


def list_folder(storage: Storage, folder: str) -> Listing:
    """List one folder. Its name is never taken for a pattern."""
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
    return Listing(
        files=[name for name, is_dir in kept if not is_dir],
        folders=[name for name, is_dir in kept if is_dir],
        hidden=hidden,
    )


def walk(storage: Storage, root: str) -> Iterator[tuple[str, Listing]]:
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


def _walk_below(storage: Storage, root: str) -> Iterator[tuple[str, Listing]]:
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


def revision_of_files(storage: Storage, root: str, names: Sequence[str]) -> str:
    """Return a string that changes with any of some files below a folder."""
    if is_remote(root):  # One listing, in place of a request for each file.
        filesystem, inner = storage.filesystem(root)
        listed = with_retries(root, lambda: filesystem.find(inner, detail=True))
        wanted = {name.rpartition("/")[2] for name in names}
        paths = (path for path in sorted(listed) if path.rpartition("/")[2] in wanted)
        stamps = (revision_of(listed[path]) for path in paths)
    else:
        stamps = (_local_stamp(f"{root}/{name}") for name in names)
    digest = hashlib.blake2b(digest_size=16)
    for text in chain(names, stamps):
        digest.update(f"{text}\0".encode(errors="surrogatepass"))
    return digest.hexdigest()


def _local_stamp(path: str) -> str:
    try:
        status = os.stat(path)  # noqa: PTH116 (making a Path would take longer than the call)
    except OSError:  # A link to nothing.
        return ""
    return f"{status.st_size}:{status.st_mtime_ns}"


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
