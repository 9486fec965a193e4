"""What a DataModule asks of a source: `columns`, `fields`, `filters`, `keep` and `join`."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from lit_data.checks import checked
from lit_data.errors import LitDataError
from lit_data.readers.media import MediaKind
from lit_data.readers.tables import column_name, has_value, parse_number
from lit_data.sources.derived import FOLDER, Template, is_template
from lit_data.sources.filters import Filters
from lit_data.sources.joins import Join, open_joins
from lit_data.storage.files import Storage, resolve_optional
from lit_data.storage.shard_lists import Paths, as_paths

SPLIT = "split"
"""The column that names a row's split. If a file has none, the row's folders stand for it."""

ANY_EXTENSION = ".*"
"""Ends the name of a field's file in place of its extension."""

SIDES = ("height", "width")
ORIGINAL_SIDES = ("original_height", "original_width")

USUAL_NAMES = {
    "media": (
        *("image", "video", "img", "jpg", "png", "webp", "mp4", "path", "file"),
        *("file_name", "filename", "file_path", "filepath", "image_path", "video_path"),
    ),
    "caption": ("caption", "text", "txt", "prompt", "captions"),
    "width": ("width",),
    "height": ("height",),
    "start": ("start", "start_time"),
    "end": ("end", "end_time"),
    "weight": ("weight",),
    "original_width": ("original_width",),
    "original_height": ("original_height",),
    SPLIT: ("split", "subset", "partition", "set"),
    "label": (),
    "id": (),
    "key": (),
}
"""For each role, which is a key of `columns`, the names under which its column is looked for."""

KEY_NAMES = ("uid", "uuid", "key", "id", "image_id", "video_id", "videoid")
"""The names of the columns that a joined table may be matched by, the surest first."""


@dataclass(frozen=True)
class CaptionRule:
    """The columns or templates that captions are drawn from, with their weights."""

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
        """The sources other than `folder`."""
        return [source for source in self.sources if source != FOLDER]


