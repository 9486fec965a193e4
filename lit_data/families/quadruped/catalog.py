"""Finding the categories, splits and sequences in the user's folders."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lit_data.errors import LitDataError
from lit_data.families.quadruped.files import crops_in_order, has_box_files
from lit_data.families.quadruped.places import SPLITS, FolderPlace, Root, place_of
from lit_data.storage.files import Storage
from lit_data.storage.folder_index import FolderIndex, IndexedFolder

_BACK = "_back"

_Placed = list[tuple[IndexedFolder, FolderPlace]]


class Folder(NamedTuple):
    """A folder of crops.

    Attributes:
        path: The folder.
        frames: The rows of its crops in the index.
        root: The position of its `Root`.
        split: `train`, `val` or `test`.
        is_sequence: Whether the crops are frames of one video, or single images.
        is_back: Whether it lies in a set of back views.
        has_boxes: Whether it holds any box file.
    """

    path: str
    frames: range
    root: int
    split: str
    is_sequence: bool
    is_back: bool
    has_boxes: bool


@dataclass
class Category:
    """The folders of one kind of animal in one set. `set_name` is None if the user named it."""

    name: str
    folders: list[Folder] = field(default_factory=list)
    set_name: str | None = None

    @property
    def has_sequences(self) -> bool:
        """Whether any of its folders is a video."""
        return any(folder.is_sequence for folder in self.folders)

    @property
    def training_folders(self) -> list[Folder]:
        """Those of the train split."""
        return [folder for folder in self.folders if folder.split == "train"]

    @property
    def trains_on_video(self) -> bool:
        """Whether any of those is a video."""
        return any(folder.is_sequence for folder in self.training_folders)

    def is_named(self, name: str) -> bool:
        """Tell whether a name is this category's, with or without its set."""
        return name in (self.name, *self._spellings(self._own_name))

    def begins_with(self, name: str) -> bool:
        """Tell whether it is video in a folder that is named as 3D-Fauna's `horse_comb_...` are."""
        is_found_video = self.set_name is not None and self.has_sequences
        return is_found_video and name in self._spellings(self._own_name.partition("_")[0])

    @property
    def _own_name(self) -> str:
        return self.name.rpartition("/")[2]

    def _spellings(self, name: str) -> tuple[str, ...]:
        return (name, f"{self.set_name}/{name}") if self.set_name else (name,)


class Catalog:
    """The categories below some roots.

    Args:
        storage: Lists the folders.
        roots: Those of `root`, then of `test_root`, then of `val_root`.
        lone_sequence: Whether crops that lie in a root itself are a video, or single images.
        val_split: Which folders to take from a `val_root` that has several splits.

    Attributes:
        index: Every crop.
        categories: In the order given, or else those with sequences first, then by set and name.
        strays: Folders of a tree with splits that belong to none of its categories.
    """

    def __init__(
        self, storage: Storage, roots: list[Root], lone_sequence: bool, val_split: str = "val"
    ) -> None:
        def crops(root: int, folder: str, names: list[str]) -> list[str]:
            return crops_in_order(names, place_of(folder, roots[root], lone_sequence).is_sequence)

        self.roots = roots
        paths, settings = [r.path for r in roots], [lone_sequence, [r.option for r in roots]]
        self.index = FolderIndex(storage, paths, "crops-5", crops, has_box_files, settings)
        self.strays: list[Folder] = []
        placed: list[_Placed] = [[] for _ in roots]
        for found in self.index.folders():
            place = place_of(found.path, roots[found.root], lone_sequence)
            placed[found.root].append((found, place))

        by_name: dict[str, Category] = {}
        for root, folders in zip(roots, placed, strict=True):
            if not folders:
                raise LitDataError(
                    f"Found no crop (`*rgb.png` or `*rgb.jpg`) below {root.path}. "
                    f"Check `{root.option}`."
                )
            if root.option == "val_root":
                categories = _validation_in(root, folders, val_split, list(by_name.values()))
            else:
                categories = self._categories_of(root, folders)
            for category in categories:
                known = by_name.setdefault(category.name, replace(category, folders=[]))
                known.folders += category.folders
        self.categories = [_with_a_front(category) for category in by_name.values()]

    def select(self, names: Collection[str] | None) -> list[Category]:
        """Return the named categories. A name without its set stands for those of all sets."""
        if names is None:
            return self.categories
        meant = {name: _meant_by(name, self.categories) for name in names}
        if unknown := [name for name, categories in meant.items() if not categories]:
            known = ", ".join(category.name for category in self.categories)
            raise LitDataError(f"No category is named {min(unknown)!r}; found {known}.")
        kept = {category.name for categories in meant.values() for category in categories}
        return [category for category in self.categories if category.name in kept]

    def _categories_of(self, root: Root, placed: _Placed) -> list[Category]:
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
            Category(name if uses[name] == 1 else f"{set_name}/{name}", folders, set_name)
            for (set_name, name), folders in sorted(sets.items())
        ]
        return sorted(categories, key=lambda category: not category.has_sequences)


