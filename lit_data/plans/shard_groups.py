"""Records divided into parts: those that share a group, a shard and a weight.

A part of weight `w` has `w` *draws* for each record in a pass, on average. With the records of one
group and weight in a row, record `i` has `floor((i + p + 1) w) - floor((i + p) w)` draws in pass
`p`. Summed over records or over passes, that telescopes: every pass has the same number of draws
to within one, and every record comes up as often as its weight says.
"""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

import numpy as np

from lit_data.arrays import Array, earlier_equals, narrowed
from lit_data.plans.base import Subset
from lit_data.plans.buckets import Groups
from lit_data.plans.seeding import Permutation
from lit_data.storage.packed import PackedIndex, starts_of

_MAX_DENOMINATOR = 10**6
_PART_COLUMNS = ("starts", "group", "shard", "numerator", "denominator", "rank")


def pack_shard_groups(
    groups: Array, shards: Array, weights: Array | None = None
) -> dict[str, Array]:
    """Sort records into parts by group, shard and weight. `ShardGroups` reads the result.

    Each array has a value for each record. The weights are 1 by default.
    """
    columns = [np.asarray(groups), np.asarray(shards)]
    columns.append(np.broadcast_to(1.0, len(groups)) if weights is None else np.asarray(weights))
    records = np.lexsort(columns[::-1])
    begins = np.arange(len(records)) == 0
    for column in columns:
        ordered = column[records]
        begins[1:] |= ordered[1:] != ordered[:-1]
    starts = np.append(np.flatnonzero(begins), len(records))
    group, shard, weight = (column[records[begins]] for column in columns)
    arrays = _part_arrays(starts, group, shard, weight)
    return arrays | {"parts.records": records.astype(np.min_scalar_type(len(records)))}


