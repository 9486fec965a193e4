"""Which samples a split has: all of them from one scan, or shard by shard as they are reached."""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np

from lit_data.datasets.bad_samples import log_skip, logger, refuse_if_strict, require_few_bad
from lit_data.datasets.sharded import Window
from lit_data.errors import LitDataError, printable, warn
from lit_data.families.subject.framing import SubjectFraming
from lit_data.families.subject.scan import Fault, Scanner, Selected, Verdict
from lit_data.loading.jobs import run_jobs
from lit_data.loading.workers import in_parallel
from lit_data.options import LoaderOptions
from lit_data.plans.base import Plan
from lit_data.plans.shard_groups import ShardGroups
from lit_data.plans.streaming import StreamingPlan, shards_to_try
from lit_data.plans.windows import FullShufflePlan, WindowPlan
from lit_data.progress import progress_bar
from lit_data.storage.files import changed_during_run, is_pipe, is_remote
from lit_data.storage.index_dir import has_index, shared_index
from lit_data.storage.packed import PackedIndex, pack_strings, starts_of
from lit_data.storage.shard_lists import Shards, is_gzipped

_KIND = "subject-rows"
_REMEMBERED_VERDICTS = 1024


@dataclass(frozen=True)
class ShardSet:
    """A split's shards, and what decides which of their samples are accepted."""

    shards: Shards
    scanner: Scanner
    framing: SubjectFraming

    def is_indexed(self) -> bool:
        """Tell, without reading a shard, whether a scan of them all was once finished."""
        return has_index(self.scanner.storage, _KIND, self.shards.paths(), self._cache_key())

    def index(self, workers: int, options: LoaderOptions) -> PackedIndex:
        """Return the accepted `rows` of all scans, each shard's `starts`, and what was left out."""
        storage, paths = self.scanner.storage, self.shards.paths()

        def scan(share: slice) -> None:
            if storage.index_dir:  # Else `_index_all` scans as it goes.
                jobs = [partial(self.scanner.prepare, path) for path in paths]
                run_jobs("Scanning", jobs, workers, options, share)

        build = partial(self._index_all, workers, options)
        return shared_index(storage, _KIND, paths, build, self._cache_key(), parts=scan)

    def describe_cut(self, shard: int, cut: str) -> str:
        """Name a shard that is cut, and say where."""
        return f"{self.shards.name(shard)} is incomplete: {cut}"

    def _cache_key(self) -> list[object]:
        return [*self.scanner.cache_key, self.framing.side, self.framing.center_crop]

    def _index_all(self, workers: int, options: LoaderOptions) -> PackedIndex:
        """Scan every shard. Each scan is cached when it ends, so an interruption keeps it."""
        paths, judge = self.shards.paths(), partial(self.scanner.verdict, framing=self.framing)
        revisions = list(map(self.scanner.tars.revision, paths))
        workers = min(workers, len(paths))
        verdicts = in_parallel(judge, paths, workers if workers > 1 else 0, options)
        rows, rejected, bad = [], Counter[str](), Counter[str]()
        faults, cuts = list[str](), []
        with closing(verdicts), progress_bar("Scanning", "shards", verdicts, len(paths)) as bar:
            for shard, verdict in enumerate(bar):
                rows.append(np.array(verdict.rows, np.int32))
                rejected += verdict.rejected
                bad += verdict.bad
                faults += map(json.dumps, verdict.faults)
                if verdict.cut:
                    cuts.append(self.describe_cut(shard, verdict.cut))
        arrays = {"starts": starts_of(map(len, rows)), "rows": np.concatenate(rows)}
        arrays |= pack_strings("revisions", revisions) | pack_strings("faults", faults)
        return PackedIndex(arrays, {"rejected": rejected, "bad": bad, "cuts": cuts})


