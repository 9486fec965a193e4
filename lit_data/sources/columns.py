"""Finding the column that holds each thing: in a file, in a joined table, or worked out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

from lit_data.datasets.report import IndexReport
from lit_data.errors import LitDataError
from lit_data.readers.media import media_kind
from lit_data.readers.parquet import ParquetRows
from lit_data.readers.rows import RowFile
from lit_data.readers.tables import column_name, spelt_in
from lit_data.sources.cells import NAME, PATH, BlockRows, CellForm, captions_of, form_of
from lit_data.sources.clips import TIME_NAMES, are_times
from lit_data.sources.derived import (
    PATH_COLUMNS,
    Column,
    Template,
    has_nested,
    is_template,
    nested,
    partition_by_row,
    partitions_of,
    with_class_names,
)
from lit_data.sources.filters import split_for_filters
from lit_data.sources.joins import Join, merged
from lit_data.sources.matches import Match, choose_match
from lit_data.sources.options import (
    ANY_EXTENSION,
    NO_CAPTIONS,
    ORIGINAL_SIDES,
    SIDES,
    SPLIT,
    USUAL_NAMES,
    CaptionRule,
    SourceOptions,
    usual_columns,
)
from lit_data.storage.shard_lists import without_query

MEASURED = {side: f"measured {side}" for side in SIDES}
"""The keys of the sides that a row has in the index, which the indexer provides."""

WORKED_OUT_SPLIT = "split of the folder"

_FOR_MEASURING = ("media", "tar", *SIDES, "ratio")
_OWN_FIRST = ("media", "id", "key")  # Joined tables are matched by these.
_OWN_PREFIX = "source."
_SHOWN_COLUMNS, _CELLS_TRIED = 60, 16


class ColumnError(LitDataError):
    """A file lacks a column, or has several that might be meant."""


class NoSamplesError(ColumnError):
    """No images, no videos or no captions were found, and other arguments may find them."""


class FieldColumn(NamedTuple):
    """What gives a field's file in each row.

    Attributes:
        text: The template, the ending of a tar's member, or the column that holds the file itself.
        key: The column of its paths. There is none if `text` is the same for all rows.
        is_template: Whether those start from the folder of the row's image or video.
        is_member: Whether `text` is such an ending.
    """

    text: str
    key: str = ""
    is_template: bool = False
    is_member: bool = False


class Columns(NamedTuple):
    """The columns of one file that are read, each by its key for `BlockRows.cells`.

    Attributes:
        roles: The column for each role that has one, such as `media` or `width`.
        rule: Where captions come from.
        named: The column for each name in `rule` and the filters.
        absent: The error for each name that this file lacks. Its rows then have no value there, as
            long as other files have the column.
        kept: The column for each name in `keep`.
        found: How each of those columns is read or worked out. Any other is the file's own.
        matches: How the rows are matched with each join.
        read: Further columns that the source needs while indexing. Rows do not store them.
        fields: What gives each of the options' `fields`.
        stored: The columns that a format needs in each row's `cells`. Cached indexes do not notice
            a change to this list, so raise the version of `rows-` in `scan.py` with it.
        weight: What the weights of the file's rows are multiplied by.
        inside: The column that holds the files themselves. Indexing passes over it.
        paths: The column that has the names of the files `inside`, if one does.
        other_captions: The columns that give a row's caption where that of `rule` is empty, each
            with whether the two must agree where both have one.
    """

    roles: Mapping[str, str]
    rule: CaptionRule
    named: Mapping[str, str]
    absent: Mapping[str, ColumnError]
    kept: Mapping[str, str] = {}
    found: Mapping[str, Column] = {}
    matches: Sequence[Match] = ()
    read: Sequence[str] = ()
    fields: Mapping[str, FieldColumn] = {}
    stored: Sequence[str] = ()
    weight: float = 1.0
    inside: str | None = None
    paths: str | None = None
    other_captions: Mapping[str, bool] = {}

    def all(self) -> list[str]:
        """List the columns, with the files' names first."""
        others = *self.roles.values(), *self.named.values(), *self.kept.values(), *self.stored
        keys = [each.key for match in self.matches for each in match.own_columns]
        keys += self.field_keys
        return list(dict.fromkeys([*self.for_measuring(), *others, *keys, *self.other_captions]))

    def for_measuring(self) -> list[str]:
        """List the columns that decide a row's file and its size."""
        roles = (self.roles[role] for role in _FOR_MEASURING if role in self.roles)
        return list(dict.fromkeys([*roles, *self.read]))

    @property
    def field_keys(self) -> list[str]:
        """The columns that name the fields' files."""
        return [each.key for each in self.fields.values() if each.key]

    @property
    def measures_by_join(self) -> bool:
        """Whether any of those columns may come from a joined table."""
        used = (self.found.get(key) for key in self.for_measuring())
        return bool(self.matches) and any(column and column.compute for column in used)

    def column(self, table: RowFile, key: str) -> Column:
        """Describe one of the columns."""
        return self.found.get(key) or Column(key, (key,), form_of(table))

    def captions(self, rows: BlockRows, key: str) -> list[Any]:
        """Return what `captions_of` makes of each cell of a column."""
        if set(map(type, cells := self.column(rows.table, key).with_lists(rows))) == {str}:
            return list(map(str.strip, cells))
        return rows.converted(key, captions_of, cells)

    def blocks(
        self, table: RowFile, keys: Iterable[str], report: IndexReport | None = None
    ) -> Iterator[BlockRows]:
        """Yield blocks of rows that have some columns."""
        reads = (self.column(table, key).reads for key in keys)
        derived = {key: column.compute for key, column in self.found.items() if column.compute}
        for block in table.blocks(list(dict.fromkeys(name for own in reads for name in own))):
            yield BlockRows(table, block, report, derived)


