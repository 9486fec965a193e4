"""What a DataModule asks of a source, and which of a file's columns holds each thing."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lit_data.checks import checked
from lit_data.errors import LitDataError
from lit_data.readers.media import MediaKind
from lit_data.readers.rows import RowFile
from lit_data.readers.tables import column_name, has_value, parse_number
from lit_data.sources.filters import Filters
from lit_data.storage.files import resolve_optional

FOLDER = "folder"
"""The column that holds the name of the folder in which a row's file lies."""

SPLIT = "split"
"""The column that names a row's split. If a file has none, the row's folders stand for it."""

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
}
"""For each role, which is a key of `columns`, the names under which its column is looked for."""

_SHOWN_COLUMNS = 60


@dataclass(frozen=True)
class CaptionRule:
    """The columns that captions are drawn from, with their weights. One may be `folder`."""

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
        filters: Which rows stay.
        keep: The columns that the user wants in `batch["meta"]`.
        kind: Whether images or videos are wanted.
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
    filters: Filters = field(default_factory=Filters)
    keep: tuple[str, ...] = ()
    kind: MediaKind = "images"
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
    def filter_and_keep_columns(self) -> list[str]:
        """The columns that the filters and `keep` name. `Row.cells` says which a row stores."""
        return [*(each.column for each in self.filters.all()), *self.keep]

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
            checked("a key of `columns`", role, Literal[*USUAL_NAMES])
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


class ColumnError(LitDataError):
    """A file lacks a column, or has several that might be meant."""


class Columns(NamedTuple):
    """The columns of one file that are read.

    Attributes:
        roles: The column for each role that has one, such as `media` or `width`.
        rule: Where captions come from.
        named: The file's own spelling of each name in `rule`, the filters and `keep`. It leaves out
            what the indexer works out: the sides, and `folder` and `split` if the file lacks them.
        absent: The error for each name in the filters and `keep` that this file lacks. Its rows
            then have no value there, as long as other files have the column.
        read: Further columns that the source needs while indexing. Rows do not store them.
        stored: The columns that each row stores in its `cells`, beside the captions and `keep`,
            such as one that names a second file. Cached indexes do not notice a change to this
            list, so raise the version of `rows-` in `scan.py` with it.
        weight: What the weights of the file's rows are multiplied by.
        inside: The column that holds the files themselves. Indexing passes over it.
        other_captions: The columns that give a row's caption where that of `rule` is empty, each
            with whether the two must agree where both have one.
    """

    roles: Mapping[str, str]
    rule: CaptionRule
    named: Mapping[str, str]
    absent: Mapping[str, ColumnError]
    read: Sequence[str] = ()
    stored: Sequence[str] = ()
    weight: float = 1.0
    inside: str | None = None
    other_captions: Mapping[str, bool] = {}

    def all(self) -> list[str]:
        """List the columns to read, with the files' names first."""
        others = *self.named.values(), *self.stored, *self.other_captions
        return list(dict.fromkeys([*self.for_measuring(), *others]))

    def for_measuring(self) -> list[str]:
        """List the columns that do not depend on captions, filters and `keep`."""
        return list(dict.fromkeys([*self.roles.values(), *self.read]))


