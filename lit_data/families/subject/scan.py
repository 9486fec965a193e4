"""Applying the filter to every sample of a shard once, so that rejected ones are never read again.

The sources' indexer cannot do this: the filter decodes a sample's image and id map, and a streamed
shard is scanned only when it is reached.
"""

import dataclasses
import json
from collections import Counter
from contextlib import closing
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np
from typing_extensions import override

from lit_data.arrays import Size, size_of
from lit_data.datasets.mixins import ImageReaderMixin, TarReaderMixin
from lit_data.datasets.report import IndexReport
from lit_data.errors import BadSampleError, size_mismatch
from lit_data.families.subject.annotations import parse_annotation
from lit_data.families.subject.selection import (
    Box,
    RejectedError,
    Subject,
    SubjectFraming,
    bounds_of,
    is_too_white,
    select,
    shortlist,
)
from lit_data.parallel import process_map, run_jobs
from lit_data.plans.identities import Identities, IdentityBuilder, keys_of
from lit_data.progress import progress_bar
from lit_data.readers.images.decode import IMAGE_EXTENSIONS, measure_image
from lit_data.readers.tar import Member, TarSample
from lit_data.storage.files import Storage
from lit_data.storage.indexes import cached_index, has_index
from lit_data.storage.packed import OpenIndexes, PackedIndex, pack_strings, starts_of
from lit_data.storage.shard_lists import Shards, place_of

_PHOTO_EXTENSIONS = [name for name in IMAGE_EXTENSIONS if name != "png"]  # That is the id map.
_SCAN_VERSION = 6
_INDEX_KIND = "subject-rows-3"


class SelectedSample(NamedTuple):
    """All that loading needs to know of a sample that passed the filter."""

    key: str
    image: Member
    ids: Member
    size: Size
    bounds: Box
    caption: str
    subjects: list[Subject]


class BadSample(NamedTuple):
    """A sample that the scan could not read: its key, and the arguments of its error."""

    key: str
    source: str
    reason: str
    detail: str

    def error(self) -> BadSampleError:
        """Return the error that the scan met."""
        return BadSampleError(self.source, self.reason, self.detail)


class ScanResult(NamedTuple):
    """What becomes of one shard's samples.

    Attributes:
        rows: The accepted samples, as rows of the shard's scan.
        rejected: How many others the filter rejects, by reason.
        bad: The samples that could not be read.
        cut: A sentence that says where the tar is cut short, if it is.
        keys: Those of the accepted samples.
    """

    rows: list[int]
    rejected: Counter[str]
    bad: list[BadSample]
    cut: str | None
    keys: list[str]

    def add_to(self, report: IndexReport) -> IndexReport:
        """Add the rejected and the bad samples to a report, and return it."""
        report.left_out.update(self.rejected)
        for sample in self.bad:
            report.add_error(sample.error())
        return report