class SubjectRecords(ABC):
    """Numbers a split's samples.

    Attributes:
        left_out: The samples that are not used, by reason.
        bad: Those of them that are bad, not rejected, by reason.
        notes: Other facts for the summary.
    """

    def __init__(self, shard_set: ShardSet) -> None:
        self.shard_set = shard_set
        self.left_out: dict[str, int] = {}
        self.bad: dict[str, int] = {}
        self.notes = {"shards": f"{len(shard_set.shards):,}"}
        storage = shard_set.scanner.storage
        if not storage.index_dir and is_remote(shard_set.shards.path(0)):
            storage.cluster.note_unshared_shards()

    @abstractmethod
    def __len__(self) -> int:
        """Count the records."""

    @abstractmethod
    def locate(self, record: int) -> tuple[int, Selected | Fault]:
        """Return a record's shard, and what the scan found."""

    @abstractmethod
    def plan(self, batch_size: int, seed: int, window: Window) -> Plan:
        """Return the training plan."""

    def faults(self) -> Iterator[tuple[str, str]]:
        """Yield a reason and a description for each fault that is known before reading."""
        return iter(())


class IndexedRecords(SubjectRecords):
    """Exactly the accepted samples. Bad ones are named, counted and left out from the start."""

    def __init__(self, shard_set: ShardSet, workers: int, options: LoaderOptions) -> None:
        super().__init__(shard_set)
        self.index = shard_set.index(workers, options)
        self.bad = self.index.meta["bad"]
        self.left_out = _left_out(self.index.meta["rejected"], self.bad)
        if cuts := self.index.meta["cuts"]:
            more = f", and {len(cuts) - 1} more shards are" if len(cuts) > 1 else ""
            self.notes["cut"] = f"{cuts[0]}{more}"
            for cut in cuts:
                _warn_of_cut(cut)
        self._report_faults(options)

    def __len__(self) -> int:
        return len(self.index["rows"])

    def locate(self, record: int) -> tuple[int, Selected]:
        """Return a record's shard, and what the scan found."""
        shard = int(self.index["starts"].searchsorted(record, side="right")) - 1
        path, row = self.shard_set.shards.path(shard), int(self.index["rows"][record])
        if self.shard_set.scanner.tars.revision(path) != self.index.string("revisions", shard):
            raise changed_during_run(path)
        return shard, self.shard_set.scanner.selected(path, row)

    def plan(self, batch_size: int, seed: int, window: Window) -> Plan:
        """Return a plan that gives each record once a pass, mixing a window of shards."""
        if window == "all" and not any(map(_is_read_whole, self.shard_set.shards.paths())):
            return FullShufflePlan(ShardGroups.of_counts([len(self)]), batch_size, seed, False)
        shard_groups = ShardGroups.of_counts(np.diff(self.index["starts"]))
        return WindowPlan(
            shard_groups, batch_size, seed, window=None if window == "all" else window
        )

    def faults(self) -> Iterator[tuple[str, str]]:
        """Yield a reason and a description for each bad sample and each cut shard."""
        for fault in map(_unpack_fault, self.index.strings("faults")):
            yield f"bad sample ({fault.reason})", str(fault.error())  # The key in `left_out`.
        for cut in self.index.meta["cuts"]:
            yield "cut shards", cut

    def _report_faults(self, options: LoaderOptions) -> None:
        if not self.bad:
            return
        _name_faults(map(_unpack_fault, self.index.strings("faults")), options)
        first = _unpack_fault(self.index.string("faults", 0)).error()
        self.notes["first bad sample"] = f"{first}. The log names them all"
        bad, total = sum(self.bad.values()), len(self) + sum(self.left_out.values())
        if bad == total:
            raise LitDataError(f"All {total} samples are bad: {self.bad}. One is {first}.")
        require_few_bad(self.bad, total, first, options.max_bad_fraction)


