"""Telling whether a source still has the same rows, without indexing it or reading an image."""

import hashlib
import io
from functools import partial
from typing import cast

from lit_data.sources.base import Source
from lit_data.sources.formats import format_by_name
from lit_data.storage.files import Storage, is_remote
from lit_data.storage.index_cache import cached_index, digest
from lit_data.storage.overlap import in_threads
from lit_data.storage.packed import PackedIndex


def inventory_of(source: Source) -> str:
    """Return a string that changes with a source's rows, but not when its files are copied.

    It covers the names of images, the sizes of tars and Parquet files, and the content of the rest.
    """

    def build() -> PackedIndex:
        names, paths = zip(*source.contents(), strict=True)
        mapped = in_threads if is_remote(paths[0]) else map
        stamps = list(mapped(partial(_stamp, source.storage), paths))
        return PackedIndex({}, {"inventory": digest([names, stamps])})

    settings = [source.kind, source.settings()]
    revisions = digest(source.revisions())
    index = cached_index(source.storage, "inventory-1", [], build, [settings, revisions])
    return str(index.meta["inventory"])


def _stamp(storage: Storage, path: str) -> str | int | None:
    match format_by_name(path):
        case "media":
            return None
        case "tar" | "parquet":
            size: int | None = storage.info(path)["size"]
            return size
    with storage.open(path) as file:
        return hashlib.file_digest(cast(io.BufferedReader, file), "sha256").hexdigest()
