"""Finding the categories, splits and sequences in the user's folders."""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from lit_data.errors import LitDataError
from lit_data.families.quadruped.files import crops_in_order
from lit_data.storage.files import Storage, is_remote, resolve
from lit_data.storage.folder_index import FolderIndex, IndexedFolder

Roots = str | Path | Mapping[str, str | Path | Sequence[str | Path]]
"""A folder, or one or more folders for each category."""

SPLITS = ("train", "val", "test")
_BACK = "_back"


class Root(NamedTuple):
    """A folder that the user gave.

    Attributes:
        path: The folder.
        category: The name given with it, if any.
        base: What its sample ids leave out of their paths.
        is_test_root: Whether it belongs to `test_root`.
    """

    path: str
    category: str | None
    base: str
    is_test_root: bool


class Folder(NamedTuple):
    """A folder of crops.

    Attributes:
        path: The folder.
        frames: The rows of its crops in the index.
        root: The position of its `Root`.
        split: `train`, `val` or `test`.
        is_sequence: Whether the crops are frames of one video, or single images.
        is_back: Whether it lies in a set of back views.
    """

    path: str
    frames: range
    root: int
    split: str
    is_sequence: bool
    is_back: bool


@dataclass
class Category:
    """The folders of one kind of animal in one set."""

    name: str
    folders: list[Folder] = field(default_factory=list)

    @property
    def has_sequences(self) -> bool:
        """Whether any of its folders is a video."""
        return any(folder.is_sequence for folder in self.folders)


class _FolderPlace(NamedTuple):
    """What a folder's path says about it. `split` is None if no part of it names one."""

    set_name: str
    category: str
    split: str | None
    is_sequence: bool


def resolve_roots(roots: Roots, option: str) -> list[Root]:
    """Turn the value of `root` or `test_root` into a list of folders."""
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
    base = "".join(f"{parts[0]}/" for parts in takewhile(lambda p: len(set(p)) == 1, levels))
    return [Root(path, name, base, option == "test_root") for path, name in pairs]


class Catalog:
    """The categories below some roots.

    `roots` are those of `root`, then of `test_root`. `lone_sequence` says whether crops that lie in
    a root itself are a video, or single images.

    Attributes:
        index: Every crop.
        categories: In the order given, or else those with sequences first, then by set and name.
        strays: Folders of a tree with splits that belong to none of its categories.
    """

    def __init__(self, storage: Storage, roots: list[Root], lone_sequence: bool) -> None:
        def crops(root: int, folder: str, names: list[str]) -> list[str]:
            return crops_in_order(names, _place_of(folder, roots[root], lone_sequence).is_sequence)

        self.roots = roots
        settings = [lone_sequence, [root.is_test_root for root in roots]]
        self.index = FolderIndex(storage, [root.path for root in roots], "crops-3", crops, settings)
        self.strays: list[Folder] = []
        found: list[list[IndexedFolder]] = [[] for _ in roots]
        for folder in self.index.folders():
            found[folder.root].append(folder)

        by_name: dict[str, Category] = {}
        for root, folders in zip(roots, found, strict=True):
            if not folders:
                raise LitDataError(
                    f"Found no crop (`*rgb.png` or `*rgb.jpg`) below {root.path}. "
                    f"Check `{'test_root' if root.is_test_root else 'root'}`."
                )
            places = [_place_of(folder.path, root, lone_sequence) for folder in folders]
            for category in self._categories_of(root, list(zip(folders, places, strict=True))):
                known = by_name.setdefault(category.name, Category(category.name))
                known.folders += category.folders
        self.categories = [_with_a_front(category) for category in by_name.values()]

    def select(self, names: Collection[str] | None) -> list[Category]:
        """Return the named categories. A name without its set stands for those of all sets."""
        if names is None:
            return self.categories
        kept = [c for c in self.categories if not _names_of(c).isdisjoint(names)]
        if unknown := set(names).difference(*map(_names_of, kept)):
            known = ", ".join(category.name for category in self.categories)
            raise LitDataError(f"No category is named {min(unknown)!r}; found {known}.")
        return kept

    def _categories_of(
        self, root: Root, placed: list[tuple[IndexedFolder, _FolderPlace]]
    ) -> list[Category]:
        if root.category is not None:
            return [Category(root.category, [_folder(*pair) for pair in placed])]

        has_splits = any(place.split for _, place in placed)
        fronts = {(place.set_name, place.category) for _, place in placed if place.split}
        sets: dict[tuple[str, str], list[Folder]] = {}
        for found, place in placed:
            key = (place.set_name.removesuffix(_BACK), place.category)
            if has_splits and place.split is None:
                self.strays.append(_folder(found, place))
            else:
                key = key if key in fronts else (place.set_name, place.category)
                sets.setdefault(key, []).append(_folder(found, place))

        uses = Counter(name for _, name in sets)
        categories = [
            Category(name if uses[name] == 1 else f"{set_name}/{name}", folders)
            for (set_name, name), folders in sorted(sets.items())
        ]
        return sorted(categories, key=lambda category: not category.has_sequences)


def holds_sequence(root: Path, folder: str) -> bool:
    """Tell whether the crops of a folder, given relative to a root, are a video in every mode."""
    (resolved,) = resolve_roots(root, "root")
    return _place_of(_normalized(root / folder), resolved, lone_sequence=False).is_sequence


def _place_of(path: str, root: Root, lone_sequence: bool) -> _FolderPlace:
    parts, depth = ["", "", *path.split("/")], 2 + len(root.path.split("/"))
    below_root = len(parts) > depth
    if root.is_test_root:
        return _FolderPlace("", parts[depth if below_root else -1], "test", False)
    # The root itself may be a split's folder, or one sequence in such a folder.
    for at in [*range(depth, len(parts)), depth - 1, *([] if below_root else [depth - 2])]:
        if parts[at] in SPLITS:
            return _FolderPlace(parts[at - 2], parts[at - 1], parts[at], at < len(parts) - 1)
    return _FolderPlace("", parts[depth - 1], None, below_root or lone_sequence)


def _folder(found: IndexedFolder, place: _FolderPlace) -> Folder:
    split, is_back = place.split or "train", place.set_name.endswith(_BACK)
    return Folder(found.path, found.files, found.root, split, place.is_sequence, is_back)


def _with_a_front(category: Category) -> Category:
    """Treat back views as ordinary images where they are all that a category has."""
    if any(folder.split == "train" and not folder.is_back for folder in category.folders):
        return category
    return Category(category.name, [f._replace(is_back=False) for f in category.folders])


def _names_of(category: Category) -> set[str]:
    return {category.name, category.name.rpartition("/")[2]}


def _normalized(path: str | Path) -> str:
    resolved = resolve(path)
    return resolved.rstrip("/") if is_remote(resolved) else os.path.normpath(resolved)
