"""Knowing a record again after the data has changed.

A record is identified by its *container*, which is a shard or a folder, and by a *key* that is made
of its name there. Keys of numbered names lie close together, so a list of them is tiny in a
checkpoint. Checkpoints store these values, so how they are computed must not change.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from typing import Any, NamedTuple, Self

import numpy as np

from lit_data.arrays import (
    Array,
    Numbering,
    earlier_equals,
    narrowed,
    places_among,
    places_in_sorted,
)
from lit_data.storage.array_text import as_text, from_text
from lit_data.storage.changes import digest_of, mixed, stamps_of_texts
from lit_data.storage.stamps import stamp_of

NAME, PLACE, CONTENT, IS_VARIED, STAMP, READING = range(6)
"""The columns of a table of containers. All but `IS_VARIED` are hashes.

- `NAME`: of what sample ids call it. It is 0 once it has gone, as others may take the name.
- `PLACE`: of its whole path.
- `CONTENT`: of the keys and marks of all its rows, before any filter.
- `IS_VARIED`: 1 if those marks differ. Only then can its content tell it from other containers.
- `STAMP`: of the file, if its rows have only their numbers for names. Otherwise it is 0.
- `READING`: of the options by which the marks were read.
"""

_KEY_MASK = np.uint64(2**52 - 1)  # As text in a checkpoint, a key then takes 9 bytes.
_MOST_DIGITS, _SKETCH_SIZE = 15, 256
_COMMON_BY_CHANCE = 0.02  # Other data may have a few rows alike, such as those without a caption.
_AT_A_TIME, _MATCHED_AT_A_TIME = 2**16, 2**20
_ZEROED = bytes.maketrans(b"123456789", b"0" * 9)
_NO_DIGITS = bytes(range(1, 256)).translate(None, b"0123456789")
_REPEAT_AND_PART = re.compile(r"(#\d+)?(@\d+)?$")


def keys_of(names: Sequence[str]) -> Array:
    """Return for each name the number that its digits spell, plus a hash of the rest."""
    text = "\0".join(names).encode(errors="surrogatepass")
    if text.count(0) >= len(names):  # A name has the separator in it, or there are none.
        return keys_of([name.replace("\0", "\1") for name in names]) if names else np.empty(0, "u8")
    forms, digits = text.translate(_ZEROED), text.translate(None, _NO_DIGITS)
    first = forms.partition(b"\0")[0]
    are_alike = forms + b"\0" == (first + b"\0") * len(names)
    hashes = np.fromiter(map(stamp_of, [first] if are_alike else forms.split(b"\0")), np.uint64)
    if b"0" * (_MOST_DIGITS + 1) not in digits.translate(_ZEROED):
        numbers = np.fromstring(b"0" + digits.replace(b"\0", b" 0"), np.uint64, sep=" ")
    else:
        parts = digits.split(b"\0")
        listed = [int(own or 0) if len(own) <= _MOST_DIGITS else stamp_of(own) for own in parts]
        numbers = np.array(listed, np.uint64)
    return (hashes + numbers) & _KEY_MASK


def folders_and_names(paths: Iterable[str]) -> tuple[list[str], list[str]]:
    """Split each path at its last slash."""
    parts = [path.rpartition("/") for path in paths]
    return [folder for folder, _, _ in parts], [name for _, _, name in parts]


def numbered(keys: Array, *counts: Array) -> Array:
    """Tell apart the records that share a name, by their numbers among those. 0 changes no key."""
    keys = np.array(keys, np.uint64)
    for kind, own in enumerate(counts):
        rows = np.flatnonzero(own)
        keys[rows] = (keys[rows] + mixed(own[rows], np.array(kind + 1))) & _KEY_MASK
    return keys


@dataclass(frozen=True)
class Identities:
    """Some records, as a later run can know them.

    Attributes:
        keys: Each record's key.
        containers: Each record's row in `table`.
        table: The containers, also those that have none of these records.
        sketch: The least hashes of all rows' keys and marks. Two versions of the same data have
            some in common. It is empty if the rows have no marks.
        columns: Further numbers for each record, which go wherever it does.
    """

    keys: Array
    containers: Array
    table: Array
    sketch: Array = field(default_factory=lambda: np.empty(0, np.uint64))
    columns: Mapping[str, Array] = field(default_factory=dict)

    @classmethod
    def of_names(cls, names: Iterable[str]) -> Self:
        """List records by their names alone."""
        names, keys = iter(names), [keys_of([])]
        while block := list(islice(names, _AT_A_TIME)):
            keys.append(keys_of(block))
        table = np.zeros((1, READING + 1), np.uint64)
        table[:, NAME] = stamps_of_texts([""])
        joined = np.concatenate(keys)
        return cls(joined, np.zeros(len(joined), np.uint8), table).with_repeats_numbered()

    @classmethod
    def from_arrays(cls, arrays: Any) -> Self:
        """Read what `arrays` returned, from a dictionary or an index."""
        names = ("keys", "containers", "table", "sketch")
        keys, containers, table, sketch = (arrays[f"identities.{name}"] for name in names)
        return cls(keys, containers, table.reshape(-1, READING + 1), sketch)

    @classmethod
    def from_dict(cls, stored: Mapping[str, str]) -> Self:
        """Read what `to_dict` wrote."""
        columns = {name: from_text(text) for name, text in stored.items()}
        names = "keys", "table", "sketch"
        keys, table, sketch = (columns.pop(name).astype("u8", copy=False) for name in names)
        table = table.reshape(READING + 1, -1).T
        return cls(keys, columns.pop("containers"), table, sketch, columns)

    def __len__(self) -> int:
        return len(self.keys)

    def arrays(self) -> dict[str, Array]:
        """Return the arrays for an index, without the `columns`."""
        arrays = {"keys": self.keys, "containers": self.containers, "table": self.table.ravel()}
        return {f"identities.{n}": own for n, own in (arrays | {"sketch": self.sketch}).items()}

    def to_dict(self) -> dict[str, str]:
        """Return it as compact text."""
        return {
            "keys": as_text(self.keys, in_steps=True),
            "containers": as_text(self.containers, in_steps=True),
            "table": as_text(self.table.T.ravel()),
            "sketch": as_text(self.sketch),
            **{name: as_text(values) for name, values in self.columns.items()},
        }

    def digest(self) -> str:
        """Return a string that changes with the records or their order, but not with a move."""
        described = self.table[:, [NAME, CONTENT, STAMP]]
        return digest_of(self.keys, narrowed(self.containers), described)

    def take(self, rows: Array) -> Self:
        """Return some of the records, by their numbers or by a mask."""
        columns = {name: values[rows] for name, values in self.columns.items()}
        return replace(
            self, keys=self.keys[rows], containers=self.containers[rows], columns=columns
        )

    def with_columns(self, **columns: Array) -> Self:
        """Return it with other `columns`."""
        return replace(self, columns=columns)

    def with_repeats_numbered(self) -> Self:
        """Give records that share a name in one container keys of their own."""
        whole = _whole_keys(self.keys, self.containers)
        if _are_distinct(whole):
            return self
        return replace(self, keys=numbered(self.keys, earlier_equals(whole)))

    def joined(self, other: Self) -> Self:
        """Return these records and then some others, which have the same columns."""
        table, rows = np.unique(np.vstack([self.table, other.table]), axis=0, return_inverse=True)
        own, theirs = np.split(narrowed(rows.ravel()), [len(self.table)])
        containers = np.concatenate([own[self.containers], theirs[other.containers]])
        columns = {n: np.concatenate([v, other.columns[n]]) for n, v in self.columns.items()}
        keys, sketch = np.append(self.keys, other.keys), np.union1d(self.sketch, other.sketch)
        return type(self)(keys, containers, table, sketch, columns)

    def distinct(self) -> Self:
        """Return the first of the records that share a container and a key."""
        _, firsts = np.unique(_whole_keys(self.keys, self.containers), return_index=True)
        return self if len(firsts) == len(self) else self.take(np.sort(firsts))

    def may_be_version_of(self, other: Self) -> bool:
        """Tell whether two lists may be of the same data, and not only have the same names."""
        if not (len(self.sketch) and len(other.sketch)):
            return True
        is_read_alike = np.isin(self.table[:, READING], other.table[:, READING]).any()
        common = np.isin(self.sketch, other.sketch).sum() / min(len(self.sketch), len(other.sketch))
        return bool(not is_read_alike or common > _COMMON_BY_CHANCE)

    def candidates_for(self, ids: Collection[str]) -> Array:
        """Return the records that may have some sample ids, if ids spell container and name."""
        pairs = [pair for each in ids for pair in _ways_to_split(each)]
        containers, names = zip(*pairs, strict=True) if pairs else ((), ())
        wanted = np.sort(stamps_of_texts(containers) + keys_of(names))
        found = [np.empty(0, np.int64)]
        for start in range(0, len(self), _MATCHED_AT_A_TIME):
            span = slice(start, start + _MATCHED_AT_A_TIME)
            own = self.table[self.containers[span], NAME] + self.keys[span]
            found.append(start + np.flatnonzero(places_in_sorted(wanted, own) >= 0))
        return np.concatenate(found)


def _ways_to_split(sample_id: str) -> Iterator[tuple[str, str]]:
    for text in {sample_id, _REPEAT_AND_PART.sub("", sample_id, count=1)}:
        yield "", text
        yield from ((text[: at.start()], text[at.end() :]) for at in re.finditer("[:/]", text))


class IdentityBuilder:
    """Works out identities a block of rows at a time, and gathers the table of containers."""

    def __init__(self) -> None:
        self._numbers = Numbering()  # By name, place and stamp.
        self._blocks: list[tuple[Array, ...]] = []
        self._sketch = np.empty(0, np.uint64)

    def add(
        self,
        containers: Sequence[str],
        names: Sequence[str],
        describe: Callable[[str], tuple[str, str]],
        marks: Array | None = None,
        stamp: int = 0,
    ) -> dict[str, Array]:
        """Return some rows' keys and containers, under the names that `Identities.arrays` has.

        Args:
            containers: Any text for each row's container.
            names: Each row's name there.
            describe: Turns such a text into the container's name and place.
            marks: For each row a hash of what it holds, such as its caption and size, or 0 if it
                holds nothing.
            stamp: The containers' `STAMP`.
        """
        local = Numbering()
        runs = [(local[each], len(list(run))) for each, run in groupby(containers)]
        rows = np.repeat(*np.array(runs, np.intp).reshape(-1, 2).T)
        numbers = np.array([self._numbers[*describe(each), stamp] for each in local], np.int32)
        keys = keys_of(names)
        if marks is not None:
            sums, least, most = np.zeros((3, len(local)), np.uint64)
            least[rows] = marks
            np.add.at(sums, rows, hashes := mixed(keys, marks))
            hashes = hashes[marks > 0]
            if len(self._sketch) == _SKETCH_SIZE:
                hashes = hashes[hashes < self._sketch[-1]]
            self._sketch = np.union1d(self._sketch, hashes)[:_SKETCH_SIZE]
            np.minimum.at(least, rows, marks)
            np.maximum.at(most, rows, marks)
            self._blocks.append((numbers, sums, least, most))
        return {"identities.keys": keys, "identities.containers": numbers[rows]}

    def table(self, reading: str = "") -> dict[str, Array]:
        """Return the table and the sketch, under the names that `Identities.arrays` has."""
        table = np.zeros((len(self._numbers), READING + 1), np.uint64)
        table[:, NAME] = stamps_of_texts(name for name, _, _ in self._numbers)
        table[:, PLACE] = stamps_of_texts(place for _, place, _ in self._numbers)
        table[:, STAMP] = np.array([stamp for _, _, stamp in self._numbers], np.uint64)
        table[:, READING] = stamps_of_texts([reading])
        lowest, highest = ~np.zeros(len(table), np.uint64), np.zeros(len(table), np.uint64)
        for numbers, sums, least, most in self._blocks:
            np.add.at(table[:, CONTENT], numbers, sums)
            np.minimum.at(lowest, numbers, least)
            np.maximum.at(highest, numbers, most)
        table[:, IS_VARIED] = lowest < highest
        return {"identities.table": table.ravel(), "identities.sketch": self._sketch}


class RecordMatch(NamedTuple):
    """Which of the present records an earlier list has.

    Attributes:
        rows: Each present record's row in `earlier`, or -1 if it is new.
        containers: Each earlier container's row in the present table, or -1 if it is gone.
        successors: The same, but also for rewritten files, whose rows count as new.
    """

    earlier: Identities
    present: Identities
    rows: Array
    containers: Array
    successors: Array

    @classmethod
    def of(
        cls, earlier: Identities, present: Identities, *, by_name: bool = False
    ) -> "RecordMatch":
        """Match the containers, then the keys in each, and then keys that no two records share.

        Names alone count only in a version of the same data, or with `by_name`.
        """
        by_name = by_name or present.may_be_version_of(earlier)
        containers, successors = _match_containers(earlier.table, present.table, by_name)
        rows = np.full(len(present), -1, np.int32 if len(earlier) < 2**31 else np.int64)
        # A share of the keys at a time, which bounds the memory.
        mask = min(2 ** (len(present) // _MATCHED_AT_A_TIME).bit_length(), 256) - 1
        then, now = (own.keys.astype(np.uint8) & np.uint8(mask) for own in (earlier, present))
        for share in range(mask + 1):
            old, new = np.flatnonzero(then == share), np.flatnonzero(now == share)
            known = _whole_keys(earlier.keys[old], containers[earlier.containers[old]])
            asked = _whole_keys(present.keys[new], present.containers[new])
            rows[new] = np.append(old, -1)[places_among(known, asked)]
        match = cls(earlier, present, rows, containers, successors)
        if by_name:
            match._follow_moved_records()
        return match

    def is_kept(self) -> Array:
        """Tell which earlier records are still there."""
        is_kept = np.zeros(len(self.earlier) + 1, bool)
        is_kept[self.rows] = True
        return is_kept[:-1]

    def is_identity(self) -> bool:
        """Tell whether the records are the same, in the same order."""
        rows = self.rows
        return len(rows) == len(self.earlier) and bool(
            (rows[1:] > rows[:-1]).all() and rows[0] == 0
        )

    def carried(self, values: Array) -> Array:
        """Give each present record the value that it had, and a new one 0."""
        return np.append(values, values.dtype.type(0))[self.rows]

    def leftover(self, rows: Array) -> Identities:
        """Return some earlier records, with their containers as they are now if they still are."""
        records = self.earlier.take(rows)
        used = np.unique(records.containers)
        gone = used[self.containers[used] < 0]
        numbers = self.containers.copy()
        numbers[gone] = len(self.present.table) + np.arange(len(gone))
        table = np.vstack([self.present.table, self.earlier.table[gone]])
        table[len(self.present.table) :, NAME] = 0
        containers = narrowed(numbers[records.containers])
        return replace(records, containers=containers, table=table, sketch=self.present.sketch)

    def is_intact(self) -> Array:
        """Tell which earlier containers are still there, with the same rows before any filter."""
        contents = np.append(self.present.table[:, CONTENT], np.uint64(0))[self.containers]
        return np.asarray((self.containers >= 0) & (contents == self.earlier.table[:, CONTENT]))

    def _follow_moved_records(self) -> None:
        """Match records that have gone to another container, as when tars are packed anew."""
        earlier, present = self.earlier, self.present
        may_give = (earlier.table[:, STAMP] == 0) & (earlier.table[:, NAME] > 0)
        may_take = present.table[:, STAMP] == 0
        may_take[self.containers[self.is_intact() & (earlier.table[:, CONTENT] > 0)]] = False
        old = np.flatnonzero(~self.is_kept() & may_give[earlier.containers])
        new = np.flatnonzero((self.rows < 0) & may_take[present.containers])
        if len(old) and len(new) and _are_distinct(present.keys) and _are_distinct(earlier.keys):
            self.rows[new] = np.append(old, -1)[places_among(earlier.keys[old], present.keys[new])]


def _match_containers(earlier: Array, present: Array, by_name: bool) -> tuple[Array, Array]:
    """Return `RecordMatch.containers` and `RecordMatch.successors`.

    Content counts before the place, as shards may have been renumbered. A name alone counts only if
    all the data has moved.
    """
    found, is_free = np.full(len(earlier), -1), np.ones(len(present), bool)

    def pair(*columns: int, among: Array | bool = True) -> None:
        old, new = np.flatnonzero((found < 0) & among), np.flatnonzero(is_free)
        then, now = mixed(*earlier[old].T[[*columns]]), mixed(*present[new].T[[*columns]])
        if PLACE not in columns:  # A list may have several versions of what lay at one place.
            old, then = old[is_single := _are_single(then)], then[is_single]
        new, now = new[is_single := _are_single(now)], now[is_single]
        found[old] = np.append(new, -1)[places_among(now, then)]
        is_free[found[found >= 0]] = False

    is_varied, is_stamped = earlier[:, IS_VARIED] > 0, earlier[:, STAMP] > 0
    pair(CONTENT, STAMP, PLACE)
    has_stayed = ~is_free
    pair(CONTENT, STAMP, NAME, among=is_varied | is_stamped)
    pair(CONTENT, STAMP, among=is_varied | is_stamped)
    pair(STAMP, among=is_stamped)
    is_free |= has_stayed
    pair(PLACE)
    if by_name and not np.isin(earlier[:, PLACE], present[:, PLACE]).any():
        pair(NAME)
    now = np.vstack([present, np.zeros_like(earlier[:1])])[found]
    is_same = earlier == now
    is_intact = is_same[:, STAMP] & (~is_stamped | is_same[:, CONTENT] | ~is_same[:, READING])
    return np.where(is_intact, found, -1), found


def _whole_keys(keys: Array, containers: Array) -> Array:
    return np.asarray(containers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + keys)


def _are_distinct(values: Array) -> bool:
    ordered = np.sort(values)
    return bool((ordered[1:] != ordered[:-1]).all())


def _are_single(values: Array) -> Array:
    _, kinds, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray(counts[kinds] == 1)
