"""A split's shards, and the index of all their accepted samples."""

import json
import multiprocessing
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
from tqdm import tqdm

from lit_data.errors import printable
from lit_data.families.subject.framing import Framing
from lit_data.families.subject.scan import Scanner, Verdict
from lit_data.loading.workers import start_loading
from lit_data.storage.index_cache import cached_index, has_index
from lit_data.storage.packed import PackedIndex, pack_texts, starts_of
from lit_data.storage.shard_lists import Shards

_KIND = "subject-rows"


@dataclass(frozen=True)
class Source:
    """A split's shards, and what decides which of their samples are accepted."""

    shards: Shards
    scanner: Scanner
    framing: Framing

    def is_indexed(self) -> bool:
        """Tell, without touching a shard, whether a scan of them all was once finished."""
        return has_index(self.scanner.storage, _KIND, self.shards.paths(), self._cache_key())

    def index(self, workers: int, start_method: str | None) -> PackedIndex:
        """Return the accepted `rows` of all scans, each shard's `starts`, and what was left out."""
        build = partial(_index_all, self, workers, start_method)
        return cached_index(
            self.scanner.storage, _KIND, self.shards.paths(), build, self._cache_key()
        )

    def describe_cut(self, shard: int, cut: str) -> str:
        """Name a shard that is cut, and say where."""
        return f"{printable(self.shards.name(shard))} is incomplete: {cut}"

    def _cache_key(self) -> list[float]:
        return [*self.scanner.cache_key, self.framing.side, self.framing.center_crop]


def _index_all(source: Source, workers: int, start_method: str | None) -> PackedIndex:
    rows, rejected, bad = [], Counter[str](), Counter[str]()
    faults: list[str] = []
    cuts = []
    revisions = list(map(source.scanner.tars.revision, source.shards.paths()))
    verdicts = _verdicts(source, workers, start_method)
    bar = tqdm(verdicts, "Scanning", len(source.shards), unit=" shards", delay=1, leave=False)
    for shard, verdict in enumerate(bar):
        rows.append(np.array(verdict.rows, np.int32))
        rejected += verdict.rejected
        bad += verdict.bad
        faults += map(json.dumps, verdict.faults)
        if verdict.cut:
            cuts.append(source.describe_cut(shard, verdict.cut))
    arrays = {"starts": starts_of(map(len, rows)), "rows": np.concatenate(rows)}
    arrays |= pack_texts("revisions", revisions)
    meta = {"rejected": rejected, "bad": bad, "cuts": cuts}
    return PackedIndex(arrays | pack_texts("faults", faults), meta)


def _verdicts(source: Source, workers: int, start_method: str | None) -> Iterator[Verdict]:
    """Yield each shard's verdict. Each scan is cached when it ends, so an interruption keeps it."""
    judge, paths = partial(source.scanner.verdict, framing=source.framing), source.shards.paths()
    workers = min(workers, len(paths))
    if workers < 2:
        yield from map(judge, paths)
        return
    # A worker must end with its parent, as a forked one holds the index's lock.
    pool = ProcessPoolExecutor(
        workers, multiprocessing.get_context(start_method), start_loading, (0,)
    )
    try:
        yield from pool.map(judge, paths)
    finally:
        pool.shutdown(cancel_futures=True)
