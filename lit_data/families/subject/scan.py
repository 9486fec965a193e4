"""Judging every sample of one shard, once, so that rejected ones are never read again."""

import dataclasses
import json
from collections import Counter
from typing import NamedTuple

import msgspec

from lit_data.arrays import Array, Size, size_of
from lit_data.errors import BadSampleError
from lit_data.families.subject.annotations import parse_annotation
from lit_data.families.subject.framing import SubjectFraming
from lit_data.families.subject.selection import (
    Box,
    RejectedError,
    Subject,
    SubjectFilter,
    bounds_of,
    is_too_white,
    select,
    shortlist,
)
from lit_data.readers.images.decode import (
    IMAGE_EXTENSIONS,
    decode_image,
    measure_image,
    size_mismatch,
)
from lit_data.readers.images.maps import decode_id_map
from lit_data.readers.tar import TarReader
from lit_data.readers.tar_index import Member, TarSample
from lit_data.storage.files import Blob, Storage
from lit_data.storage.index_dir import shared_index
from lit_data.storage.open_indexes import OpenIndexes
from lit_data.storage.packed import PackedIndex, pack_strings

_PHOTO_EXTENSIONS = [name for name in IMAGE_EXTENSIONS if name != "png"]  # That is the id map.
_VERSION = 6  # Of the scans and of the index that is made from them.


class Selected(NamedTuple):
    """All that loading needs to know of a sample that passed selection."""

    key: str
    image: Member
    ids: Member
    size: Size
    bounds: Box
    caption: str
    subjects: list[Subject]


class Fault(NamedTuple):
    """A bad sample's key, and the arguments of its `BadSampleError`."""

    key: str
    source: str
    reason: str
    detail: str

    def error(self) -> BadSampleError:
        """Return the error that the scan met."""
        return BadSampleError(self.source, self.reason, self.detail)


class Verdict(NamedTuple):
    """What becomes of a shard's samples under some framing.

    Attributes:
        rows: The accepted samples, as rows of the shard's scan.
        rejected: How many others the filter rejects, by reason.
        faults: The bad ones.
        cut: Where the tar is cut, if it is.
    """

    rows: list[int]
    rejected: Counter[str]
    faults: list[Fault]
    cut: str | None

    @property
    def bad(self) -> Counter[str]:
        """How many samples are bad, by reason."""
        return Counter(fault.reason for fault in self.faults)


class Scanner:
    """Scans shards, and keeps each result in the cache.

    A scan depends on the filter but not on the framing, so another `image_size` reads no shard.
    """

    def __init__(self, storage: Storage, limits: SubjectFilter) -> None:
        self.storage = storage
        self.limits = limits
        self.tars = TarReader(storage, allow_pipes=True)
        # As floats, so that 3 and 3.0 are one filter.
        self.thresholds = [float(value) for value in dataclasses.astuple(limits)]
        self.cache_key: list[object] = [
            _VERSION,
            *self.thresholds,
            storage.max_pixels,
            storage.max_member_size,
        ]
        self.cache_key += storage.decoding[:3]  # The rest is about videos.
        self._scans = OpenIndexes()

    def prepare(self, tar: str) -> None:
        """Fill the caches that reading a shard's samples rests on."""
        self._load_scan(tar)
        self.tars.index(tar, warn=False)

    def selected(self, tar: str, row: int) -> Selected:
        """Return one of a shard's samples that passed selection."""
        return _unpack(self._scans.get(tar, self._load_scan).string("selected", row))

    def verdict(self, tar: str, framing: SubjectFraming) -> Verdict:
        """Scan a shard if need be, and reject what the crop leaves without a subject."""
        scan = self._scans.get(tar, self._load_scan)
        rows, rejected = [], Counter[str](scan.meta["rejected"])
        for row, sample in enumerate(map(_unpack, scan.strings("selected"))):
            if framing.survivors(framing.frame(sample.size, sample.bounds), sample.subjects):
                rows.append(row)
            else:
                rejected["no subject after the crop"] += 1
        faults = [Fault(*fault) for fault in scan.meta["faults"]]
        return Verdict(rows, rejected, faults, scan.meta["cut"])

    def scan(self, tar: str) -> PackedIndex:
        """Judge every sample of a shard, whatever the cache holds."""
        index = self.tars.index(tar, warn=False)  # The cut is reported in every run, not only now.
        selected, rejected, faults = [], Counter[str](), []
        for sample in index.samples():
            try:
                if _is_sample(sample):
                    selected.append(json.dumps(self._judge(tar, sample)))
            except RejectedError as rejection:
                rejected[str(rejection)] += 1
            except BadSampleError as error:
                faults.append(Fault(sample.key, error.source, error.reason, error.detail))
        if replaced := len(index.repeated_keys):
            rejected["replaced by a later namesake"] = replaced
        meta = {"rejected": rejected, "faults": faults, "cut": index.cut}
        return PackedIndex(pack_strings("selected", selected), meta)

    def _load_scan(self, tar: str) -> PackedIndex:
        key = [*self.cache_key, tar, self.tars.revision(tar)]  # The revision that is read.
        return shared_index(self.storage, "subject-scan", [], lambda: self.scan(tar), key)

    def _judge(self, tar: str, sample: TarSample) -> Selected:
        """Apply the tests from the cheapest to the dearest."""
        image, ids = _member(tar, sample, *_PHOTO_EXTENSIONS), _member(tar, sample, "png")
        text = self.tars.read(tar, sample.members["txt"]).data if "txt" in sample.members else None
        content = self.tars.read(tar, _member(tar, sample, "json")).data
        annotation = parse_annotation(content, text, f"{tar}:{sample.key}")

        image_file, ids_file = self.tars.read(tar, image), self.tars.read(tar, ids)
        size, stored = measure_image(ids_file), measure_image(image_file)
        if size not in (stored, stored[::-1]):  # Whether EXIF turns it shows when it is decoded.
            raise size_mismatch(ids_file.name, size, stored)
        candidates = shortlist(annotation, size, self.limits)

        subjects = select(candidates, decode_id_map(ids_file), self.limits)
        if is_too_white(decode_photo(image_file, size), self.limits):
            raise RejectedError("too white")
        bounds = bounds_of(annotation, size)
        return Selected(sample.key, image, ids, size, bounds, annotation.caption, subjects)


def decode_photo(blob: Blob, size: Size) -> Array:
    """Decode the image that goes with an id map of a given size."""
    image = decode_image(blob, size=size)
    if size_of(image) != size:  # The user's `orientation` has turned it.
        raise size_mismatch(blob.name, image.shape, size)
    return image


def _unpack(text: str) -> Selected:
    return msgspec.convert(json.loads(text), Selected)


def _is_sample(sample: TarSample) -> bool:
    """Tell a sample from a stray file, such as a README or a pickle."""
    return any(extension in sample.members for extension in ("json", *IMAGE_EXTENSIONS))


def _member(tar: str, sample: TarSample, *extensions: str) -> Member:
    for extension in extensions:
        if extension in sample.members:
            return sample.members[extension]
    detail = f"it has only {', '.join(sample.members)}"
    raise BadSampleError(f"{tar}:{sample.key}.{extensions[0]}", "missing member", detail)