class ShardGroups:
    """The parts that `pack_shard_groups` put into an index, in order of group and then shard."""

    def __init__(self, index: PackedIndex, group_names: Sequence[str]) -> None:
        self.index = index
        self.group_names = list(group_names)

    @classmethod
    def of_counts(cls, counts: Sequence[int] | Array) -> "ShardGroups":
        """Return one group, in which each shard holds the next so many records."""
        sizes = np.asarray(counts, np.int64)
        shards = np.flatnonzero(sizes)
        groups, weights = np.zeros_like(shards), np.ones(len(shards))
        arrays = _part_arrays(starts_of(sizes[shards]), groups, shards, weights)
        return cls(PackedIndex(arrays | {"parts.records": np.empty(0, np.int64)}), ["all"])

    def __getitem__(self, column: str) -> Array:
        return self.index[f"parts.{column}"]

    def groups(self) -> Groups:
        """Return the records of each group that has any, shard by shard."""
        bounds = self["starts"][np.searchsorted(self["group"], range(len(self.group_names) + 1))]
        records = self["records"] if len(self["records"]) else range(bounds[-1])
        spans = zip(self.group_names, bounds[:-1], bounds[1:], strict=True)
        return {name: records[start:end] for name, start, end in spans if end > start}  # type: ignore[misc]

    def columns(self) -> tuple[Array, Array, Array]:
        """Return each record's group, shard and weight, as `pack_shard_groups` takes them."""
        weights = self["numerator"] / self["denominator"]
        return self.by_record(self["group"]), self.by_record(self["shard"]), self.by_record(weights)

    def arrays(self) -> dict[str, Array]:
        """Return the parts' columns and, as their order is costly to store, each record's part.

        A record's part is given by its group, its shard and its `tier` among those of both.
        """
        arrays = {f"parts.{name}": self[name] for name in _PART_COLUMNS}
        tiers = earlier_equals(self["group"] * (self["shard"].max(initial=0) + 1) + self["shard"])
        columns = {"groups": self["group"], "shards": self["shard"], "tiers": tiers}
        return arrays | {name: self.by_record(narrowed(own)) for name, own in columns.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], names: Sequence[str]) -> "ShardGroups":
        """Read what `arrays` returned."""
        parts = {f"parts.{n}": arrays[f"parts.{n}"].astype(np.int64) for n in _PART_COLUMNS}
        records = narrowed(np.lexsort([arrays[name] for name in ("tiers", "shards", "groups")]))
        return cls(PackedIndex(parts | {"parts.records": records}), names)

    def by_record(self, values: Array) -> Array:
        """Give each record the value of its part."""
        in_order = values.repeat(np.diff(self["starts"]))
        if len(self["records"]):
            in_order[self["records"]] = in_order.copy()
        return in_order

    def reweighted(self, weights: Array) -> "ShardGroups":
        """Return the parts that the records make with other weights."""
        groups, shards = (self.by_record(narrowed(self[name])) for name in ("group", "shard"))
        return ShardGroups(
            PackedIndex(pack_shard_groups(groups, shards, weights)), self.group_names
        )

    def most_draws(self) -> Array:
        """Return how many draws a record of each part may have in a pass."""
        return narrowed(-(-self["numerator"] // self["denominator"]))

    def draws_by_record(self, passes: Sequence[int], seed: int) -> Array:
        """Count each record's draws, given the pass that each group is in."""
        top, bottom = self["numerator"], self["denominator"]
        draws = self.by_record(self.most_draws())
        for part in np.flatnonzero(bottom > 1).tolist():
            pass_index, rows = passes[self["group"][part]], np.arange(int(self.sizes(part)))
            firsts = self["rank"][part] + pass_index % bottom[part] + rows
            own = (firsts + 1) * top[part] // bottom[part] - firsts * top[part] // bottom[part]
            draws[self.records(part, self._dealing(part, pass_index, seed).take(rows))] = own
        return draws

    def restricted(self, subset: Subset) -> "ShardGroups":
        """Return the parts of a subset of the records."""
        arrays = pack_shard_groups(*(column[subset.kept] for column in self.columns()))
        return ShardGroups(PackedIndex(arrays), self.group_names)

    def used_in(self, group: int, shards: Array | None = None) -> Array:
        """Return a group's parts that have a weight: all, or those in some rising shards."""
        start, end = self["group"].searchsorted([group, group + 1])
        if shards is None:
            parts = np.arange(start, end)
        else:
            own = self["shard"][start:end]
            firsts, ends = (own.searchsorted(shards, side) for side in ("left", "right"))
            parts = start + firsts.repeat(ends - firsts) + count_up(ends - firsts)
        return np.asarray(parts[self["numerator"][parts] > 0])

    def used_parts(self) -> Iterator[Array]:
        """Yield the parts that have a weight, one group at a time to save memory."""
        return filter(len, map(self.used_in, range(len(self.group_names))))

    def sizes(self, parts: Array | int) -> Array:
        """Count some parts' records."""
        return np.asarray(self["starts"][parts + 1] - self["starts"][parts])

    def records(self, parts: Array | int, rows: Array) -> Array:
        """Return the records at some rows of some parts."""
        places = self["starts"][parts] + rows
        return np.asarray(self["records"][places] if len(self["records"]) else places, np.int64)

    def draws(self, pass_index: int, parts: Array) -> Array:
        """Count some parts' draws in a pass."""
        top, bottom = self["numerator"][parts], self["denominator"][parts]
        first = self["rank"][parts] + pass_index % bottom
        return np.asarray((first + self.sizes(parts)) * top // bottom - first * top // bottom)

    def fewest_draws(self) -> Array:
        """Count the draws that each group has in every pass."""
        # In pass 0 each weight's total is rounded down, which is the least that it can be.
        groups = map(self.used_in, range(len(self.group_names)))
        return np.array([self.draws(0, parts).sum() for parts in groups], np.int64)

    def drawn(self, parts: Array, draws: Array, pass_index: int, seed: int) -> Array:
        """Return the records that some draws of some parts stand for."""
        top, bottom = self["numerator"][parts], self["denominator"][parts]
        first = self["rank"][parts] + pass_index % bottom
        rows = ((first * top // bottom + draws + 1) * bottom - 1) // top - first
        for part in set(parts[bottom > 1].tolist()):
            chosen = parts == part
            rows[chosen] = self._dealing(part, pass_index, seed).take(rows[chosen])
        return self.records(parts, rows)

    def _dealing(self, part: int, pass_index: int, seed: int) -> Permutation:
        """Return the order of a part's records. It changes once all have had their share."""
        cycle = pass_index // int(self["denominator"][part])
        return Permutation(int(self.sizes(part)), seed, "share", part, cycle)


def count_up(counts: Array) -> Array:
    """Lay `range(count)` for each count end to end."""
    starts = starts_of(counts)
    return np.asarray(np.arange(starts[-1]) - starts[:-1].repeat(counts))


def _part_arrays(starts: Array, groups: Array, shards: Array, weights: Array) -> dict[str, Array]:
    values, kinds = np.unique(weights, return_inverse=True)
    fractions = [Fraction(float(value)).limit_denominator(_MAX_DENOMINATOR) for value in values]
    columns = {
        "starts": starts,
        "group": groups,
        "shard": shards,
        "numerator": np.array([fraction.numerator for fraction in fractions])[kinds],
        "denominator": np.array([fraction.denominator for fraction in fractions])[kinds],
        "rank": _records_before(groups.astype(np.int64) * len(values) + kinds, np.diff(starts)),
    }
    return {f"parts.{name}": column.astype(np.int64) for name, column in columns.items()}


def _records_before(kinds: Array, sizes: Array) -> Array:
    """Count, for each part, the records in earlier parts of its kind."""
    order = np.argsort(kinds, kind="stable")
    before = starts_of(sizes[order])[:-1]
    ranks = np.empty_like(before)
    ranks[order] = before - before[np.searchsorted(kinds[order], kinds[order])]
    return ranks
