"""Infinity's JSONL with every line as a row, read in place.

With `columns`, `filters`, patches or a list of paths, `InfinitySource` indexes such files like any
table. Otherwise this source is used, and checkpoints rest on how it differs: a bad line stays a
record, and records are numbered bucket by bucket. Its index has offsets, and copies no caption.
"""

import math
import re
import zlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np
from typing_extensions import override

from lit_data.arrays import Array, evenly_spaced
from lit_data.credentials import bare_url
from lit_data.datasets.report import IndexReport
from lit_data.errors import BadSampleError, LitDataError
from lit_data.families.super_resolution.buckets import nearest
from lit_data.families.super_resolution.settings import AspectSettings
from lit_data.plans.buckets import crop_limit, merge_rare, shape_ranges
from lit_data.plans.identities import IdentityBuilder, folders_and_names
from lit_data.plans.seeding import hash_key
from lit_data.progress import with_progress
from lit_data.readers.images.decode import pillow_settings
from lit_data.readers.jsonl import LineIndex, LineScanner, is_blank, line_too_long
from lit_data.readers.rows import BLOCK_ROWS, JsonlRows, RowFile
from lit_data.sources.columns import Columns
from lit_data.sources.filters import OneSplit
from lit_data.sources.finding import find_source
from lit_data.sources.infinity import EXPECTED_LINE, KNOWN_COLUMNS, find_images, parse_entry
from lit_data.sources.measuring import has_rotated_sizes, trusts_sizes
from lit_data.sources.options import NO_CAPTIONS, SourceOptions
from lit_data.sources.selection import Bucket
from lit_data.sources.source import Row
from lit_data.sources.tables import InfinitySource, describe_folder
from lit_data.sources.unused import ambiguous, unused_files
from lit_data.sources.watching import LooseSizes, are_unchanged
from lit_data.storage.files import Location, Storage, is_remote, join
from lit_data.storage.folders import has_same_times, pack_change_times
from lit_data.storage.indexes import cached_index
from lit_data.storage.locations import is_local_file, require_any
from lit_data.storage.packed import PackedIndex, starts_of
from lit_data.storage.shard_lists import short_names

# What a line is labelled with in place of a bucket's number.
UNMEASURED, BAD, BLANK = -1, -2, -3

_LINE_ID = re.compile(r"(.*):([0-9]{1,18})", re.DOTALL)
_EXAMPLES = 16
_COUNT_IN_NAME = re.compile(r"[\d.]+_(\d+)\.jsonl", re.IGNORECASE)


