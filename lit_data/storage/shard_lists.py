"""From the `shards` argument to a list of shards."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from lit_data.errors import LitDataError, warn
from lit_data.storage.files import Storage, is_pipe, is_remote, join, resolve, with_retries
from lit_data.storage.folders import is_clutter, is_folder, walk
from lit_data.storage.packed import PackedIndex, pack_strings

_SUFFIXES = (".tar", ".tar.gz", ".tgz")


class Shards:
    """Numbered shards. Each has a path, and a short name that stays when the data is moved."""

    def __init__(self, paths: Sequence[str], names: Sequence[str]) -> None:
        self._strings = PackedIndex(pack_strings("paths", paths) | pack_strings("names", names))
        self._count = len(paths)

    def __len__(self) -> int:
        return self._count

    def path(self, shard: int) -> str:
        """Return a shard's path, URL or `pipe:` command."""
        return self._strings.string("paths", shard)

    def name(self, shard: int) -> str:
        """Return a shard's path below the folder that all shards share."""
        return self._strings.string("names", shard)

    def paths(self) -> list[str]:
        """Return every shard's path."""
        return list(self._strings.strings("paths"))

    def names(self) -> list[str]:
        """Return every shard's name."""
        return list(self._strings.strings("names"))


def as_patterns(shards: str | Path | Sequence[str | Path]) -> list[str]:
    """Split the argument at `::`, and make local paths absolute. No file is touched."""
    given = [shards] if isinstance(shards, str | os.PathLike) else shards
    parts = [part for each in given for part in os.fspath(each).split("::") if part]
    if not parts:
        raise LitDataError("`shards` is empty. Give a path, folder, glob or URL, or a list.")
    return [part if is_pipe(part) else resolve(part) for part in parts]


def find_shards(storage: Storage, patterns: Sequence[str]) -> list[str]:
    """Expand braces, globs and folders. A name that ends like a tar is not looked up."""
    found = Counter(path for pattern in patterns for path in _expand(storage, pattern))
    if found.total() > len(found):
        named = zip(short_names(list(found)), found.values(), strict=True)
        repeated = [name for name, count in named if count > 1]
        message = f"{len(repeated)} shards are listed twice, such as {repeated[0]}."
        warn(f"{message} Each is used once.")
    return list(found)


def short_names(paths: Sequence[str]) -> list[str]:
    """Leave out the shared folder, and commands and queries, which may hold credentials."""
    plain = {
        number: re.sub(r"(?<=://)[^/]*@|\?.*", "", path) if is_remote(path) else path
        for number, path in enumerate(paths)
        if not is_pipe(path)
    }
    start = os.path.commonprefix(list(plain.values())).rfind("/") + 1  # noqa: RUF071
    names = [plain[n][start:] if n in plain else f"pipe-{n}" for n in range(len(paths))]
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name}-{n}" for n, name in enumerate(names)]


def _expand(storage: Storage, pattern: str) -> Iterator[str]:
    if is_pipe(pattern):
        yield from _expand_braces(pattern)
        return
    literal, rest = _split_at_pattern(pattern)
    for name in _expand_braces(rest):
        matches = _glob(storage, literal, name) if _is_glob(literal, name) else [literal + name]
        for path in matches:
            is_file = _is_tar(path) or not is_folder(storage, path)
            yield from [path] if is_file else _tars_below(storage, path)


def _split_at_pattern(pattern: str) -> tuple[str, str]:
    """Split off the start that exists on disk, in which `[` and `{` are plain characters."""
    if is_remote(pattern):
        scheme, separator, rest = pattern.partition("://")
        return scheme + separator, rest
    if os.path.lexists(pattern):
        return pattern, ""
    folder = next(parent for parent in Path(pattern).parents if os.path.lexists(parent))
    start = join(str(folder), "")
    return start, pattern.removeprefix(start)


def _expand_braces(pattern: str) -> list[str]:
    if "{" not in pattern:
        return [pattern]
    from webdataset.shardlists import expand_urls  # Workers are spared the import.

    try:
        return list(expand_urls(pattern))
    except (ValueError, AssertionError) as error:  # The latter for an unset ${VARIABLE}.
        raise LitDataError(f"Cannot expand the braces in `shards`: {error}") from error


def _is_glob(literal: str, name: str) -> bool:
    if literal.startswith(("http://", "https://")):  # There `?` starts the query.
        return "*" in name.partition("?")[0]
    return any(character in name for character in "*?[")


def _glob(storage: Storage, literal: str, name: str) -> list[str]:
    if is_remote(literal):
        filesystem, inner = storage.filesystem(literal + name)
        filesystem.invalidate_cache()
        found = with_retries(inner, lambda: filesystem.glob(inner))
        matches = sorted(filesystem.unstrip_protocol(p) for p in found if not is_clutter(p))
    else:
        found = glob.glob(name, root_dir=literal, recursive=True)  # noqa: PTH207
        matches = sorted(literal + path for path in found if not is_clutter(path))
    if not matches:
        raise LitDataError(f"Nothing matches {literal + name}. Check `shards`.")
    return [path for path in matches if _is_tar(path)] or matches  # Tools put statistics beside.


def _tars_below(storage: Storage, root: str) -> list[str]:
    files = (
        join(folder, name) for folder, listing in walk(storage, root) for name in listing.files
    )
    if tars := [path for path in files if _is_tar(path)]:
        return tars
    raise LitDataError(f"{root} holds no {', '.join(_SUFFIXES)} files. Check `shards`.")


def _is_tar(path: str) -> bool:
    return (path.partition("?")[0] if is_remote(path) else path).lower().endswith(_SUFFIXES)
