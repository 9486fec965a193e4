"""The folders that the user gives, and what the path of one below them says about its crops."""

import os
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Literal, NamedTuple

from lit_data.errors import LitDataError
from lit_data.storage.files import is_remote, resolve

Roots = str | Path | Mapping[str, str | Path | Sequence[str | Path]]
"""A folder, or one or more folders for each category."""

RootOption = Literal["root", "val_root", "test_root"]

SPLITS = ("train", "val", "test")


class Root(NamedTuple):
    """A folder that the user gave.

    Attributes:
        path: The folder.
        category: The name given with it, if any.
        base: What its sample ids leave out of their paths.
        option: The argument that it was given in.
    """

    path: str
    category: str | None
    base: str
    option: RootOption

    def parts_to(self, folder: str) -> list[str]:
        """Return the names that lead from this root to a folder below it."""
        return folder.split("/")[len(self.path.split("/")) :]


class FolderPlace(NamedTuple):
    """What a folder's path says about it. `split` is None if no part of it names one."""

    set_name: str
    category: str
    split: str | None
    is_sequence: bool


def resolve_roots(roots: Roots, option: RootOption) -> list[Root]:
    """Turn an argument's value into a list of folders."""
    named: Mapping[str | None, str | Path | Sequence[str | Path]]
    named = {str(k): v for k, v in roots.items()} if isinstance(roots, Mapping) else {None: roots}
    pairs = [
        (_normalized(path), name)
        for name, paths in named.items()
        for path in ([paths] if isinstance(paths, str | os.PathLike) else paths or ())
    ]
    if not pairs:
        raise LitDataError(f"`{option}` names no folder.")
    if empty := set(named).difference(name for _, name in pairs):
        raise LitDataError(f"`{option}` names no folder for the category {empty.pop()!r}.")
    levels = zip(*(path.split("/") for path, _ in pairs), strict=False)
    shared = [f"{parts[0]}/" for parts in takewhile(lambda p: len(set(p)) == 1, levels)]
    # A split's sequences may be named as another's are, and stored features go by the ids.
    base = "".join(shared[:-1] if option == "val_root" else shared)
    return [Root(path, name, base, option) for path, name in pairs]


def place_of(path: str, root: Root, lone_sequence: bool) -> FolderPlace:
    """Read a folder's path. `lone_sequence` says whether crops in a root itself are a video."""
    parts, depth = ["", "", *path.split("/")], 2 + len(root.path.split("/"))
    below_root = len(parts) > depth
    if root.option == "test_root":
        return FolderPlace("", parts[depth if below_root else -1], "test", False)
    # The root itself may be a split's folder, or one sequence in such a folder.
    for at in [*range(depth, len(parts)), depth - 1, *([] if below_root else [depth - 2])]:
        if parts[at] in SPLITS:
            return FolderPlace(parts[at - 2], parts[at - 1], parts[at], at < len(parts) - 1)
    return FolderPlace("", parts[depth - 1], None, below_root or lone_sequence)


def holds_sequence(root: Path, folder: str) -> bool:
    """Tell whether the crops of a folder, given relative to a root, are a video in every mode."""
    (resolved,) = resolve_roots(root, "root")
    return place_of(_normalized(root / folder), resolved, lone_sequence=False).is_sequence


def _normalized(path: str | Path) -> str:
    resolved = resolve(path)
    return resolved.rstrip("/") if is_remote(resolved) else os.path.normpath(resolved)