class InfinityLines(InfinitySource):
    """Each line of some files is a row, whose one cell is its checked `entry`.

    Asking for the row of a bad line raises `BadSampleError`.

    Attributes:
        order: The lines that are not blank as `rows`, bucket by bucket from `bucket_starts`, and
            the `targets` that rare buckets were merged into.
    """

    def __init__(
        self,
        storage: Storage,
        paths: Sequence[str],
        options: SourceOptions,
        settings: AspectSettings,
    ) -> None:
        super().__init__(storage, paths, options)
        self._settings, self._buckets = settings, settings.buckets
        self._max_crop = crop_limit(settings.crop_limit, storage.rules)
        key: list[object] = [[bucket.ratio for bucket in self._buckets], storage.max_line_length]
        key += [options.needs_captions, options.allows_several_splits, storage.rules.version]
        self.packed = cached_index(
            storage,
            "aspect-lines-6",
            lambda: scan_metadata(storage, paths, self._buckets, options),
            files=paths,
            settings=key,
            shared=True,
        )
        self._lines = LineIndex(storage, paths, self.packed)
        may_probe = len(self._buckets) > 1 and trusts_sizes(storage)
        self.measures_all = not settings.latents and (
            storage.measures_all or (may_probe and has_rotated_sizes(self))
        )
        # A second index, so that another `image_root` never means a second pass through the text.
        shapes = [bucket.size for bucket in self._buckets] if settings.min_bucket_size else None
        key = [settings.min_bucket_size, self._max_crop, shapes, self.measures_all]
        if self.packed.meta["unmeasured"] or self.measures_all:
            key += [self.images, storage.max_pixels, storage.decoding.orientation]
        self.order = cached_index(
            storage,
            "line-order-2",
            self._sort,
            settings=key,
            depends_on=[self.packed],
            is_current=lambda order: not order.meta["measured"] or are_unchanged(self, order, 0),
            shared=True,
        )

    def __len__(self) -> int:
        return len(self.packed["labels"])

    @cached_property
    def images(self) -> Location:
        """Where the images lie. It is found on first use, as a run on latents may have none."""
        paths = [row.media_name for row in self.examples()]
        if root := self.options.root:
            require_any(self.storage, [join(root, path) for path in paths], "Check `image_root`.")
            return Location(root)
        here = self._settings.working_directory
        return find_images(self.storage, self.paths[0], paths, here, is_first=True)

    @override
    def rows(self, numbers: Sequence[int] | Array) -> list[Row]:
        return [self.row(int(number)) for number in numbers]

    @override
    def row(self, number: int) -> Row:
        line, where = self._lines.read(number), self._lines.where(number)
        entry = parse_entry(line, where, self.options.needs_captions)
        return Row(number, 0, entry.image_path, NO_CAPTIONS, {"entry": entry}, None, entry.ratio)

    @override
    def examples(self, count: int = _EXAMPLES) -> list[Row]:
        return self.rows(self.packed.meta["examples"])

    def sample_id(self, number: int) -> str:
        """Name a line, even one that gives no row."""
        path, _, line = self._lines.where(number).rpartition(":")
        if self.storage.rules.has_public_ids and is_remote(path):
            path = bare_url(path)
        return f"{path.rpartition('/')[2]}:{line}"

    def rows_named(self, ids: Iterable[str]) -> list[int]:
        """Return numbers among which are those of the lines that have some ids."""
        firsts = defaultdict[str, list[int]](list)  # Files in several folders may share a name.
        for first in set(self.packed["first_rows"].tolist()) - {len(self)}:
            firsts[self.sample_id(first).rpartition(":")[0]].append(first)
        found = filter(None, map(_LINE_ID.fullmatch, ids))
        return [first + int(each[2]) - 1 for each in found for first in firsts[each[1]]]

    @override
    def location(self, file: int) -> Location:
        return self.images

    @override
    def path(self, row: Row) -> str:
        return self.images.of(self._name_of(row))

    @property
    @override
    def is_local(self) -> bool:
        return not is_remote(self.paths[0]) and super().is_local

    def open_file(self, file: int) -> tuple[RowFile, Columns]:
        """Open a file for counting unused images. Its keys are known without a pass through it."""
        return JsonlRows(self.storage, self.paths[file]), KNOWN_COLUMNS

    def notes(self) -> dict[str, str]:
        """Report merged buckets, and the faults that the scan found."""
        meta, notes = self.packed.meta, dict(self.order.meta["notes"])
        if first := next(iter(self.report.first_cases.values()), None):
            counts = ", ".join(f"{reason}: {count:,}" for reason, count in self.report.bad.items())
            notes["bad lines"] = f"{counts}; the first is {first}"
        if unmeasured := meta["unmeasured"]:
            notes["lines without h_div_w"] = f"{unmeasured:,}, bucketed by their images' headers"
        if wrong := meta["miscounted"]:
            notes["file names with a wrong count"] = f"{len(wrong):,}; {wrong[0]} lines"
        return notes

    def by_bucket(self) -> dict[str, range]:
        """Return the places in `order` of each bucket that has any lines."""
        spans = zip(self._buckets, pairwise(self.order["bucket_starts"].tolist()), strict=True)
        return {bucket.name: range(start, stop) for bucket, (start, stop) in spans if start < stop}

    def checksum(self) -> int:
        """Return a number that changes with the images' names, but not with their folders."""
        return hash_key(self.packed.meta["checksum"], *self.order["bucket_starts"].tolist())

    def unused_images(self, given: str, val_patterns: Sequence[str]) -> dict[str, int]:
        """Count by reason the images that no line names, if the user has `given` a folder.

        No record depends on them, so the folder is walked only after a change.
        """
        storage, paths = self.storage, self.paths
        if paths == [given]:
            return {}

        def build() -> PackedIndex:
            source, trees = find_source(storage, [given], self.options, val_patterns)
            if others := sorted(set(source.paths).symmetric_difference(paths)):
                raise ambiguous(given, f"{short_names([paths[0], *others[:4]])}")
            folders = [] if is_remote(given) else [join(given, n) for n in trees[0].folders]
            counts = unused_files(self, trees)
            return PackedIndex(pack_change_times(folders), {"counts": counts})

        index = cached_index(
            storage,
            "beside-lines-2",
            build,
            files=paths,
            settings=[val_patterns, repr(self.options)],
            is_current=has_same_times,
            shared=True,
        )
        return dict(index.meta["counts"])

    def _name_of(self, row: Row) -> str:
        written: str = row.cells["entry"].written
        is_as_written = "\\" in written and is_local_file(self.images.of(written))
        return written if is_as_written else row.media_name

    def _require_table(self, row: Row) -> None:
        """Do nothing, as each line is checked when it is read."""

    def _sort(self) -> PackedIndex:
        """Build `order`: measure the lines that need it, merge rare buckets, and sort by bucket."""
        labels, buckets = self.packed["labels"].copy(), self._buckets
        ranges = np.array(self.packed["shape_ranges"])
        if self.measures_all:
            labels[labels >= 0], ranges[:] = UNMEASURED, [[np.inf], [0]]
        pack: Callable[[dict[str, Array], dict[str, Any]], PackedIndex] = PackedIndex
        if len(unmeasured := np.flatnonzero(labels == UNMEASURED)):
            with LooseSizes(self, 0) as sizes:
                ratios, pack = self._measure(unmeasured, sizes), sizes.index_of
            labels[unmeasured] = np.where(ratios > 0, nearest(buckets, ratios), BAD)
            ranges = shape_ranges(len(buckets), labels[unmeasured], ratios, ranges)
        # A bad line has no bucket of its own. The largest has the most replacements to offer.
        labels[labels == BAD] = np.bincount(labels[labels >= 0], minlength=1).argmax()
        counts = np.bincount(labels[labels >= 0], minlength=len(buckets))
        groups, least = [each.as_group() for each in buckets], self._settings.min_bucket_size or 0
        targets, notes = merge_rare(groups, counts, least, ranges, self._max_crop)
        if notes:
            labels[labels >= 0] = targets[labels[labels >= 0]]
        kind = np.min_scalar_type(len(labels))
        rows = [np.flatnonzero(labels == n).astype(kind) for n in range(len(buckets))]
        arrays = {"rows": np.concatenate(rows), "bucket_starts": starts_of(map(len, rows))}
        return pack(arrays | {"targets": targets}, {"notes": notes, "measured": len(unmeasured)})

    def _measure(self, numbers: Array, sizes: LooseSizes) -> Array:
        """Return the height / width of some lines' images, or `BAD`, which loading will name."""
        blocks = np.array_split(numbers, len(numbers) // BLOCK_ROWS + 1)
        names = ([self._name_of(row) for row in self.rows(block)] for block in blocks)
        found = chain.from_iterable(map(sizes.measure, names))
        ratios = (BAD if isinstance(f, BadSampleError) else f.height / f.width for f in found)
        with pillow_settings(self.storage.max_pixels):
            return np.fromiter(with_progress(ratios, "image headers", "images"), np.float64)


def scan_metadata(
    storage: Storage, paths: Sequence[str], buckets: Sequence[Bucket], options: SourceOptions
) -> PackedIndex:
    """Go through the lines once, to find their offsets and their buckets' numbers as `labels`.

    Raises:
        LitDataError: If a file has lines, but none that can be used, or is of several splits.
    """
    scan = _Scan(storage, buckets, options)
    labels = np.concatenate([scan.label_lines(path) for path in paths])
    usable = np.flatnonzero(labels >= UNMEASURED)
    meta = {
        "examples": usable[evenly_spaced(len(usable), _EXAMPLES)].tolist(),
        "unmeasured": int((labels == UNMEASURED).sum()),
        "checksum": scan.checksum,
        "miscounted": scan.miscounted,
    }
    arrays = {"labels": labels, "shape_ranges": scan.shape_ranges} | scan.identities()
    return scan.report.pack(arrays, meta, scan.scanner.packed)


class _Scan:
    """Labels one file's lines at a time, and gathers what `scan_metadata` stores beside."""

    def __init__(self, storage: Storage, buckets: Sequence[Bucket], options: SourceOptions) -> None:
        self.scanner = LineScanner(storage)
        self.storage, self.buckets, self.options = storage, buckets, options
        self.one_split = OneSplit()
        self.splits_and_folders = set[tuple[str | None, str]]()  # Those of the present file.
        self.checksum = 0  # Covers the images' names, but not their folders, which may move.
        self.report = IndexReport()
        self.miscounted: list[str] = []
        self._known, self._paths = IdentityBuilder(), list[str]()
        self._columns: dict[str, array[int]] = {}  # They grow in place, which saves memory.
        self.shape_ranges = shape_ranges(len(buckets), np.empty(0, int), np.empty(0))

    def label_lines(self, path: str) -> Array:
        ratios, first_fault = array("d"), None
        for number, line in enumerate(with_progress(self.scanner.scan(path), path, "lines"), 1):
            if len(self._paths) == BLOCK_ROWS:
                self._identify()
            self._paths.append("")  # A line that names no image has no name.
            try:
                ratios.append(self._ratio_or_label(line, f"{path}:{number}"))
            except BadSampleError as error:
                ratios.append(BAD)
                self.report.add_faults(error.reason, str(error))
                first_fault = first_fault or str(error)
        values = np.asarray(ratios)
        if first_fault and values.max() < UNMEASURED:
            raise LitDataError(
                f"No line of a file can be used. The first is {first_fault}. Each line should be "
                f"{EXPECTED_LINE}."
            )
        if not self.options.allows_several_splits:
            self.one_split.add(path, self.splits_and_folders)
        self.splits_and_folders = set()
        self._check_count(path.rpartition("/")[2], int((values != BLANK).sum()))
        numbers = nearest(self.buckets, values)
        self.shape_ranges = shape_ranges(len(self.buckets), numbers, values, self.shape_ranges)
        return np.where(values > 0, numbers, values).astype(np.int16)

    def identities(self) -> dict[str, Array]:
        """Return the arrays by which a resumed run knows the lines: by their images' paths."""
        self._identify()
        return {name: np.asarray(own) for name, own in self._columns.items()} | self._known.table()

    def _identify(self) -> None:
        for name, own in self._known.add(*folders_and_names(self._paths), describe_folder).items():
            self._columns.setdefault(name, array(own.dtype.char)).frombytes(own.tobytes())
        self._paths = []

    def _ratio_or_label(self, line: bytes | None, where: str) -> float:
        if line is None:
            raise line_too_long(where, self.storage.max_line_length)
        if is_blank(line):
            return BLANK
        entry = parse_entry(line, where, self.options.needs_captions)
        path = entry.image_path
        if self.storage.rules.has_public_ids:
            path = bare_url(path)
        self._paths[-1] = path
        folder, _, name = path.rpartition("/")
        split = entry.split
        self.splits_and_folders.add(
            (split if split is None or isinstance(split, str) else "", folder)
        )
        self.checksum = zlib.crc32(name.encode(errors="surrogatepass"), self.checksum)
        return UNMEASURED if math.isnan(entry.ratio) else entry.ratio

    def _check_count(self, name: str, lines: int) -> None:
        if (named := _COUNT_IN_NAME.fullmatch(name)) and int(named[1]) != lines:
            self.miscounted.append(f"{name} has {lines:,}")
