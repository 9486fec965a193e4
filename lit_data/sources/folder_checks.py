"""Refusing to guess what a folder of data stands for."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from lit_data.errors import LitDataError, warn

_SPLIT_NAME = re.compile(r"train(?:ing)?|test(?:ing)?|eval(?:uation)?|val(?:idation|id)?|dev")
_NUMBERING = re.compile(r"[0-9a-f]{8,}|\d+|\..*")


def require_one_split(folder: str, names: Collection[str]) -> None:
    """Refuse to train on a test set that happens to lie beside the training set.

    Two splits are names in one folder that differ only in such a word, numbers and extension.
    """
    siblings: defaultdict[tuple[str, ...], dict[bool, str]] = defaultdict(dict)
    for name in sorted(names):
        parts = name.lower().split("/")
        for depth, part in enumerate(parts):
            if match := _SPLIT_NAME.search(part):
                rest = _NUMBERING.sub("", part.replace(match[0], "", 1))
                pair = siblings[(*parts[:depth], rest)]
                pair[match[0].startswith("train")] = name
                if len(pair) == 2:
                    raise LitDataError(
                        f"{folder} holds several splits, such as {pair[True]!r} and "
                        f"{pair[False]!r}. Give one of them by its folder or a glob, or list all "
                        "that are meant."
                    )


def require_one_table_each(folder: str, tables: Sequence[str], media: Sequence[str]) -> None:
    """Check that an `imagefolder`'s tables list no image twice, and that none has been missed."""
    homes = Counter(name[: name.rfind("/") + 1] for name in tables)
    if len(homes) < len(tables):
        raise ambiguous(folder, f"{tables[:5]}")
    described = tuple(homes)
    if others := [name for name in media if not name.startswith(described)]:
        warn(
            f"{len(others):,} files in {folder}, such as {others[0]}, have no metadata file "
            "above them, and are not used."
        )


def ambiguous(folder: str, contents: str) -> LitDataError:
    """Return the error for a folder that could be read in several ways."""
    return LitDataError(
        f"{folder} can be read in several ways, as it has {contents}. Give the table, or a glob "
        "of the files."
    )
