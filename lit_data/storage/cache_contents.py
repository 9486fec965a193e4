"""Listing and removing what lit_data has put into a cache folder, and nothing else."""

import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple

from filelock import BaseFileLock, FileLock, Timeout

from lit_data.errors import LitDataError
from lit_data.storage.cache_folder import CacheFolder
from lit_data.storage.packed import remove_unless_held

CachePart = Literal["indexes", "shards"]

_NAMES: dict[CachePart, re.Pattern[str]] = {
    "indexes": re.compile(r"(?P<kind>[\w-]+)-[0-9a-f]{24}\.(index|(index\.)?partial)"),
    "shards": re.compile(r"[0-9a-f]{32}\.(tar|\d+\.(\w+\.)?partial)"),
}


class CachedFile(NamedTuple):
    """An index, or a downloaded or decompressed shard.

    Attributes:
        part: The subfolder that it lies in.
        kind: What it is, such as `coco-1`.
        path: Where it is.
        size: Its bytes.
        modified: When it was written or, for a shard, last read.
    """

    part: CachePart
    kind: str
    path: Path
    size: int
    modified: float


def cached_files(cache_dir: Path) -> Iterator[CachedFile]:
    """Yield the plain files that have the place and the hashed name that we give ours."""
    for part, pattern in _NAMES.items():
        for path in chain((cache_dir / part).glob("*"), (cache_dir / part).glob("unfinished/*")):
            with suppress(FileNotFoundError):  # A running job has just removed it.
                match, status = pattern.fullmatch(path.name), path.lstat()
                if match and stat.S_ISREG(status.st_mode):
                    finished = path.suffix != ".partial"
                    kind = match.groupdict().get("kind", "tar") if finished else "unfinished"
                    yield CachedFile(part, kind, path, status.st_size, status.st_mtime)


def remove(file: CachedFile) -> bool:
    """Remove a file unless a job is writing or has mapped it, and tell whether it is gone.

    A job that reads a shard keeps what it has open, and fetches the shard again when it must.
    """
    try:
        with _writers_lock(file).acquire(blocking=False):
            removed = remove_unless_held(file.path)
            if removed and file.path.suffix == ".tar":
                CacheFolder(file.path.parent, limit=0).forget(file.path.stem)
            return removed
    except FileNotFoundError:
        return True
    except Timeout:
        return False
    except OSError as error:
        raise LitDataError(
            f"Cannot remove {file.path}: {error.strerror or error}. "
            "Clear the cache as the user who owns it."
        ) from error


def _writers_lock(file: CachedFile) -> BaseFileLock:
    key = file.path.name.partition(".")[0]
    if file.part == "indexes":
        return FileLock(file.path.with_name(f"{key}.lock"))
    shards = next(folder for folder in file.path.parents if folder.name == file.part)
    return CacheFolder(shards, limit=0).lock(key)
