"""Telling from names whether data holds a test or validation set beside its training set."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from lit_data.errors import LitDataError

_WORD = re.compile(
    r"(?P<train>train(?:ing)?(?:[-_ +]?val(?:idation|id)?)?)"
    r"|(?P<test>test(?:ing)?|h[eo]ld[-_ ]?out)"
    r"|(?P<val>eval(?:uation)?|val(?:idation|id)?|dev)",
    re.IGNORECASE,
)
_SOME_WORD = re.compile("train|test|ld[-_ ]?out|val|dev", re.IGNORECASE)
_UNCLEAR = re.compile("dev|valid(?!ation)", re.IGNORECASE)  # By themselves, too often no split.
# What says nothing of the kind of data: numbers, extensions and words such as "images".
_MEANINGLESS = re.compile(
    r"\.(?:tar|tgz|gz|[ct]sv|jsonl?|ndjson|parquet)\b|[0-9a-f]{8,}|[\W\d_]"
    r"|(?:meta)?data|sets?|splits?|images?|imgs?|videos?|photos?|pics?"
    r"|files?|shards?|parts?|lists?|captions?|annotations?|labels?|full|of"
)


class _Name(NamedTuple):
    """A file or folder name that has a word for a split, such as "train" or "val".

    Attributes:
        split: What the word means.
        rest: What else the name says.
        is_word: Whether it stands apart, as in `test_hard` and `PublicTest` but not in `latest`.
    """

    split: str
    rest: str
    is_word: bool


class SplitFinder:
    """Looks for two splits among some paths. It knows them in three ways.

    - Two names in one folder differ only in such a word, as `cars_train` and `cars_test` do.
    - A name says only "train", and another in its folder has the word "test" or "val".
    - A name says only "test" or "val", and another path says neither.

    Attributes:
        found: A path of training data and one of held-out data, once both have been added.
    """

    def __init__(self) -> None:
        self.found: tuple[str, str] | None = None
        self._pairs: dict[tuple[str, ...] | None, dict[bool, str]] = {}

    def add(self, paths: Iterable[str]) -> None:
        """Look at some folders, shards or tables."""
        for path in paths:
            parts = path.split("/") if _SOME_WORD.search(path) else []
            for depth, part in enumerate(parts):
                for split, rest, is_word in _names_in(part):
                    self.note((*parts[:depth], rest), split == "train", path)
                    if is_word and split != "train":
                        self.note((*parts[:depth], ""), False, path)
            if ":" not in path and not path.startswith("/"):  # Only relative paths are judged.
                if any(_is_held_out(part) and not _UNCLEAR.search(part) for part in parts):
                    self.note(None, False, path)
                elif not parts or split_of(path) == "train":
                    self.note(None, True, path)

    def note(self, place: tuple[str, ...] | None, is_training: bool, path: str) -> None:
        """Record a training or held-out path. One of each in the same place sets `found`."""
        pair = self._pairs.setdefault(place, {})
        pair.setdefault(is_training, path or ".")
        if len(pair) == 2 and not self.found:
            self.found = pair[True], pair[False]


def split_of(path: str) -> str:
    """Return `train`, `val` or `test`, as a path's folders say, and `train` if none does.

    A folder that says only "test" or "val" counts first, as a class may be called "train". After
    that the outermost counts, and a word that stands apart before one that does not.
    """
    names = [name for part in path.split("/") for name in _names_in(part)]
    ranked = sorted(names, key=lambda n: (n.split == "train" or bool(n.rest), not n.is_word))
    return ranked[0].split if ranked else "train"


def names_a_split(text: str) -> bool:
    """Tell whether a text has a word for a split, such as "train" or "val"."""
    return any(name.is_word for name in _names_in(text))


def require_one_split(where: str, paths: Iterable[str]) -> None:
    """Refuse to train on a test set that happens to lie in a folder or to match a glob."""
    finder = SplitFinder()
    finder.add(sorted(paths))
    if finder.found:
        raise LitDataError(
            f"{where} holds several splits, such as {finder.found[0]!r} and {finder.found[1]!r}. "
            "Give one of them by its folder or a glob, or list all that are meant."
        )


@lru_cache(2**12)
def _names_in(part: str) -> list[_Name]:
    names = []
    for match in _WORD.finditer(part):
        before, after = part[: match.start()], part[match.end() :]
        rest = _MEANINGLESS.sub("", f"{before} {after}".lower())
        starts = not before[-1:].isalpha() or (before[-1].islower() and match[0][0].isupper())
        is_word = not rest or (starts and not after[:1].islower())
        names.append(_Name(str(match.lastgroup), rest, is_word))
    return names


def _is_held_out(part: str) -> bool:
    return any(name.split != "train" and not name.rest for name in _names_in(part))