class ColumnFinder:
    """Matches the user's names, and the usual ones, with a file's. Case and spaces may differ.

    Usual names are looked for among the `own` columns, by default all. So a file that is read only
    for a filter or for `keep` changes nothing else.
    """

    def __init__(
        self, file: RowFile, options: SourceOptions, own: Sequence[str] | None = None
    ) -> None:
        self.file, self.options, self.own = file, options, own

    def columns(
        self,
        roles: Mapping[str, str],
        rule: CaptionRule | None = None,
        read: Sequence[str] = (),
        cuts: bool = False,
        inside: str | None = None,
    ) -> Columns:
        """Find the columns that the options ask for.

        Args:
            roles: The roles that the source has filled itself.
            rule: The captions that the format prescribes. The user's come first.
            read: As in `Columns`. Those that the file lacks are left out.
            cuts: Whether to look for `start` and `end` under their usual names. In shards such
                columns say where a video was cut from, and not where to cut it.
            inside: As in `Columns`.
        """
        options, found = self.options, dict(roles) | self._optional_roles(cuts)
        rule = options.caption or rule or self._usual_caption()
        named, absent = {}, {}
        for name in (*rule.sources, *options.filter_and_keep_columns):
            if name in SIDES or (name in (FOLDER, SPLIT) and not self.find(name)):
                continue
            if name in rule.sources or self.find(name):
                named[name] = column = self.require(name)
                if name in options.keep:
                    is_media = column == (inside or roles.get("media"))
                    named[name] = self.file.to_keep(column, is_media)
            else:
                absent[name] = self._no_such(name)
        present = [name for name in read if name in self.file.names]
        return Columns(found, rule, named, absent, read=present, inside=inside)

    def media(self, among: Sequence[str] | None = None) -> str:
        """Return the column of the files or their paths. `among` narrows the candidates down."""
        name = self.for_role("media", among)
        if name is None and among is not None and len(among) == 1:
            return among[0]
        if name is None or (among is not None and name not in among):
            raise self._error(f"has no column of {self.options.kind}", _name_it("media"))
        return name

    def for_role(self, role: str, among: Sequence[str] | None = None) -> str | None:
        """Return the column that the user named for a role, or the one with a usual name."""
        if role in self.options.columns:
            return None if (name := self.options.columns[role]) is None else self.require(name)
        names = self._own_names if among is None else among
        usual = [name for name in names if column_name(name) in USUAL_NAMES[role]]
        if len(usual) > 1:
            raise self._error(f"has several columns for {role!r}: {usual}", _name_it(role))
        return usual[0] if usual else None

    def find(self, name: str) -> str | None:
        """Return the column of a name, if there is one."""
        alike = [each for each in self.file.names if column_name(each) == column_name(name)]
        return name if name in alike else alike[0] if len(alike) == 1 else None

    def require(self, name: str) -> str:
        """Return the column of a name, or fail."""
        if (found := self.find(name)) is None:
            raise self._no_such(name)
        return found

    def usual_captions(self, among: Sequence[str]) -> list[str]:
        """Return those of some columns that have a usual name of captions."""
        return [name for name in among if column_name(name) in USUAL_NAMES["caption"]]

    @property
    def _own_names(self) -> Sequence[str]:
        return self.file.names if self.own is None else self.own

    def _optional_roles(self, cuts: bool) -> dict[str, str]:
        options, roles = self.options, ["width", "height", "weight"]
        has_cuts = cuts and options.kind == "videos"
        roles += [role for role in ("start", "end") if has_cuts or role in options.columns]
        roles += ORIGINAL_SIDES * options.needs_original_sizes
        found = {role: self.for_role(role) for role in roles}
        if SPLIT in options.columns:
            found[SPLIT] = self.for_role(SPLIT)
        else:
            own = {column_name(name): name for name in self._own_names}
            found[SPLIT] = next((own[name] for name in USUAL_NAMES[SPLIT] if name in own), None)
        return {role: name for role, name in found.items() if name}

    def _no_such(self, name: str) -> ColumnError:
        remedy = "Correct the name in `columns`, `filters` or `keep`."
        return self._error(f"has no column {name!r}", remedy)

    def _usual_caption(self) -> CaptionRule:
        if name := self.for_role("caption"):
            return CaptionRule([name])
        if self.options.needs_captions:
            remedy = f"{_name_it('caption')} To train without, set it to None."
            raise self._error("has no captions under a usual name", remedy)
        return NO_CAPTIONS

    def _error(self, problem: str, remedy: str) -> ColumnError:
        names = [name[:40] for name in self.file.names[:_SHOWN_COLUMNS]]
        return ColumnError(f"{self.file.path} {problem}. Its columns are {names}. {remedy}")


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


def _name_it(role: str) -> str:
    return f'Name one with `columns={{"{role}": ...}}`.'
