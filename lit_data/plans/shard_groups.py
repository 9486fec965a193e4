"""Records grouped into runs: those that share a lane, a shard and a weight.

A run of weight `w` has `w` *draws* for each record in a pass, on average. With the records of one
lane and weight in a row, record `i` has `floor((i + p + 1) w) - floor((i + p) w)` draws in pass
`p`. Summed over records or over passes, that telescopes: every pass has the same number of draws
to within one, and every record comes up as often as its weight says.
"""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from lit_data.arrays import Array
from lit_data.plans.buckets import Groups
from lit_data.plans.seeding import Permutation
from lit_data.storage.packed import PackedIndex, starts_of

_MAX_DENOMINATOR = 10**6


def pack_runs(lanes: Array, shards: Array, weights: Array | None = None) -> dict[str, Array]:
    """Group records by their lane, shard and weight. `ShardRuns` reads the result.

    Args:
        lanes: Each record's lane number.
        shards: Each record's shard number.
        weights: How often each record comes up in a pass; by default once.
    """
    columns = [np.asarray(lanes), np.asarray(shards)]
    columns.append(np.broadcast_to(1.0, len(lanes)) if weights is None else np.asarray(weights))
    records = np.lexsort(columns[::-1])
    begins = np.arange(len(records)) == 0
    for column in columns:
        ordered = column[records]
        begins[1:] |= ordered[1:] != ordered[:-1]
    starts = np.append(np.flatnonzero(begins), len(records))
    lane, shard, weight = (column[records[begins]] for column in columns)
    arrays = _run_arrays(starts, lane, shard, weight)
    return arrays | {"runs.records": records.astype(np.min_scalar_type(len(records)))}


class ShardRuns:
    """The runs of a dataset, in order of lane and then shard.

    Args:
        index: Holds what `pack_runs` returned.
        lane_names: The name of each lane number.
    """

    def __init__(self, index: PackedIndex, lane_names: Sequence[str]) -> None:
        self.index = index
        self.lane_names = list(lane_names)

    @classmethod
    def of_counts(cls, counts: Sequence[int] | Array) -> "ShardRuns":
        """Return one lane, in which each shard holds the next so many records."""
        sizes = np.asarray(counts, np.int64)
        shards = np.flatnonzero(sizes)
        lanes, weights = np.zeros_like(shards), np.ones(len(shards))
        arrays = _run_arrays(starts_of(sizes[shards]), lanes, shards, weights)
        return cls(PackedIndex(arrays | {"runs.records": np.empty(0, np.int64)}), ["all"])

    def __getitem__(self, column: str) -> Array:
        return self.index[f"runs.{column}"]

    def groups(self) -> Groups:
        """Return the records of each lane that has any, shard by shard."""
        bounds = self["starts"][np.searchsorted(self["lane"], range(len(self.lane_names) + 1))]
        records = self["records"] if len(self["records"]) else range(bounds[-1])
        spans = zip(self.lane_names, bounds[:-1], bounds[1:], strict=True)
        return {name: records[start:end] for name, start, end in spans if end > start}  # type: ignore[misc]

    def sizes(self) -> Array:
        """Count each run's records."""
        return np.diff(self["starts"])

    def records(self, runs: Array, rows: Array) -> Array:
        """Return the records at some rows of some runs."""
        places = self["starts"][runs] + rows
        return np.asarray(self["records"][places] if len(self["records"]) else places, np.int64)

    def draws(self, pass_index: int) -> Array:
        """Count each run's draws in a pass."""
        top, bottom = self["numerator"], self["denominator"]
        first = self["rank"] + pass_index % bottom
        return np.asarray((first + self.sizes()) * top // bottom - first * top // bottom)

    def fewest_draws(self) -> Array:
        """Count the draws that each lane has in every pass."""
        # In pass 0 each weight's total is rounded down, which is the least that it can be.
        totals = np.bincount(self["lane"], self.draws(0), len(self.lane_names))
        return totals.astype(np.int64)

    def drawn(self, runs: Array, draws: Array, pass_index: int, seed: int) -> Array:
        """Return the records that some draws of some runs stand for."""
        top, bottom = self["numerator"][runs], self["denominator"][runs]
        first = self["rank"][runs] + pass_index % bottom
        rows = ((first * top // bottom + draws + 1) * bottom - 1) // top - first
        for run in np.unique(runs[bottom > 1]).tolist():
            # Once all of a run's records have had their share, they are dealt out afresh.
            cycle = pass_index // int(self["denominator"][run])
            size = int(self["starts"][run + 1] - self["starts"][run])
            chosen = runs == run
            rows[chosen] = Permutation(size, seed, "share", run, cycle).take(rows[chosen])
        return self.records(runs, rows)


def _run_arrays(starts: Array, lanes: Array, shards: Array, weights: Array) -> dict[str, Array]:
    values, kinds = np.unique(weights, return_inverse=True)
    fractions = [Fraction(float(value)).limit_denominator(_MAX_DENOMINATOR) for value in values]
    columns = {
        "starts": starts,
        "lane": lanes,
        "shard": shards,
        "numerator": np.array([fraction.numerator for fraction in fractions])[kinds],
        "denominator": np.array([fraction.denominator for fraction in fractions])[kinds],
        "rank": _records_before(lanes.astype(np.int64) * len(values) + kinds, np.diff(starts)),
    }
    return {f"runs.{name}": column.astype(np.int64) for name, column in columns.items()}


def _records_before(kinds: Array, sizes: Array) -> Array:
    """Count, for each run, the records in earlier runs of its kind."""
    order = np.argsort(kinds, kind="stable")
    before = starts_of(sizes[order])[:-1]
    ranks = np.empty_like(before)
    ranks[order] = before - before[np.searchsorted(kinds[order], kinds[order])]
    return ranks
