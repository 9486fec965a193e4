"""From paths, globs and brace ranges to a list of shards or other files."""

import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatch
from pathlib import Path

from lit_data.credentials import bare_url
from lit_data.errors import LitDataError, NoDataError, warn
from lit_data.storage.files import Storage, is_pipe, is_remote, join, resolve
from lit_data.storage.folders import files_below, is_clutter, is_folder, is_hidden
from lit_data.storage.packed import PackedIndex, pack_strings
from lit_data.storage.remote import with_retries
from lit_data.storage.split_names import require_one_split

_TAR_IN_COMMAND = re.compile(r"[^\s'\"?]+\.(?:tar|tgz)\b")
_SUFFIXES = (".tar", ".tar.gz", ".tgz")

Paths = str | Path | Sequence[str | Path]
"""A path, folder, glob, brace range or URL, or a list of them."""

PlacesOf = Callable[[list[str]], Iterable[str]]
"""Returns those parts of some relative paths that may name a split."""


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


def as_paths(paths: Paths, what: str) -> tuple[str, ...]:
    """Check an argument, and make its local paths absolute. No file is touched."""
    given = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    if not (given and all(each and isinstance(each, str | os.PathLike) for each in given)):
        fault = "is not made of paths" if any(given) and all(given) else "is empty"
        raise LitDataError(f"{what} {fault}. Give a path, folder, glob or URL, or a list.")
    return tuple(text if is_pipe(text := os.fspath(each)) else resolve(each) for each in given)


def find_shards(storage: Storage, patterns: Sequence[str]) -> list[str]:
    """Expand braces, globs and folders. A name that ends like a tar is not looked up."""
    paths = (path for pattern in patterns for path in matches(storage, pattern, list))
    return once_each([tar for path in paths for tar in _tars_at(storage, path)], "shards")


def matches(storage: Storage, pattern: str, places_of: PlacesOf) -> list[str]:
    """Expand braces and globs. A glob that catches tars gives only those.

    Raises:
        LitDataError: If the `places_of` a glob's matches are of several splits.
    """
    if is_pipe(pattern):
        return _expand_braces(pattern)
    literal, rest = _split_at_pattern(pattern)
    paths = []
    for name in _expand_braces(rest):
        found = _glob(storage, literal, name) if _is_glob(literal, name) else [literal + name]
        if len(found) > 1:
            require_one_split(literal + name, places_of(short_names(found)))
        paths += found
    return paths


def once_each(paths: Sequence[str], what: str) -> list[str]:
    """Drop repeats, with a warning."""
    found = Counter(paths)
    if found.total() > len(found):
        named = zip(short_names(list(found)), found.values(), strict=True)
        repeated = [name for name, count in named if count > 1]
        warn(f"{len(repeated)} {what} are listed twice, such as {repeated[0]}. Each is used once.")
    return list(found)


def is_tar(path: str) -> bool:
    """Tell whether a path or URL ends like a tar."""
    return without_query(path).lower().endswith(_SUFFIXES)


def is_gzipped(path: str) -> bool:
    """Tell whether a tar is named like a compressed one."""
    return without_query(path).lower().endswith((".gz", ".tgz"))


def without_query(path: str) -> str:
    """Return a URL up to its `?`, and a local path as it is."""
    return path.partition("?")[0] if is_remote(path) else path


def sibling_of(tar: str, suffix: str) -> str | None:
    """Return the file that has a tar's name and another suffix. A signed URL has no siblings."""
    ending = next((each for each in _SUFFIXES if tar.lower().endswith(each)), None)
    return tar[: -len(ending)] + suffix if ending and tar == without_query(tar) else None


def place_of(path: str) -> str:
    """Return a path or URL without its secrets, or of a command only the tars that it names."""
    if is_pipe(path):
        return " ".join(["pipe:", *map(place_of, _TAR_IN_COMMAND.findall(path[len("pipe:") :]))])
    return without_query(bare_url(path))


def short_names(paths: Sequence[str]) -> list[str]:
    """Name paths without their shared folder. Commands and queries may be secret, and go too."""
    plain = {
        number: without_query(bare_url(path)) if is_remote(path) else path
        for number, path in enumerate(paths)
        if not is_pipe(path)
    }
    start = os.path.commonprefix(list(plain.values())).rfind("/") + 1  # noqa: RUF071
    names = [plain[n][start:] if n in plain else f"pipe-{n}" for n in range(len(paths))]
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name}-{n}" for n, name in enumerate(names)]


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
        raise LitDataError(f"Cannot expand the braces in a path: {error}") from error


def _is_glob(literal: str, name: str) -> bool:
    if literal.startswith(("http://", "https://")):  # There `?` starts the query.
        return "*" in name.partition("?")[0]
    return any(character in name for character in "*?[")


def _glob(storage: Storage, literal: str, name: str) -> list[str]:
    if is_remote(literal):
        filesystem, inner = storage.filesystem(literal + name)
        filesystem.invalidate_cache()
        found = with_retries(literal + name, lambda: filesystem.glob(inner))
        paths = sorted(filesystem.unstrip_protocol(p) for p in found if _is_meant(p, name))
    else:
        found = glob.glob(name, root_dir=literal, recursive=True)  # noqa: PTH207
        paths = sorted(literal + path for path in found if _is_meant(path, name))
    if not paths:
        raise NoDataError(f"Nothing matches {literal + name}. Check the pattern.")
    return [path for path in paths if is_tar(path)] or paths  # Tools write statistics beside tars.


def _is_meant(path: str, pattern: str) -> bool:
    """Tell whether to keep a glob's match: not clutter, nor hidden unless the pattern names it."""
    named = [part for part in pattern.split("/") if part[:1] not in "*?["]
    hidden = filter(is_hidden, path.split("/"))
    return not is_clutter(path) and all(any(fnmatch(h, each) for each in named) for h in hidden)


def _tars_at(storage: Storage, path: str) -> list[str]:
    if is_pipe(path) or is_tar(path) or not is_folder(storage, path):
        return [path]
    if tars := list(filter(is_tar, files_below(storage, path))):
        require_one_split(path, tars)
        return [join(path, name) for name in tars]
    raise LitDataError(f"{path} holds no {', '.join(_SUFFIXES)} files. Check `shards`.")
