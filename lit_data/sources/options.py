"""The arguments that say which rows and columns of a source are used, checked."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lit_data.checks import require_choice
from lit_data.errors import LitDataError
from lit_data.readers.media import MediaKind
from lit_data.sources.captions import NO_CAPTIONS, CaptionRule
from lit_data.sources.filters import Filters
from lit_data.storage.files import resolve_optional

ROLES = (
    *("media", "caption", "width", "height", "start", "end", "weight"),
    *("original_width", "original_height", "split"),
)
OF_THE_OTHER_KIND = {
    "images": "videos, which need `frames`",
    "videos": "images, as `frames` is set",
}
"""Why rows are left out, by the kind that is wanted."""


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """What a recipe asks of a source. Its `repr` keys the index.

    Attributes:
        root: The folder that the paths in tables start from.
        columns: The column for each of the `ROLES` but the caption that the user named.
        caption: The caption's columns, if the user named them.
        filters: Which rows stay.
        keep: Further columns to store.
        kind: Whether images or videos are wanted.
        needs_captions: Whether a source without captions is an error, unless the user says so.
        needs_sizes: Whether images are measured even where a table gives their ratio.
        needs_original_sizes: Whether the sizes from before a data set's own resizing are read.
        searches_as_infinity: Whether the images of any JSONL with `image_path` are looked for as
            Infinity's are, in the working directory first.
    """

    root: str | None = None
    columns: Mapping[str, str | None] = field(default_factory=dict)
    caption: CaptionRule | None = None
    filters: Filters = field(default_factory=Filters)
    keep: tuple[str, ...] = ()
    kind: MediaKind = "images"
    needs_captions: bool = True
    needs_sizes: bool = True
    needs_original_sizes: bool = False
    searches_as_infinity: bool = False

    @property
    def allows_several_splits(self) -> bool:
        """Whether the user has switched off the check for a test set among the rows."""
        return self.columns.get("split", "") is None

    @classmethod
    def of(
        cls,
        root: str | Path | None,
        columns: Mapping[str, Any] | None,
        filters: Sequence[Any] | None,
        keep: Sequence[str] = (),
        **needs: Any,
    ) -> "SourceOptions":
        """Check a DataModule's arguments."""
        if not isinstance(columns, Mapping | None):
            raise LitDataError(f'`columns` must be such as {{"caption": "text"}}; got {columns!r}.')
        named = dict(columns or {})
        caption = _caption_rule(named.pop("caption")) if "caption" in named else None
        for role, name in named.items():
            require_choice("a key of `columns`", role, ROLES)
            if not (isinstance(name, str) or (name is None and role != "media")):
                raise LitDataError(f"`columns` must name a column for {role!r}; got {name!r}.")
        kept = [keep] if isinstance(keep, str) else list(keep or ())
        if not all(isinstance(name, str) for name in kept):
            raise LitDataError(f"`keep` must list the names of columns; got {keep!r}.")
        return cls(
            root=resolve_optional(root),
            columns=named,
            caption=caption,
            filters=Filters.of(filters),
            keep=tuple(dict.fromkeys(kept)),
            **needs,
        )


def _caption_rule(given: Any) -> CaptionRule:
    if given is None:
        return NO_CAPTIONS
    names = [given] if isinstance(given, str) else given
    weights = dict.fromkeys(names, 1.0) if isinstance(names, list | tuple) else names
    items = list(weights.items()) if isinstance(weights, Mapping) else []
    if not items or not all(
        isinstance(name, str) and isinstance(weight, numbers.Real) and 0 < float(weight) < math.inf
        for name, weight in items
    ):
        raise LitDataError(
            "The `caption` in `columns` must be None, a column, a list of columns, or columns "
            f'with positive weights such as {{"long": 0.8, "short": 0.2}}; got {given!r}.'
        )
    return CaptionRule([name for name, _ in items], [float(weight) for _, weight in items])
