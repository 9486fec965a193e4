"""Matching a split's records with a store's rows, and telling which of those rows are stale.

A *key* finds a record's rows. Each row has the record's *revision* at the time of its sweep. Only
if that differs now are the record's files read, and compared with the row's stamps.
"""

from array import array
from collections.abc import Iterator
from functools import partial
from itertools import compress
from typing import Literal, NamedTuple

import numpy as np

from lit_data.arrays import Array, earlier_equals, evenly_spaced, places_among
from lit_data.credentials import any_has_secrets
from lit_data.datasets.base import Fields, RecordDataset
from lit_data.errors import or_error
from lit_data.features.files import StoredRow
from lit_data.features.remaking import Remade, Remaker
from lit_data.features.signatures import stamp_of_value
from lit_data.features.store import UNCHECKED
from lit_data.features.variants import have_changed, is_needed, may_have_changed, value_stamps
from lit_data.plans.buckets import group_numbers
from lit_data.plans.seeding import hash_key
from lit_data.progress import progress_bar
from lit_data.storage.changes import MISSING, Memo, mixed
from lit_data.storage.files import is_pipe, is_remote
from lit_data.storage.indexes import cached_index, digest
from lit_data.storage.overlap import overlapped
from lit_data.storage.packed import PackedIndex, pack_strings, starts_of

UNKNOWN = 2
"""The revision of a record whose files are not known, or were not looked up."""

_AT_A_TIME = 1024
_EXAMPLES = 16

Purpose = Literal["sweep", "with images", "without images"]


def keys_of(records: RecordDataset, fields: Fields, may_mix: bool = False) -> PackedIndex:
    """Return the `keys` of all records, which stay when others are added or left out.

    A key covers more than the id, as an id may come to mean another sample: a line of an edited
    table, an image with a new caption, or one that has moved to another bucket.

    The index also has what `revisions_of` needs: a hash of each record's stamped `values`, and the
    numbers of its `files` among the distinct `paths`. A path with a secret is left empty. If a
    transform `may_mix` any value or caption into the fields, all count.
    """

    def values_of(record: int) -> dict[str, int]:
        stamps = value_stamps(records, record, with_captions=may_mix)
        return {role: stamps[role] for role in stamps if may_mix or is_needed(role, fields)}

    def build() -> PackedIndex:
        keys, counts = np.zeros(len(records), np.uint64), np.zeros(len(records), np.int32)
        values, files, paths = np.zeros_like(keys), array("I"), dict[str, int]()
        names, groups = list(records.groups()), group_numbers(records.groups(), len(records))
        for record in progress_bar("Matching features", "samples", range(len(records))):
            identity = records.feature_identity(record, fields)
            keys[record] = hash_key(names[groups[record]], records.sample_id(record), *identity)
            own = _distinct_paths(records, record)
            files.extend(paths.setdefault(path, len(paths)) for path in own)
            counts[record] = len(own)
            if own_values := values_of(record):
                values[record] = stamp_of_value(own_values)
        arrays = {"keys": keys + earlier_equals(keys).astype(np.uint64), "values": values}
        arrays |= {"files": np.asarray(files), "files.starts": starts_of(counts)}
        public = ("" if any_has_secrets([path]) else path for path in paths)
        return PackedIndex(arrays | pack_strings("paths", public))

    # Options such as `low_quality_root` decide the files, and are in none of the indexes.
    some = evenly_spaced(len(records), _EXAMPLES)
    examples = [(records.stamped_files(n), stamp_of_value(values_of(n))) for n in some]
    return cached_index(
        records.storage,
        "feature-keys-3",
        build,
        settings=[fields and sorted(fields), may_mix and [records.caption_settings()]],
        revision=digest(examples),
        depends_on=records.identity_indexes(),
    )


def revisions_of(records: RecordDataset, keys: PackedIndex, *, remote: bool) -> Array:
    """Look up the records' files, the `remote` ones if asked, and hash each record's revisions.

    A record's revision is `MISSING` if all its files are.
    """
    if records.stamped_files(0) is None:
        return np.full(len(records), UNKNOWN, np.uint64)
    paths, starts = _paths_in(keys, records), keys["files.starts"]
    is_asked = np.array([remote or not (is_remote(p) or is_pipe(p)) for p in paths], bool)
    of_paths = np.zeros(len(paths), np.uint64)
    of_paths[is_asked] = records.stamped_revisions(list(compress(paths, is_asked)))
    of_files = of_paths[keys["files"]]

    def sums(values: Array) -> Array:
        return np.diff(np.append(np.uint64(0), values.cumsum(dtype=np.uint64))[starts])

    counts = np.diff(starts)
    places = np.arange(len(of_files)) - starts[:-1].repeat(counts)
    revisions = mixed(sums(mixed(of_files, places)), keys["values"]) | np.uint64(2**63)
    revisions[(sums(of_files == MISSING) == counts) & (counts > 0)] = MISSING
    revisions[sums(of_files == 0) > 0] = UNKNOWN
    return revisions


