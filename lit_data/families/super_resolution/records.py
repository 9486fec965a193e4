"""The lines of a metadata folder as numbered records, bucket by bucket."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from lit_data.arrays import Array
from lit_data.credentials import bare_url
from lit_data.errors import LitDataError, NoDataError, or_error
from lit_data.families.super_resolution.buckets import Bucket, as_groups, nearest
from lit_data.families.super_resolution.entries import JsonlEntry, parse_entry
from lit_data.families.super_resolution.scan import BAD, UNMEASURED, scan_metadata
from lit_data.families.super_resolution.settings import Settings
from lit_data.plans.merging import crop_limit, merge_rare, shape_ranges
from lit_data.plans.seeding import hash_key
from lit_data.readers.images.headers import image_sizes, read_header
from lit_data.readers.jsonl import LineIndex, LineScanner
from lit_data.readers.rows import JsonlRows
from lit_data.sources.formats import format_by_name, format_of
from lit_data.sources.loose import INFINITY_CAPTIONS, first_records, has_image_path
from lit_data.sources.options import SourceOptions
from lit_data.sources.probing import probe, some_of, trusts_sizes
from lit_data.storage.files import Blob, Storage, is_remote, join
from lit_data.storage.folders import is_folder, list_folder
from lit_data.storage.index_cache import with_progress
from lit_data.storage.index_dir import shared_index
from lit_data.storage.locations import (
    Location,
    find_images,
    is_local_file,
    require_any,
)
from lit_data.storage.packed import PackedIndex, starts_of

_HEADER_THREADS = 16
_HEADERS_AT_A_TIME = 256


def infinity_files(storage: Storage, path: str) -> list[str]:
    """Return a folder's `.jsonl` files, or the file that a path names, if they are Infinity's."""
    with suppress(LitDataError):  # Whatever else it is taken for says what is wrong.
        paths = [path] if format_by_name(path) not in ("tar", "parquet") else []
        if format_by_name(path) != "jsonl" and is_folder(storage, path):
            names = list_folder(storage, path).files
            paths = [join(path, name) for name in names if name.lower().endswith(".jsonl")]
        if paths and _has_a_usable_line(storage, paths):
            return paths
    return []


def _has_a_usable_line(storage: Storage, paths: Sequence[str]) -> bool:
    if has_image_path(first_records(storage, paths[0]), INFINITY_CAPTIONS):
        return True
    if format_of(storage, paths[0]) != "jsonl":
        return False

    def search() -> PackedIndex:
        lines = (line for path in paths for _, line in JsonlRows(storage, path).records())
        return PackedIndex({}, {"found": has_image_path(lines, INFINITY_CAPTIONS)})

    return bool(shared_index(storage, "infinity-1", paths, search).meta["found"])


class JsonlRecords:
    """Every line that is not blank. A bad one is kept, to be met and counted as a bad sample."""

    def __init__(
        self, storage: Storage, paths: Sequence[str], settings: Settings, options: SourceOptions
    ) -> None:
        self.storage = storage
        self.settings = settings
        self.buckets = settings.buckets
        self.needs_captions = options.needs_captions
        self._max_crop = crop_limit(settings.crop_limit, storage.rules)

        ratios = [bucket.ratio for bucket in self.buckets]
        key: list[object] = [ratios, storage.max_line_length, options.needs_captions]
        key += [options.allows_several_splits, storage.rules.version]
        scan = partial(scan_metadata, storage, paths, self.buckets, options)
        scanned = shared_index(storage, "aspect-lines-4", paths, scan, key)
        self.lines = LineIndex(storage, paths, scanned)
        self._measures_all = not settings.latents and (storage.measures_all or self._probe())
        # A second index, so that another `image_root` never means a second pass through the text.
        if scanned.meta["unmeasured"] or self._measures_all:
            key += [self.images, storage.max_pixels, storage.decoding.orientation]
        shapes = [bucket.size for bucket in self.buckets] if settings.min_bucket_size else None
        key += [settings.min_bucket_size, self._max_crop, shapes, self._measures_all]
        self._sorted = shared_index(storage, "aspect-buckets-5", paths, self._sort, key, self._fits)

    def __len__(self) -> int:
        return len(self._sorted["rows"])

    @cached_property
    def images(self) -> Location:
        """Where the images lie. It is found on first use, as a run on latents may have none."""
        paths = [entry.image_path for entry in self.examples()]
        if root := self.settings.image_root:
            require_any(self.storage, [join(root, path) for path in paths], "Check `image_root`.")
            return Location(root)
        here = self.settings.working_directory
        return find_images(self.storage, self.lines.paths[0], paths, here, is_first=True)

    def path_of(self, entry: JsonlEntry) -> str:
        """Return where a line's image lies."""
        is_as_written = "\\" in entry.written and is_local_file(self.images.of(entry.written))
        return self.images.of(entry.written if is_as_written else entry.image_path)

    @property
    def first_fault(self) -> str | None:
        """What is wrong with the first bad line, if there is one."""
        fault: str | None = self.lines.packed.meta["first_fault"]
        return fault

    def examples(self) -> list[JsonlEntry]:
        """Return a few good entries from all over the files, enough to tell a wrong folder."""
        return [self._entry_at(row) for row in self.lines.packed.meta["examples"]]

    def by_bucket(self) -> dict[Bucket, range]:
        """Return the records of each bucket that has any."""
        spans = pairwise(self._sorted["bucket_starts"].tolist())
        return {
            b: range(*span)
            for b, span in zip(self.buckets, spans, strict=True)
            if span[0] < span[1]
        }

    def bucket(self, record: int) -> Bucket:
        """Return a record's bucket."""
        return self.buckets[int(self._sorted["bucket_starts"].searchsorted(record, "right")) - 1]

    def buckets_for(self, ratios: Sequence[float]) -> list[Bucket]:
        """Return the buckets that images of some ratios would be in."""
        return [self.buckets[n] for n in self._sorted["targets"][nearest(self.buckets, ratios)]]

    def image_paths(self) -> Iterator[str]:
        """Yield where the image of each good line lies, in one pass through the files."""
        for path in self.lines.paths:
            for line in filter(None, LineScanner(self.storage).scan(path)):
                if isinstance(entry := or_error(parse_entry, line, path), JsonlEntry):
                    yield self.path_of(entry)

    def name(self, record: int) -> str:
        """Return `<file name>:<line number from 1>`."""
        path, _, line = self.lines.where(int(self._sorted["rows"][record])).rpartition(":")
        if self.storage.rules.has_public_ids and is_remote(path):
            path = bare_url(path)
        return f"{path.rpartition('/')[2]}:{line}"

    def entry(self, record: int) -> JsonlEntry:
        """Read a record's line."""
        return self._entry_at(int(self._sorted["rows"][record]))

    def checksum(self) -> int:
        """Return a number that changes with the images' names, but not with their folders."""
        return hash_key(self.lines.packed.meta["checksum"], *self._sorted["bucket_starts"].tolist())

    def indexes(self) -> list[PackedIndex]:
        """Return the scan of the lines, and their order."""
        return [self.lines.packed, self._sorted]

    def notes(self) -> dict[str, str]:
        """Report the faults that indexing found."""
        meta, notes = self.lines.packed.meta, dict(self._sorted.meta["notes"])
        if faults := meta["faults"]:
            counts = ", ".join(f"{reason}: {count:,}" for reason, count in faults.items())
            notes["bad lines"] = f"{counts}; the first is {self.first_fault}"
        if unmeasured := meta["unmeasured"]:
            notes["lines without h_div_w"] = f"{unmeasured:,}, bucketed by their images' headers"
        if wrong := meta["miscounted"]:
            notes["file names with a wrong count"] = f"{len(wrong):,}; {wrong[0]} lines"
        return notes

    def _entry_at(self, row: int) -> JsonlEntry:
        return parse_entry(self.lines.read(row), self.lines.where(row), self.needs_captions)

    def _probe(self) -> bool:
        """Tell whether `h_div_w` is from before the images' rotation."""
        if len(self.buckets) == 1 or not trusts_sizes(self.storage):
            return False
        try:
            images = self.images
        except NoDataError:  # A run that needs them says so later.
            return False

        def read(row: int) -> tuple[Blob, float]:
            entry = self._entry_at(row)
            return read_header(self.storage, self.path_of(entry)), entry.ratio

        packed = self.lines.packed
        places = self.lines.paths[0], images.of(self.examples()[0].image_path)
        rows, is_local = partial(some_of, len(packed["labels"])), not any(map(is_remote, places))
        return probe(self.storage, packed, rows, read, "images", is_local, images)

    def _fits(self, index: PackedIndex) -> bool:
        """Tell whether an order is of this very scan. A file may change while it is scanned."""
        return bool(index.meta["scan"] == self.lines.packed.meta.get("revision"))

    def _sort(self) -> PackedIndex:
        labels = self.lines.packed["labels"].copy()
        if self._measures_all:
            labels[labels >= 0] = UNMEASURED
        ranges = self._measure(labels)
        # A bad line has no bucket of its own. The largest has the most replacements to offer.
        labels[labels == BAD] = np.bincount(labels[labels >= 0], minlength=1).argmax()
        counts = np.bincount(labels[labels >= 0], minlength=len(self.buckets))
        targets, notes = merge_rare(
            as_groups(self.buckets),
            counts,
            self.settings.min_bucket_size or 0,
            ranges,
            self._max_crop,
        )
        if notes:
            labels[labels >= 0] = targets[labels[labels >= 0]]
        kind = np.min_scalar_type(len(labels))
        rows = [np.flatnonzero(labels == n).astype(kind) for n in range(len(self.buckets))]
        arrays = {"rows": np.concatenate(rows), "bucket_starts": starts_of(map(len, rows))}
        meta = {"scan": self.lines.packed.meta.get("revision"), "notes": notes}
        return PackedIndex(arrays | {"targets": targets}, meta)

    def _measure(self, labels: Array) -> Array:
        """Label the lines that are `UNMEASURED` by their images, and return `shape_ranges`."""
        ranges = np.array(self.lines.packed["shape_ranges"])
        if self._measures_all:
            ranges[:] = [[np.inf], [0]]
        rows = np.flatnonzero(labels == UNMEASURED)
        starts = range(0, len(rows), _HEADERS_AT_A_TIME)
        with ThreadPoolExecutor(_HEADER_THREADS) as pool:  # On a network the wait dominates.
            for start in with_progress(starts, "image headers", f"x {_HEADERS_AT_A_TIME}"):
                some = rows[start : start + _HEADERS_AT_A_TIME]
                paths = list(map(self.path_of, pool.map(self._entry_at, some)))
                sizes = image_sizes(self.storage, paths, pool, upright=True)
                # Loading meets a bad image again, and names and counts it.
                ratios = np.array([size[0] / size[1] if size else BAD for size in sizes])
                labels[some] = np.where(ratios > 0, nearest(self.buckets, ratios), BAD)
                ranges = shape_ranges(len(self.buckets), labels[some], ratios, ranges)
        return ranges