class Scanner(TarReaderMixin, ImageReaderMixin):
    """Scans one split's shards, and keeps each shard's scan in the cache.

    A scan depends on the filter but not on the square, so another `image_size` reads no shard.
    """

    allow_pipes = True  # Shard names come from the user's arguments and folder listings alone.

    def __init__(self, storage: Storage, shards: Shards, framing: SubjectFraming) -> None:
        self.storage, self.shards, self.framing = storage, shards, framing
        # As floats, so that 3 and 3.0 are one filter.
        self.thresholds = [float(value) for value in dataclasses.astuple(framing.limits)]
        decoding = storage.decoding[:3]  # The rest is about videos.
        limits = storage.max_pixels, storage.max_member_size
        self._scan_key = [_SCAN_VERSION, *self.thresholds, *limits, *decoding]
        self._index_key = [*self._scan_key, framing.side, framing.center_crop]
        self._scans = OpenIndexes()

    @override
    def shard_path(self, shard: int) -> str:
        return self.shards.path(shard)

    def revision(self, shard: int) -> str:
        """Return a string that tells which version of a shard is scanned."""
        return self._tars.revision(self.shard_path(shard))

    def is_indexed(self) -> bool:
        """Tell, without reading a shard, whether `index` was once finished."""
        return has_index(self.storage, _INDEX_KIND, self.shards.paths(), self._index_key)

    def index(self, workers: int, start_method: str | None) -> PackedIndex:
        """Return what `scan_all` does, from the cache if it is there. Ranks share the work."""

        def prepare(share: slice) -> None:
            if self.storage.index_dir:  # Else `scan_all` scans as it goes.
                jobs = [partial(self._prepare, shard) for shard in range(len(self.shards))]
                run_jobs("Scanning", jobs[share], workers, start_method)

        return cached_index(
            self.storage,
            _INDEX_KIND,
            partial(self.scan_all, workers, start_method),
            files=self.shards.paths(),
            settings=self._index_key,
            shared=True,
            build_parts=prepare,
        )

    def scan_all(self, workers: int = 0, start_method: str | None = None) -> PackedIndex:
        """Return the accepted `rows` of all shards, their `keys`, their `starts` and a report.

        Each shard's scan is cached when it ends, so an interruption keeps it.
        """
        shards, workers = range(len(self.shards)), min(workers, len(self.shards))
        revisions = list(map(self.revision, shards))
        results = process_map(self.result, shards, workers if workers > 1 else 0, start_method)
        rows, keys, cuts, report = [], [], [], IndexReport()
        with closing(results), progress_bar("Scanning", "shards", results, len(shards)) as bar:
            for result in bar:
                rows.append(np.array(result.rows, np.int32))
                keys.append(keys_of(result.keys))
                cuts += [result.cut] if result.cut else []
                result.add_to(report)
        arrays = {"starts": starts_of(map(len, rows)), "rows": np.concatenate(rows)}
        arrays["keys"] = np.concatenate(keys)
        return report.pack(arrays | pack_strings("revisions", revisions), {"cuts": cuts})

    def result(self, shard: int) -> ScanResult:
        """Scan a shard if need be, and reject the samples whose square shows no subject."""
        scan, framing = self._cached_scan(shard), self.framing
        rows, keys, rejected = [], [], Counter[str](scan.meta["rejected"])
        for row, sample in enumerate(map(_unpack, scan.strings("selected"))):
            if framing.usable_subjects(framing.frame(sample.size, sample.bounds), sample.subjects):
                rows.append(row)
                keys.append(sample.key)
            else:
                rejected["no subject after the crop"] += 1
        cut = scan.meta["cut"] and f"{self.shards.name(shard)} is incomplete: {scan.meta['cut']}"
        bad = [BadSample(*each) for each in scan.meta["faults"]]
        return ScanResult(rows, rejected, bad, cut, keys)

    def selected(self, shard: int, row: int) -> SelectedSample:
        """Return one row of a shard's scan."""
        return _unpack(self._cached_scan(shard).string("selected", row))

    def scan(self, shard: int) -> PackedIndex:
        """Apply the filter to every sample of a shard, whatever the cache holds."""
        selected, rejected, bad = [], Counter[str](), []
        # A cut is stored, to be reported in every run and not only now.
        for sample in filter(_is_sample, self.list_samples(shard, warn=False)):
            try:
                selected.append(json.dumps(self._select(shard, sample)))
            except RejectedError as rejection:
                rejected[str(rejection)] += 1
            except BadSampleError as error:
                bad.append(BadSample(sample.key, error.source, error.reason, error.detail))
        tar = self._tars.index(self.shard_path(shard), warn=False)
        if replaced := len(tar.repeated_keys):
            rejected["replaced by a later namesake"] = replaced
        meta = {"rejected": rejected, "faults": bad, "cut": tar.cut}
        return PackedIndex(pack_strings("selected", selected), meta)

    def _prepare(self, shard: int) -> None:
        """Fill the caches that reading a shard's samples needs."""
        self._cached_scan(shard)
        self._tars.index(self.shard_path(shard), warn=False)

    def _cached_scan(self, shard: int) -> PackedIndex:
        def load(tar: str) -> PackedIndex:
            scan, key = partial(self.scan, shard), [*self._scan_key, tar, self.revision(shard)]
            return cached_index(self.storage, "subject-scan", scan, settings=key, shared=True)

        return self._scans.get(self.shard_path(shard), load)

    def _select(self, shard: int, sample: TarSample) -> SelectedSample:
        """Apply the filter's tests from the cheapest to the dearest, or raise `RejectedError`."""
        tar, limits, read = self.shard_path(shard), self.framing.limits, self.read_member
        image, ids = _member(tar, sample, *_PHOTO_EXTENSIONS), _member(tar, sample, "png")
        text = read(shard, sample.members["txt"]).data if "txt" in sample.members else None
        content = read(shard, _member(tar, sample, "json")).data
        annotation = parse_annotation(content, text, f"{tar}:{sample.key}")

        image_file, ids_file = read(shard, image), read(shard, ids)
        size, stored = measure_image(ids_file), measure_image(image_file)
        if size not in (stored, stored[::-1]):  # Whether EXIF turns it shows when it is decoded.
            raise size_mismatch(ids_file.name, size, stored)
        candidates = shortlist(annotation, size, limits)

        subjects = select(candidates, self.read_map(ids_file, "ids"), limits)
        photo = self.decode_image(image_file, size=size)
        if size_of(photo) != size:  # The user's `orientation` has turned it.
            raise size_mismatch(image_file.name, photo.shape, size)
        if is_too_white(photo, limits):
            raise RejectedError("too white")
        bounds = bounds_of(annotation, size)
        return SelectedSample(sample.key, image, ids, size, bounds, annotation.caption, subjects)


def list_shards(shards: Shards) -> Identities:
    """List shards as a later run can know them. Each is its own container."""
    builder, places = IdentityBuilder(), dict(zip(shards.names(), shards.paths(), strict=True))
    names = [place_of(path).rpartition("/")[2] for path in places.values()]
    arrays = builder.add(list(places), names, lambda name: (name, place_of(places[name])))
    return Identities.from_arrays(arrays | builder.table())


def _unpack(text: str) -> SelectedSample:
    return msgspec.convert(json.loads(text), SelectedSample)


def _is_sample(sample: TarSample) -> bool:
    """Tell a sample from a stray file, such as a README or a pickle."""
    return any(extension in sample.members for extension in ("json", *IMAGE_EXTENSIONS))


def _member(tar: str, sample: TarSample, *extensions: str) -> Member:
    for extension in extensions:
        if extension in sample.members:
            return sample.members[extension]
    detail = f"it has only {', '.join(sample.members)}"
    raise BadSampleError(f"{tar}:{sample.key}.{extensions[0]}", "missing member", detail)
