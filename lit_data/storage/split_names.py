"""Telling from names whether data holds a test or validation set beside its training set."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from lit_data.errors import LitDataError

_WORD = re.compile(
    r"(?P<train>train(?:ing)?(?:[-_ +]?val(?:idation|id)?)?)"
    r"|(?P<test>test(?:ing)?|h[eo]ld[-_ ]?out)"
    r"|(?P<val>eval(?:uation)?|val(?:idation|id)?|dev)"
)
_SOME_WORD = re.compile("train|test|ld[-_ ]?out|val|dev", re.IGNORECASE)
# What says nothing of the kind of data: numbers, extensions and words such as "images".
_FILLER = re.compile(
    r"\..*|[0-9a-f]{8,}|[^a-z]|(?:meta)?data|sets?|splits?|images?|imgs?|videos?|photos?|pics?"
    r"|files?|shards?|parts?|lists?|captions?|annotations?|labels?|full|of"
)


class _Name(NamedTuple):
    """A name with one of the words, as the split that it means and the rest of the name."""

    split: str
    rest: str


class SplitFinder:
    """Looks for two splits among some paths.

    They are two names in one folder that differ only in such a word, as `cars_train` and
    `cars_test` do, or a name that says only "test" or "val" beside a path that says neither.

    Attributes:
        found: A path of training data and one of held-out data, once both have been added.
    """

    def __init__(self) -> None:
        self.found: tuple[str, str] | None = None
        self._siblings: dict[tuple[str, ...], dict[bool, str]] = {}
        self._lone: dict[bool, str] = {}

    def add(self, paths: Iterable[str]) -> None:
        """Look at some folders, shards or tables."""
        for path in paths:
            parts = path.lower().split("/") if _SOME_WORD.search(path) else []
            for depth, part in enumerate(parts):
                for split, rest in _names_in(part):
                    pair = self._siblings.setdefault((*parts[:depth], rest), {})
                    self._note(pair, split == "train", path)
            if ":" not in path and not path.startswith("/"):  # Others' folders may be anything.
                if any(map(_says_only_held_out, parts)):
                    self._note(self._lone, False, path)
                elif not parts or split_of(path) == "train":
                    self._note(self._lone, True, path)

    def _note(self, pair: dict[bool, str], is_training: bool, path: str) -> None:
        pair.setdefault(is_training, path or ".")
        if len(pair) == 2 and not self.found:
            self.found = pair[True], pair[False]


def split_of(path: str) -> str:
    """Return `train`, `val` or `test`, as the last folder with such a word says; else `train`."""
    for part in reversed(path.lower().split("/")):
        for match, name in zip(_WORD.finditer(part), _names_in(part), strict=True):
            # CycleGAN has `trainA` and `testA`.
            is_alone = not re.match("[a-z]{2}", part[match.end() :]) or not name.rest
            if is_alone and not part[: match.start()][-1:].isalpha():
                return name.split
    return "train"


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
    return [
        _Name(
            str(match.lastgroup), _FILLER.sub("", f"{part[: match.start()]} {part[match.end() :]}")
        )
        for match in _WORD.finditer(part)
    ]


def _says_only_held_out(part: str) -> bool:
    """`dev` alone is too often a folder of something else."""
    return "dev" not in part and any(n.split != "train" and not n.rest for n in _names_in(part))
