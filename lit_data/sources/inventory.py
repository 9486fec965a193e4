"""Telling whether a source still has the same rows, without indexing it or reading an image."""

import hashlib
import io
from functools import partial
from typing import cast

from lit_data.features.listed import Inventory
from lit_data.sources.base import Source
from lit_data.sources.formats import format_by_name
from lit_data.storage.files import Storage, is_remote
from lit_data.storage.index_cache import cached_index, digest
from lit_data.storage.overlap import in_threads
from lit_data.storage.packed import PackedIndex

_LARGEST_CAPTION_FILE = 2**20


def inventory_of(source: Source) -> Inventory:
    """Return what changes with a source's rows, but not when its files are copied.

    It covers the names of images, the content of tables and small files, and the sizes of the rest.
    """

    def build() -> PackedIndex:
        names, paths = zip(*source.contents(), strict=True)
        mapped = in_threads if is_remote(paths[0]) else map
        stamps = list(mapped(partial(_stamp, source.storage), paths))
        return PackedIndex({}, {"inventory": digest([names, stamps])})

    settings = [source.kind, source.settings()]
    revisions = digest(source.revisions())
    index = cached_index(source.storage, "inventory-1", [], build, [settings, revisions])
    return Inventory(source.kind, index.meta["inventory"])


def _stamp(storage: Storage, path: str) -> str | int | None:
    if (kind := format_by_name(path)) == "media":
        return None
    size: int | None = storage.info(path)["size"]
    if kind in ("tar", "parquet") or (kind is None and (size or 0) > _LARGEST_CAPTION_FILE):
        return size
    with storage.open(path) as file:
        return hashlib.file_digest(cast(io.BufferedReader, file), "sha256").hexdigest()
