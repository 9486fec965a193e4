"""Which columns a row's caption comes from."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import PurePosixPath
from typing import Any

from lit_data.readers.tables import column_name, has_value, parse_number
from lit_data.rules import Rules

FOLDER = "folder"
"""Stands for the name of the folder that a row's file lies in."""

_SIDE = re.compile(
    r"(?:(?<![a-z])(?:top|bottom|upper|lower|far)?|(?=(?-i:[LR][a-z])))"  # Or as in `turnLeft`.
    r"(?:(?:left|right)(?:most|wards?|side|hand(?:ed)?)?|(?:anti|counter)?clockwise)"
    r"(?![a-z])",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class CaptionRule:
    """Some columns or `folder`, each with a weight. Without any there are no captions."""

    sources: Sequence[str] = ("caption",)
    weights: Sequence[float] = (1.0,)

    @classmethod
    def parse(cls, text: str) -> "CaptionRule":
        """Read STARFlow's `a:b|0.25:0.75`, or raise `ValueError`.

        Without weights, or with `none` for them, it means the first column.
        """
        names, is_drawn, listed = (text or "caption").partition("|")
        sources = [column_name(name) for name in names.split(":")]
        if not is_drawn or listed.strip().lower() == "none":
            return cls(sources[:1], [1.0])
        texts = [weight.strip() for weight in listed.split(":")]
        weights = [parse_number(weight) or 0.0 for weight in texts]
        are_numbers = all(map(has_value, filter(None, texts)))
        if not are_numbers or len(weights) != len(sources) or min(weights) < 0 or not sum(weights):
            raise ValueError(
                f"the caption rule {text!r} needs a weight for each column, such as a:b|0.25:0.75"
            )
        return cls(sources, weights)

    @property
    def columns(self) -> list[str]:
        """The sources but `folder`."""
        return [source for source in self.sources if source != FOLDER]

    def source(self, draw: float | None) -> str:
        """Return the source for a uniform draw in 0..1, or without a draw the likeliest one."""
        return self.sources[_drawn(self.weights, draw)]

    def caption(self, cells: Mapping[str, Any], draw: float | None) -> str:
        """Draw as `source` does, among the captions that a row has. A cell may list several."""
        texts, weights = [], []
        for source, weight in zip(self.sources, self.weights, strict=True):
            listed = cell if isinstance(cell := cells[source], list) else [cell] * bool(cell)
            texts += listed
            weights += [weight if draw is None else weight / len(listed) for _ in listed]
        return str(texts[_drawn(weights, draw)]) if texts else ""


NO_CAPTIONS = CaptionRule((), ())


def is_same_caption(text: str, others: Iterable[str]) -> bool:
    """Tell whether a text is one of some captions, but for its spacing."""
    return text.split() in map(str.split, others)


def may_mirror(rules: Rules, *texts: str) -> bool:
    """Tell whether a sample's texts stay true when its images are mirrored."""
    return not (rules.keeps_left_and_right and any(map(_SIDE.search, texts)))


def folder_of(name: str) -> str:
    """Return what `folder` stands for."""
    return PurePosixPath(name.replace("\\", "/")).parent.name


def _drawn(weights: Sequence[float], draw: float | None) -> int:
    if draw is None:
        return weights.index(max(weights))
    bounds = list(accumulate(weights))
    return bisect_right(bounds, draw * bounds[-1], hi=len(bounds) - 1)