NO_CAPTIONS = CaptionRule((), ())


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """Which rows and columns of a source a DataModule uses. Its `repr` keys the index.

    Attributes:
        root: The folder that the paths in tables start from.
        columns: The column that the user named for each role other than the caption.
        caption: The caption's columns, if the user named them.
        fields: The member, column or template that gives each of a row's further files.
        filters: Which rows stay.
        keep: The columns that the user wants in `batch["meta"]`.
        join: The paths and globs of the tables to join.
        joins: Those tables, once `with_joins` has found them.
        kind: Whether images or videos are wanted.
        split_videos: The seconds after which a video goes on in another row.
        needs_captions: Whether a source without captions is an error, unless the user says so.
        needs_sizes: Whether images are measured even where a table gives their ratio.
        needs_original_sizes: Whether the sizes from before a data set's own resizing are read.
        needs_hashes: Whether rows may be held out for validation, which goes by their hashes.
        searches_as_infinity: Whether the images of any JSONL with `image_path` are looked for as
            Infinity's are, in the working directory first.
    """

    root: str | None = None
    columns: Mapping[str, str | None] = field(default_factory=dict)
    caption: CaptionRule | None = None
    fields: Mapping[str, str] = field(default_factory=dict)
    filters: Filters = field(default_factory=Filters)
    keep: tuple[str, ...] = ()
    join: tuple[str, ...] = ()
    joins: tuple[Join, ...] = ()
    kind: MediaKind = "images"
    split_videos: float | None = None
    needs_captions: bool = True
    needs_sizes: bool = True
    needs_original_sizes: bool = False
    needs_hashes: bool = False
    searches_as_infinity: bool = False

    @property
    def allows_several_splits(self) -> bool:
        """Whether the user has switched off the check for a test set among the rows."""
        return self.columns.get("split", "") is None

    @property
    def has_labels(self) -> bool:
        """Whether samples have a `label`."""
        return bool(self.columns.get("label"))

    @property
    def filter_and_keep_columns(self) -> list[str]:
        """The columns that the filters and `keep` name. `Row.cells` says which a row stores."""
        return [*(each.column for each in self.filters.all()), *self.keep]

    @property
    def media_columns(self) -> Sequence[str]:
        """The names by which the header of a table of files is known."""
        return (
            _columns_in([media]) if (media := self.columns.get("media")) else USUAL_NAMES["media"]
        )

    @property
    def join_revisions(self) -> list[str]:
        """Strings that change with the joined tables."""
        return [join.revision for join in self.joins]

    def with_joins(self, storage: Storage) -> Self:
        """Find the tables to join. Captions under a usual name there replace the source's own."""
        if not self.join:
            return self
        keys = _columns_in([self.columns.get("key") or "", self.columns.get("id") or ""])
        joins = open_joins(
            storage, self.join, [*keys, "sample_id", *KEY_NAMES, *USUAL_NAMES["media"]]
        )
        names = dict.fromkeys(name for join in joins for name in join.names)
        usual = usual_columns(names, "caption")
        if len(usual) > 1 and not self.caption:
            raise LitDataError(
                f"{joins[0]} has several columns for 'caption': {usual}. Name one with "
                f'`columns={{"caption": "{usual[0]}"}}`.'
            )
        return replace(
            self, joins=joins, caption=self.caption or (CaptionRule(usual) if usual else None)
        )

    @classmethod
    def of(
        cls,
        root: str | Path | None,
        columns: Mapping[str, Any] | None,
        filters: Sequence[Any] | None,
        keep: Sequence[str] = (),
        join: Paths | None = None,
        **needs: Any,
    ) -> "SourceOptions":
        """Check a DataModule's arguments."""
        if not isinstance(columns, Mapping | None):
            raise LitDataError(f'`columns` must be such as {{"caption": "text"}}; got {columns!r}.')
        named = dict(columns or {})
        caption = _caption_rule(named.pop("caption")) if "caption" in named else None
        for role, name in named.items():
            checked("a key of `columns`", role, Literal[*USUAL_NAMES])
            if not (isinstance(name, str) or (name is None and role != "media")):
                raise LitDataError(f"`columns` must name a column for {role!r}; got {name!r}.")
        _columns_in([*filter(None, named.values()), *(caption.sources if caption else ())])
        _columns_in(list(needs.get("fields", {}).values()))
        if named.get("label"):
            needs["needs_captions"] = False
        kept = [keep] if isinstance(keep, str) else list(keep or ())
        if not all(isinstance(name, str) for name in kept):
            raise LitDataError(f"`keep` must list the names of columns; got {keep!r}.")
        return cls(
            root=resolve_optional(root),
            columns=named,
            caption=caption,
            filters=Filters.of(filters),
            keep=tuple(dict.fromkeys(kept)),
            join=as_paths(join, "`join`") if join else (),
            **needs,
        )


def usual_columns(names: Iterable[str], role: str) -> list[str]:
    """Return those of some columns that have one of a role's `USUAL_NAMES`."""
    return [name for name in names if column_name(name) in USUAL_NAMES[role]]


def _columns_in(given: Sequence[str]) -> list[str]:
    """Return the names that some columns or templates may have in a header, and check templates."""
    names = [
        name for each in given for name in (Template(each).names if is_template(each) else [each])
    ]
    return [*filter(None, names), *(name.partition(".")[0] for name in names if "." in name)]


def _caption_rule(given: Any) -> CaptionRule:
    if given is None:
        return NO_CAPTIONS
    names = [given] if isinstance(given, str) else given
    weights = dict.fromkeys(names, 1.0) if isinstance(names, list | tuple) else names
    items = list(weights.items()) if isinstance(weights, Mapping) else []
    is_valid = all(
        isinstance(name, str) and isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf
        for name, weight in items
    )
    if not (is_valid and any(weight for _, weight in items)):
        raise LitDataError(
            "The `caption` in `columns` must be None, a column or template, a list of those, or "
            f'those with positive weights such as {{"long": 0.8, "short": 0.2}}; got {given!r}.'
        )
    return CaptionRule([name for name, _ in items], [float(weight) for _, weight in items])
