"""The one pass through the metadata that finds each line's place and bucket."""

import math
import re
import zlib
from array import array
from collections import Counter
from collections.abc import Sequence

import numpy as np

from lit_data.arrays import Array, evenly_spaced
from lit_data.credentials import bare_url
from lit_data.errors import BadSampleError, LitDataError
from lit_data.families.super_resolution.buckets import Bucket, nearest
from lit_data.families.super_resolution.entries import parse_entry
from lit_data.plans.merging import shape_ranges
from lit_data.readers.jsonl import LineScanner, is_blank, line_too_long
from lit_data.sources.one_split import OneSplit, value_of
from lit_data.sources.options import SourceOptions
from lit_data.storage.files import Storage
from lit_data.storage.index_cache import with_progress
from lit_data.storage.packed import PackedIndex

# What a line has in place of a bucket's number.
UNMEASURED, BAD, BLANK = -1, -2, -3

_EXAMPLES = 16
_COUNT_IN_NAME = re.compile(r"[\d.]+_(\d+)\.jsonl", re.IGNORECASE)


def scan_metadata(
    storage: Storage, paths: Sequence[str], buckets: Sequence[Bucket], options: SourceOptions
) -> PackedIndex:
    """Return the arrays of a `LineIndex`, each line's bucket as `labels`, and `shape_ranges`.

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
        "faults": dict(scan.faults),
        "first_fault": scan.first_fault,
        "miscounted": scan.miscounted,
    }
    return scan.scanner.packed({"labels": labels, "shape_ranges": scan.shape_ranges}, meta)


class _Scan:
    def __init__(self, storage: Storage, buckets: Sequence[Bucket], options: SourceOptions) -> None:
        self.scanner = LineScanner(storage)
        self.limit = storage.max_line_length
        self.buckets = buckets
        self.options, self.has_public_ids = options, storage.rules.has_public_ids
        self.one_split, self.places = OneSplit(), set[tuple[str | None, str]]()
        self.checksum = 0  # Of the images' names without their folders, which moving changes.
        self.faults: Counter[str] = Counter()
        self.first_fault: str | None = None
        self.miscounted: list[str] = []
        self.shape_ranges = shape_ranges(len(buckets), np.empty(0, int), np.empty(0))

    def label_lines(self, path: str) -> Array:
        ratios, first_fault = array("d"), None
        for number, line in enumerate(with_progress(self.scanner.scan(path), path, "lines"), 1):
            try:
                ratios.append(self._ratio_or_label(line, f"{path}:{number}"))
            except BadSampleError as error:
                ratios.append(BAD)
                self.faults[error.reason] += 1
                first_fault = first_fault or str(error)
        values = np.asarray(ratios)
        if first_fault and values.max() < UNMEASURED:
            raise LitDataError(
                f"No line of a file can be used. The first is {first_fault}. Each line should be "
                "a JSON object with `image_path`, `h_div_w`, and `long_caption` or `text`."
            )
        if not self.options.allows_several_splits:
            self.one_split.add(path, self.places)
        self.places = set()
        self.first_fault = self.first_fault or first_fault
        self._check_count(path.rpartition("/")[2], int((values != BLANK).sum()))
        numbers = nearest(self.buckets, values)
        self.shape_ranges = shape_ranges(len(self.buckets), numbers, values, self.shape_ranges)
        return np.where(values > 0, numbers, values).astype(np.int16)

    def _ratio_or_label(self, line: bytes | None, where: str) -> float:
        if line is None:
            raise line_too_long(where, self.limit)
        if is_blank(line):
            return BLANK
        entry = parse_entry(line, where, self.options.needs_captions)
        path = bare_url(entry.image_path) if self.has_public_ids else entry.image_path
        folder, _, name = path.rpartition("/")
        self.places.add((None if entry.split is None else value_of(entry.split), folder))
        self.checksum = zlib.crc32(name.encode(errors="surrogatepass"), self.checksum)
        return UNMEASURED if math.isnan(entry.ratio) else entry.ratio

    def _check_count(self, name: str, lines: int) -> None:
        if (named := _COUNT_IN_NAME.fullmatch(name)) and int(named[1]) != lines:
            self.miscounted.append(f"{name} has {lines:,}")
