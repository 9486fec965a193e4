"""Finding which of a file's columns holds what."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lit_data.errors import LitDataError
from lit_data.readers.rows import RowFile
from lit_data.readers.tables import column_name
from lit_data.sources.captions import FOLDER, NO_CAPTIONS, CaptionRule
from lit_data.sources.one_split import SPLIT
from lit_data.sources.options import SourceOptions

USUAL_NAMES = {
    "media": (
        *("image", "video", "img", "jpg", "png", "webp", "mp4", "path", "file"),
        *("file_name", "filename", "file_path", "filepath", "image_path", "video_path"),
    ),
    "caption": ("caption", "text", "txt", "prompt", "captions"),
    "width": ("width",),
    "height": ("height",),
    "weight": ("weight",),
    "start": ("start", "start_time"),
    "end": ("end", "end_time"),
    "original_height": ("original_height",),
    "original_width": ("original_width",),
}
SIDES = ("height", "width")
ORIGINAL_SIDES = ("original_height", "original_width")

_SPLIT_NAMES = ("split", "subset", "partition", "set")
_SHOWN_COLUMNS = 60


class ColumnError(LitDataError):
    """A file lacks a column, or has several that might be meant."""


class Columns(NamedTuple):
    """The columns of one file that are read.

    Attributes:
        roles: The column for each role that has one, such as `media` or `width`.
        rule: Where captions come from.
        named: The column for each name in `rule`, the filters and `keep`. It leaves out `folder`,
            `split` and the sides, which are worked out if the file lacks them.
        absent: The error for each name in the filters and `keep` that this file lacks. Its rows
            then have no value there, as long as other files have the column.
        read: Further columns that the source wants for itself.
        inside: The column that holds the files themselves. Indexing passes over it.
        other_captions: The columns that give a row's caption where that of `rule` is empty, each
            with whether the two must agree where both have one.
    """

    roles: Mapping[str, str]
    rule: CaptionRule
    named: Mapping[str, str]
    absent: Mapping[str, ColumnError]
    read: Sequence[str] = ()
    inside: str | None = None
    other_captions: Mapping[str, bool] = {}

    def all(self) -> list[str]:
        """List the columns to read, with the files' names first."""
        return list(
            dict.fromkeys([*self.for_measuring(), *self.named.values(), *self.other_captions])
        )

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
        """Find all that the options ask for.

        Args:
            roles: The roles that the source has filled itself.
            rule: The captions that the format prescribes. The user's come first.
            read: As in `Columns`. Those that the file lacks are left out.
            cuts: Whether the usual names of `start` and `end` count. Beside a shard's video they
                tell where it was cut from.
            inside: As in `Columns`.
        """
        options, found = self.options, dict(roles) | self._optional_roles(cuts)
        rule = options.caption or rule or self._usual_caption()
        named, absent = {}, {}
        for name in (
            *rule.sources,
            *(each.column for each in options.filters.all()),
            *options.keep,
        ):
            if name in SIDES or (name in (FOLDER, SPLIT) and not self.find(name)):
                continue
            if name in rule.sources or self.find(name):
                named[name] = column = self.require(name)
                if name in options.keep:
                    named[name] = self.file.to_keep(
                        column, is_media=column == (inside or roles.get("media"))
                    )
            else:
                absent[name] = self._no_such(name)
        present = [name for name in read if name in self.file.names]
        return Columns(found, rule, named, absent, present, inside)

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
            found[SPLIT] = next((own[name] for name in _SPLIT_NAMES if name in own), None)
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


def _name_it(role: str) -> str:
    return f'Name one with `columns={{"{role}": ...}}`.'