def _meant_by(name: str, categories: list[Category]) -> list[Category]:
    """A name's first word counts only if no video has the whole, as `horse` beside `horse_old`."""
    named = [category for category in categories if category.is_named(name)]
    if any(category.trains_on_video for category in named):
        return named
    return named + [c for c in categories if c.begins_with(name) and not c.is_named(name)]


def _validation_in(
    root: Root, placed: _Placed, val_split: str, known: list[Category]
) -> list[Category]:
    """Return a `val_root`'s folders one by one, each in the known category that it is of."""
    below = [(found, place, root.parts_to(found.path)) for found, place in placed]
    is_tree = any(not set(parts).isdisjoint(SPLITS) for _, _, parts in below)
    is_unnamed = not is_tree and root.category is None
    by_category = is_unnamed and any(parts and _meant_by(parts[0], known) for _, _, parts in below)
    trained = [category for category in known if category.training_folders]
    matched: dict[tuple[bool, tuple[str, ...]], str] = {}  # Matching reads all training folders.
    categories = []
    for found, place, parts in below:
        if is_tree and place.split != val_split:
            continue
        names = [f"{place.set_name}/{place.category}", place.category]
        if root.category is not None:
            names = [root.category]
        elif by_category and parts:
            names, place = parts[:1], place._replace(is_sequence=len(parts) > 1)
        elif is_unnamed and len(trained) == 1:
            names = [trained[0].name]
        folder = _folder(found, place)._replace(split="val", is_back=False)
        if (key := (folder.is_sequence, tuple(names))) not in matched:
            matched[key] = _name_among(known, names, folder)
        categories.append(Category(matched[key], [folder]))
    if not categories:
        raise LitDataError(
            f"{root.path} has splits, but no crop in a `{val_split}` folder. Set `val_split`, or "
            "give `val_root` the folder to validate on."
        )
    return categories


def _name_among(known: list[Category], names: list[str], folder: Folder) -> str:
    """Return the category that the first known one of some names means, or else the last name."""
    meant = next(filter(None, (_meant_by(name, known) for name in names)), [])
    alike = [category for category in meant if category.trains_on_video == folder.is_sequence]
    if len(found := [category.name for category in alike or meant]) > 1:
        raise LitDataError(
            f"{folder.path} could be of any of the categories {found}. Give `val_root` as a "
            "mapping from one of these names."
        )
    return found[0] if found else names[-1]


def _folder(found: IndexedFolder, place: FolderPlace) -> Folder:
    split, is_back = place.split or "train", place.set_name.endswith(_BACK)
    return Folder(
        found.path, found.files, found.root, split, place.is_sequence, is_back, found.is_marked
    )


def _with_a_front(category: Category) -> Category:
    """Treat back views as ordinary images where they are all that a category has."""
    if any(not folder.is_back for folder in category.training_folders):
        return category
    return replace(category, folders=[f._replace(is_back=False) for f in category.folders])
