"""Dealing whole shards out to training, validation and test."""

import math
from collections.abc import Sequence

from lit_data.checks import require_number
from lit_data.errors import LitDataError
from lit_data.plans.seeding import Permutation
from lit_data.storage.shard_lists import Shards, short_names


def checked_splits(splits: Sequence[float]) -> list[float]:
    """Return the three shares, or say what is wrong with them."""
    given = [splits] if isinstance(splits, int | float) else splits
    shares = [require_number("splits", share, least=0, most=1) for share in given]
    if len(shares) != 3 or not math.isclose(sum(shares), 1, abs_tol=1e-6):
        raise LitDataError(
            "`splits` must be the shares of training, validation and test, which add up to 1; "
            f"got {splits!r}."
        )
    return shares


def divide(paths: Sequence[str], shares: Sequence[float], seed: int) -> list[Shards]:
    """Deal shards out to the splits. One whose share is above 0 gets at least one."""
    counts = [int(share > 0) for share in shares]
    if sum(counts) > len(paths):
        raise LitDataError(
            f"`splits` divides whole shards, and {len(paths)} are too few for {tuple(shares)}. "
            "Write smaller shards, or set a share to 0."
        )
    for _ in range(len(paths) - sum(counts)):
        lacking = [share * len(paths) - count for share, count in zip(shares, counts, strict=True)]
        counts[lacking.index(max(lacking))] += 1

    order = Permutation(len(paths), seed, "splits").take(range(len(paths))).tolist()
    names, splits = short_names(paths), []
    for count in counts:
        chosen, order = sorted(order[:count]), order[count:]
        splits.append(Shards([paths[n] for n in chosen], [names[n] for n in chosen]))
    return splits
