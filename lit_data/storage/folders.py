"""Listing folders, without the clutter that laptops leave in them."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from lit_data.errors import NoDataError
from lit_data.storage.files import Storage, is_remote, join, revision_of
from lit_data.storage.remote import with_retries

_CLUTTER = frozenset({".ds_store", "__macosx", "thumbs.db", "desktop.ini", ".ipynb_checkpoints"})


class Listing(NamedTuple):
    """The sorted names in a folder."""

    files: list[str]
    folders: list[str]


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
    kept = sorted(entry for entry in entries if not is_clutter(entry[0]))
    return Listing(
        files=[name for name, is_dir in kept if not is_dir],
        folders=[name for name, is_dir in kept if is_dir],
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
    start = len(join(root, ""))
    folders = ((join(folder, "")[start:], listing) for folder, listing in walk(storage, root))
    return [prefix + name for prefix, listing in folders for name in listing.files]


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