class StreamedRecords(SubjectRecords):
    """Scans a shard when it is first read. Its bad samples stay records, for the loader to count.

    A visit takes `samples_per_shard`; by default as many as the seed's first shard accepts.
    """

    def __init__(
        self, shard_set: ShardSet, samples_per_shard: int | None, seed: int, options: LoaderOptions
    ) -> None:
        super().__init__(shard_set)
        self.options = options
        self._verdicts: dict[int, Verdict] = {}
        self.notes["streaming"] = "the records are an estimate, and a pass drops or repeats some"
        if samples_per_shard is None:
            shard, _ = self.open_first(shards_to_try(len(shard_set.shards), seed))
            verdict = self._verdict(shard)
            samples_per_shard = len(verdict.rows)
            self.left_out = _left_out(verdict.rejected, verdict.bad)
            self.notes["left out"] = f"counted in {shard_set.shards.name(shard)} alone"
        self.samples_per_shard = samples_per_shard

    def __len__(self) -> int:
        return len(self.shard_set.shards) * self.samples_per_shard

    def locate(self, record: int) -> tuple[int, Selected | Fault]:
        """Return a record's shard, and what the scan found. Rows past its last start over."""
        row, shard = divmod(record, len(self.shard_set.shards))
        shard, count = self.open_first([shard])
        rows, _, faults, _ = self._verdict(shard)
        if (row := row % count) >= len(rows):
            return shard, faults[row - len(rows)]
        return shard, self.shard_set.scanner.selected(self.shard_set.shards.path(shard), rows[row])

    def plan(self, batch_size: int, seed: int, window: Window) -> Plan:
        """Return a plan that takes the same number of batches from each shard."""
        shards, per_visit = len(self.shard_set.shards), self.samples_per_shard
        width = shards if window == "all" else window
        return StreamingPlan(shards, per_visit, self.open_first, batch_size, seed, width)

    def open_first(self, shards: Sequence[int]) -> tuple[int, int]:
        """Return the first of some shards that accepts a sample, and how many records it has."""
        left_out: Counter[str] = Counter()
        for shard in shards:
            verdict = self._verdict(shard)
            if verdict.rows:
                return shard, len(verdict.rows) + len(verdict.faults)
            left_out.update(_left_out(verdict.rejected, verdict.bad))
        raise LitDataError(
            f"No sample is accepted in {len(shards)} shards in a row, such as "
            f"{self.shard_set.shards.name(shards[0])}. Left out: {dict(left_out)}. "
            "Check the files and `filter`."
        )

    def _verdict(self, shard: int) -> Verdict:
        if (verdict := self._verdicts.get(shard)) is None:
            shard_set = self.shard_set
            verdict = shard_set.scanner.verdict(shard_set.shards.path(shard), shard_set.framing)
            if verdict.cut:
                _warn_of_cut(shard_set.describe_cut(shard, verdict.cut))
            if not verdict.rows:  # It has no records, so the loader never meets its bad samples.
                _name_faults(verdict.faults, self.options)
                left_out = _left_out(verdict.rejected, verdict.bad)
                name = printable(shard_set.shards.name(shard))
                logger.warning("Skipped shard %s, which accepts nothing: %s", name, left_out)
            if len(self._verdicts) >= _REMEMBERED_VERDICTS:
                self._verdicts.clear()
            self._verdicts[shard] = verdict
        return verdict


def _is_read_whole(tar: str) -> bool:
    return is_pipe(tar) or is_gzipped(tar)


def _left_out(rejected: dict[str, int], bad: dict[str, int]) -> dict[str, int]:
    counts = Counter(rejected) + Counter({f"bad sample ({why})": n for why, n in bad.items()})
    return dict(counts.most_common())


def _unpack_fault(text: str) -> Fault:
    return Fault(*json.loads(text))


def _name_faults(faults: Iterable[Fault], options: LoaderOptions) -> None:
    for fault in faults:
        refuse_if_strict(options, [fault.error()])
        log_skip(fault.error())


def _warn_of_cut(description: str) -> None:
    message = f"{description}. The whole samples before that are used. Copy or download it again."
    warn(message)