class ColumnFinder:
    """Matches the user's names, and the usual ones, with a file's. Case and spaces may differ.

    A name is looked for in the joined tables, then in the file, and then among the columns that can
    be worked out. Usual names are looked for among the `own` columns, by default all. So a file
    that is read only for a filter or for `keep` changes nothing else.

    Args:
        file: The opened file.
        options: What the user asks for.
        own: Narrows down where usual names are looked for.
        paths: As in `Columns`.
        has_keys: Whether the rows' files go by keys, which have no extension.
    """

    def __init__(
        self,
        file: RowFile,
        options: SourceOptions,
        own: Sequence[str] | None = None,
        paths: str | None = None,
        has_keys: bool = False,
    ) -> None:
        self.file, self.options, self.own, self.paths = file, options, own, paths
        self._has_keys = has_keys
        self._found: dict[str, Column] = {}
        self._path = self._add(Column(PATH, (paths,) if paths else (), "name", needs_path=True))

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
        absent: dict[str, ColumnError] = {}

        def key_of(name: str, is_kept: bool = False) -> str:
            try:
                return self._asked(name, found.get(SPLIT), is_kept).key
            except ColumnError as error:
                absent[name] = error
                return self._add(Column(f"no {name}", (), "name")).key

        filtered = [each.column for each in options.filters.all()]
        named = {name: key_of(name) for name in (*rule.sources, *filtered)}
        if rule.sources and absent.keys() >= set(rule.sources):
            raise NoSamplesError(*absent[rule.sources[0]].args)
        kept = {
            name: self._to_keep(key_of(name, True), inside or roles.get("media"))
            for name in options.keep
        }
        fields = {name: self._field(text, inside) for name, text in options.fields.items()}
        fields |= {n: each._replace(key=key_of(each.key)) for n, each in fields.items() if each.key}
        self._require_joins_used()
        present = [name for name in read if name in self.file.names]
        return Columns(
            found,
            rule,
            named,
            absent,
            kept,
            self._found,
            self._matches,
            present,
            fields,
            inside=inside,
            paths=self.paths,
        )

    def media(self, among: Sequence[str] | None = None) -> str:
        """Return the column of the files or their paths. `among` narrows the candidates down."""
        key = self.for_role("media", among)
        if key is None and among is not None and len(among) == 1:
            return among[0]
        if key is None:
            raise self.no_media()
        if "media" not in self.options.columns and (rivals := self._rivals_of(key, among)):
            problem = (
                f"may have its {self.options.kind} in {key!r}, which is a field, or in {rivals}"
            )
            raise self._error(problem, _name_it("media"))
        if key in self._found and self._found[key].needs_path:
            raise LitDataError(
                f"`media` cannot be {self.options.columns['media']!r}, as that needs each file's "
                "path itself. Make it of the table's own columns, or join by `key`."
            )
        return key

    def no_media(self) -> ColumnError:
        """Return the error for a file without a column of images or videos."""
        return self._error(f"has no column of {self.options.kind}", _name_it("media"), "media")

    def for_role(self, role: str, among: Sequence[str] | None = None) -> str | None:
        """Return the column that the user named for a role, or the one with a usual name."""
        if role in self.options.columns:
            name = self.options.columns[role]
            if name is None:
                return None
            own = self._resolve(name, joined=False) if role in _OWN_FIRST else None
            return self._with_names(own or self._require(name)).key
        names = self._own_names if among is None else among
        usual = usual_columns(names, role)
        if len(usual) > 1:
            raise self._error(f"has several columns for {role!r}: {usual}", _name_it(role), role)
        return usual[0] if usual else None

    def find(self, name: str) -> str | None:
        """Return the file's own column of a name, if there is one."""
        return spelt_in([*self.file.names, *self.file.further_names], name)

    def require(self, name: str) -> str:
        """Return the file's own column of a name, or fail."""
        if (found := self.find(name)) is None:
            raise self._no_such(name)
        return found

    # What a name stands for.

    def _asked(self, name: str, split: str | None, is_kept: bool) -> Column:
        """Return the column of a name in the captions, the filters or `keep`."""
        if name in SIDES:
            return self._add(Column(MEASURED[name], (), "name"))
        if name == SPLIT and not self._resolve(name):
            return self._add(Column(WORKED_OUT_SPLIT, (), "name", partial(_splits_of, split or "")))
        return self._require(name) if is_kept else self._with_names(self._require(name))

    def _field(self, text: str, inside: str | None) -> FieldColumn:
        """Tell what the user's text for a field means. Its `key` is yet to be looked up."""
        if is_template(text) or ("/" in text and not self.find(text)):
            return FieldColumn(text, text if is_template(text) else "", is_template=True)
        if self._has_keys:
            return FieldColumn(text, is_member=True)
        own = self.find(text) or text
        if isinstance(self.file, ParquetRows) and self.file.may_hold_bytes(own):
            if not inside:
                raise LitDataError(
                    f"{self.file.path} holds the files of {own!r}, but only the paths of its "
                    f"{self.options.kind}. Save both columns in one of these ways."
                )
            return FieldColumn(own)
        is_ending = media_kind(f".{text}") or text.endswith(ANY_EXTENSION)
        if is_ending and not self._resolve(text):
            return self._field(f"{{stem}}.{text}", inside)
        return FieldColumn(text, text)

    def _rivals_of(self, media: str, among: Sequence[str] | None) -> list[str]:
        """If a column is a field's, list the others with files that are none."""
        if media not in (taken := set(map(self.find, self.options.fields.values()))):
            return []
        if among is None:
            cells = self.file.first_cells(_CELLS_TRIED).items()
            among = [name for name, own in cells if any(media_kind(str(cell)) for cell in own)]
        return [name for name in among if name not in taken]

    def _require(self, name: str) -> Column:
        if column := self._resolve(name):
            return column
        parts = Template(name).names if is_template(name) else []
        raise self._no_such(next((part for part in parts if not self._resolve(part)), name))

    def _resolve(self, name: str, joined: bool = True) -> Column | None:
        if column := (joined and self._joined(name)) or self._own(name):
            return column
        if name.startswith(_OWN_PREFIX) and (
            column := self._resolve(name.removeprefix(_OWN_PREFIX), False)
        ):
            return column
        if is_template(name):
            template = Template(name)
            parts = {part: self._resolve(part, joined) for part in template.names}
            found = {part: self._with_names(own) for part, own in parts.items() if own}
            return self._add(template.over(found)) if len(found) == len(parts) else None
        return self._nested(name, joined) or self._of_path(column_name(name))

    def _own(self, name: str) -> Column | None:
        if (own := self.find(name)) is None:
            return None
        form: CellForm = "name" if own in self.file.name_columns else form_of(self.file)
        return self._add(Column(own, (own,), form, class_names=self.file.class_names(own)))

    def _nested(self, name: str, joined: bool) -> Column | None:
        """Return a key below a column, if any row has it."""
        parts = name.split(".")
        for depth in range(len(parts) - 1, 0, -1):
            outer, keys = ".".join(parts[:depth]), tuple(parts[depth:])
            having = self._having(outer) if joined else ()
            is_joined = any(match.join.has_nested(own, keys) for match, own in having)
            if is_joined and (column := self._joined(outer)):
                return self._add(column.mapped(f"join.{name}", "json", partial(nested, keys)))
            if (column := self._own(outer)) and has_nested(self.file, column.key, keys):
                form: CellForm = "typed" if self.file.is_typed else "json"
                return self._add(column.mapped(name, form, partial(nested, keys)))
        return None

    def _of_path(self, name: str) -> Column | None:
        """Return a Hive partition, or one of the columns that every source has."""
        folder = without_query(self.file.path).rpartition("/")[0]
        if name in self.file.partitions:
            return self._add(
                self._path._replace(key=name, form="text", compute=partial(partition_by_row, name))
            )
        if name in (partitions := partitions_of(folder)):
            return self._add(
                Column(name, (), "text", lambda rows: [partitions[name]] * len(rows.kept))
            )
        if name in PATH_COLUMNS:
            return self._add(self._path._replace(key=name, compute=PATH_COLUMNS[name]))
        return None

    def _with_names(self, column: Column) -> Column:
        if column.class_names and self.file.storage.rules.reads_published_forms:
            return self._add(with_class_names(column, column.class_names))
        return column

    def _to_keep(self, key: str, media: str | None) -> str:
        return self.file.to_keep(key, key == media) if key in self.file.names else key

    def _add(self, column: Column) -> Column:
        self._found[column.key] = column
        return column

    # Joins.

    def _having(self, name: str) -> list[tuple[Match, str]]:
        """Return the joins that have a column other than their key, each with its spelling."""
        spelt = ((match, spelt_in(match.join.names, name)) for match in self._matches)
        return [(match, own) for match, own in spelt if own and own != match.theirs]

    def _joined(self, name: str) -> Column | None:
        if not (having := self._having(name)):
            return None
        for match, own in having:
            match.used.add(own)
        keys = [match.ours for match, _ in having]
        join, own = having[0][0].join, having[0][1]

        def compute(rows: BlockRows) -> list[Any]:
            columns = [match.values(own, rows) for match, own in having]
            return (
                columns[0] if len(columns) == 1 else list(map(merged, zip(*columns, strict=True)))
            )

        reads = tuple(name for key in keys for name in key.reads)
        needs_path = any(key.needs_path for key in keys)
        return self._add(
            Column(f"join.{own}", reads, join.form, compute, needs_path, join.class_names.get(own))
        )

    @cached_property
    def _matches(self) -> list[Match]:
        return list(map(self._match, self.options.joins))

    def _match(self, join: Join) -> Match:
        own = partial(self._resolve, joined=False)
        match = choose_match(join, self.options.columns, own, self._path, self._has_keys)
        if match is None or (join.by_line and not self.file.is_text):
            raise ColumnError(
                f"{self.file.path}, whose columns are {self.file.names[:_SHOWN_COLUMNS]}, cannot "
                f"be matched with {join}, whose columns are {join.names[:_SHOWN_COLUMNS]}. Name "
                'the column to match by with `columns={"key": ...}`.'
            )
        self._add(match.ours)
        return match

    def _require_joins_used(self) -> None:
        for join in (match.join for match in self._matches if not match.used):
            raise ColumnError(
                f"No column of the joined {join} is used. Its columns are "
                f"{join.names[:_SHOWN_COLUMNS]}. Name one in `columns`, `filters` or `keep`."
            )

    # The usual names.

    @property
    def _own_names(self) -> Sequence[str]:
        return self.file.names if self.own is None else self.own

    def _optional_roles(self, cuts: bool) -> dict[str, str]:
        options, roles = self.options, ["width", "height", "weight", "label", "id"]
        roles += ORIGINAL_SIDES * options.needs_original_sizes
        found = {role: self.for_role(role) for role in roles}
        has_cuts = cuts and options.kind == "videos"
        times = {
            role: self.for_role(role) for role in TIME_NAMES if has_cuts or role in options.columns
        }
        if has_cuts and self.file.storage.rules.reads_published_forms:
            times |= self._further_times(times)
        found |= times
        is_named = SPLIT in options.columns
        found[SPLIT] = self.for_role(SPLIT) if is_named else self._first_of(USUAL_NAMES[SPLIT])
        return {role: key for role, key in found.items() if key}

    def _further_times(self, times: Mapping[str, str | None]) -> dict[str, str | None]:
        """Look for a start and an end under more names. Both must be there, and hold times."""
        lacking = [role for role in times if not (times[role] or role in self.options.columns)]
        found = {role: self._first_of(TIME_NAMES[role]) for role in lacking}
        own = [key for key in found.values() if key and key in self.file.names]
        cells = self.file.first_cells(_CELLS_TRIED, own) if own else {}
        return (
            found
            if all({**times, **found}.values()) and all(map(are_times, cells.values()))
            else {}
        )

    def _first_of(self, names: Sequence[str]) -> str | None:
        """Return the first of some columns that the file has, or else a joined table."""
        own = {column_name(name): name for name in self._own_names}
        joined = (column.key for column in map(self._joined, names) if column)
        return next((own[name] for name in names if name in own), None) or next(joined, None)

    def _usual_caption(self) -> CaptionRule:
        if name := self.for_role("caption"):
            return CaptionRule([name])
        if self.options.needs_captions:
            remedy = f"{_name_it('caption')} To train without, set it to None."
            raise self._error("has no captions under a usual name", remedy, "caption")
        return NO_CAPTIONS

    def _no_such(self, name: str) -> ColumnError:
        remedy = "Correct the name in `columns`, `fields`, `filters` or `keep`."
        return self._error(f"has no column {name!r}", remedy)

    def _error(self, problem: str, remedy: str, role: str = "") -> ColumnError:
        joined = (name for join in self.options.joins for name in join.names)
        every = dict.fromkeys([*self.file.names, *self.file.further_names, *joined])
        names = [name[:40] for name in list(every)[:_SHOWN_COLUMNS]]
        kind = NoSamplesError if role in ("media", "caption") else ColumnError
        return kind(f"{self.file.path} {problem}. Its columns are {names}. {remedy}")


def _splits_of(column: str, rows: BlockRows) -> list[str]:
    texts = [cell if isinstance(cell, str) else "" for cell in rows.cells(column)]
    folders = [name.rpartition("/")[0] for name in rows.cells(NAME)]
    return list(map(cache(split_for_filters), texts, folders))


def _name_it(role: str) -> str:
    return f'Name one with `columns={{"{role}": ...}}`.'
