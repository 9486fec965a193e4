"""Finding and checking the folder that the paths in a user's annotations start from."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from lit_data.errors import NoDataError
from lit_data.storage.files import Location, Storage, is_remote

_START_OF_PATH = re.compile(r"^(\w+://|\.{0,2}/)+")


def require_any(storage: Storage, paths: Sequence[str], remedy: str) -> None:
    """Fail if none of a few files from all over the data exists, as an option is then wrong."""
    if paths and not any(map(storage.exists, paths)):
        raise NoDataError(
            f"None of the {len(paths)} files tried exists, such as {paths[0]}. {remedy}"
        )


def find_location(
    storage: Storage, folders: Sequence[str], paths: Sequence[str], remedy: str
) -> Location:
    """Return the first location that holds over half of some files, or else the one with most.

    `folders` are tried in order, and the paths' leading folders are dropped only if all fail.
    """
    relative = [path for path in paths if is_relative(path)]
    best, most_found = Location(folders[0]), 0
    for dropped in leading_folders(relative):
        for location in (Location(folder, dropped) for folder in folders):
            found = sum(storage.exists(location.of(path)) for path in relative)
            if 2 * found > len(relative):
                return location
            if found > most_found:
                best, most_found = location, found
    if not most_found:
        require_any(storage, [best.of(path) for path in dict.fromkeys([*relative, *paths])], remedy)
    return best


def folder_and_parents(file: str) -> Iterator[str]:
    """Yield the folders that hold a file, up to the root of its disk, bucket or host."""
    scheme, separator, path = file.rpartition("://")
    while "/" in path:
        path = path.rpartition("/")[0]
        yield f"{scheme}{separator}{path or '/'}"


def plain_path(path: str) -> str:
    """Spell a path from a table with forward slashes, and without a leading `./`."""
    return path.replace("\\", "/").removeprefix("./")


def is_local_file(path: str) -> bool:
    """Tell whether a path is a file on disk. A URL never is, and costs no request."""
    return not is_remote(path) and os.path.isfile(path)  # noqa: PTH113 (it never raises)


def below_any_folder(path: str) -> str:
    """Drop a path's root or scheme, so that it stays below the folder that it is joined to."""
    return _START_OF_PATH.sub("", path)


def without_dots(path: str) -> str:
    """Resolve a path's `..` by its text, as servers and tars cannot. Links are not followed."""
    if "./" not in path or "?" in path:
        return path
    scheme, separator, rest = path.rpartition("://")
    return scheme + separator + posixpath.normpath(rest)


def is_relative(path: str) -> bool:
    """Tell whether a path is neither a URL nor absolute."""
    return not is_remote(path) and not path.startswith("/")


def leading_folders(paths: Sequence[str]) -> Iterable[str]:
    """Return the beginnings that most of the paths share, from the empty one to the longest."""
    counts = Counter(path[: i + 1] for path in paths for i, c in enumerate(path) if c == "/")
    return ["", *sorted((start for start, n in counts.items() if 2 * n > len(paths)), key=len)]
