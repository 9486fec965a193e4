"""Letting rare buckets join their neighbours, so that no batch is one record many times."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from lit_data.arrays import Array


class Group(NamedTuple):
    """A bucket's name and aspect ratio. Only groups of one `kind` can take each other's records."""

    name: str
    ratio: float
    kind: Hashable = None


def merge_rare(
    groups: Sequence[Group], counts: Array, min_sizes: int | Sequence[int]
) -> tuple[Array, dict[str, str]]:
    """Return the group that each group's records go to, and a note for `summary()` if any move.

    The smallest group that is under its size joins the nearest ratio that has records, and so on.
    """
    sizes = {n: count for n, count in enumerate(counts.tolist()) if count}
    filled, least = list(sizes), np.broadcast_to(min_sizes, len(groups))
    targets = np.arange(len(groups), dtype=np.int32)
    settled: set[int] = set()
    while rare := [n for n, size in sizes.items() if size < least[n] and n not in settled]:
        own = min(rare, key=sizes.__getitem__)
        distances = {
            n: abs(math.log(groups[n].ratio / groups[own].ratio))
            for n in sizes
            if n != own and groups[n].kind == groups[own].kind
        }
        if distances:
            nearest = min(distances, key=distances.__getitem__)
            sizes[nearest] += sizes.pop(own)
            targets[targets == own] = nearest
        settled.add(own)
    moves = [f"{groups[n].name} into {groups[targets[n]].name}" for n in filled if targets[n] != n]
    return targets, {"merged buckets": ", ".join(moves)} if moves else {}