def _paths_in(keys: PackedIndex, records: RecordDataset) -> list[str]:
    """Return the distinct paths. Those with secrets come from the first records that have them."""
    paths, starts = list(keys.strings("paths")), keys["files.starts"]
    if secret := [number for number, path in enumerate(paths) if not path]:
        places = np.unique(keys["files"], return_index=True)[1][secret]
        for record in set((starts.searchsorted(places, "right") - 1).tolist()):
            numbers = keys["files"][keys.span("files.starts", record)].tolist()
            for number, path in zip(numbers, _distinct_paths(records, record), strict=True):
                paths[number] = path
    return paths


def _distinct_paths(records: RecordDataset, record: int) -> list[str]:
    return list(dict.fromkeys((records.stamped_files(record) or {}).values()))


class Match(NamedTuple):
    """What a store has of some records.

    Attributes:
        entries: Each record's place in the store's index, or -1.
        is_stored: For each variant of each record, whether it has a row.
        is_stale: Whether that row is of other content.
    """

    entries: Array
    is_stored: Array
    is_stale: Array

    @property
    def is_current(self) -> Array:
        """For each variant of each record, whether it can be served."""
        return np.asarray(self.is_stored & ~self.is_stale)


def match(remaker: Remaker, keys: Array, revisions: Array, purpose: Purpose) -> Match:
    """Find some records in a store, and read those whose files may have changed.

    Training with images leaves to the loader what would take making a sample. Training without
    them does not mind files that are gone.

    Args:
        remaker: Has the store, and makes the records' samples.
        keys: The records' keys.
        revisions: What `revisions_of` returned.
        purpose: What the rows are wanted for.
    """
    store, variants = remaker.store, remaker.swept.variants
    needs_files = purpose != "without images"
    remakes = purpose != "with images" and store.settings.transformed
    entries = places_among(store.index["keys"], keys)
    is_stored = store.of_entries("sizes", entries) > 0
    then, now = store.of_entries("revisions", entries), revisions[:, None]
    is_touched = (then != now) & (needs_files | (now != MISSING))
    is_doubtful = np.where(now == UNKNOWN, purpose == "sweep", is_touched) & (then != UNCHECKED)
    records, is_stale = np.flatnonzero(is_doubtful.any(axis=1)), np.zeros_like(is_stored)

    def is_remade_otherwise(record: int, row: StoredRow) -> bool:
        if sample := remaker.make(record, row.variant):
            return sample.needs_images or bool(Remade(row, sample).differences)
        is_of_images = remaker.swept.pipeline.layout.pixels.keys() >= {*(variants.fields or ())}
        return needs_files or not is_of_images

    def are_stale(record: int) -> list[bool]:
        stored = np.flatnonzero(is_stored[record]).tolist()
        found = (or_error(store.row, int(entries[record]), variant) for variant in stored)
        rows = [row for row in found if isinstance(row, StoredRow)]  # Loading names a damaged one.
        roles = {role for row in rows for role in row.stamps}
        present = variants.stamps_now(record, roles, needs_files=needs_files)
        verdicts = [False] * len(present)
        for row in rows:
            if have_changed(row.stamps, present[row.variant]):
                verdicts[row.variant] = True
            elif remakes and may_have_changed(row.stamps, present[row.variant]):
                verdicts[row.variant] = is_remade_otherwise(record, row)
        return verdicts

    def judge(block: Array, places: list[int]) -> Iterator[list[bool]]:
        calls = (partial(are_stale, record) for record in block[places].tolist())
        with overlapped(calls, variants.records.parallel_reads(int(block[0]))) as results:
            yield from results

    if len(records):
        blocks = np.array_split(records, len(records) // _AT_A_TIME + 1)
        with Memo(store.storage, "stale-rows-1", [store.folder, needs_files, remakes]) as memo:
            for block in progress_bar("Checking features", "blocks", blocks):
                known = mixed(store.row_ids(entries[block]), revisions[block])
                known[revisions[block] == UNKNOWN] = 0
                is_stale[block] = memo.values(known, partial(judge, block))
    return Match(entries, is_stored, is_stale & is_doubtful)
