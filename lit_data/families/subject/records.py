"""A split's shards, and the numbering of their samples: all at once, or shard by shard."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from typing_extensions import override

from lit_data.datasets.bad_samples import log_skip, logger, refuse_if_strict, require_few_bad
from lit_data.datasets.report import IndexReport
from lit_data.datasets.sharded import Window
from lit_data.errors import LitDataError, printable, warn
from lit_data.families.subject.scan import BadSample, Scanner, ScanResult, SelectedSample
from lit_data.options import LoaderOptions
from lit_data.plans.base import Plan
from lit_data.plans.seeding import Permutation
from lit_data.plans.shard_groups import ShardGroups
from lit_data.plans.streaming import StreamingPlan, shards_to_try
from lit_data.plans.windows import FullShufflePlan, WindowPlan
from lit_data.storage.files import changed_during_run, is_pipe, is_remote
from lit_data.storage.shard_lists import Shards, is_gzipped, short_names

_REMEMBERED_RESULTS = 1024


class SubjectRecords(ABC):
    """Numbers a split's samples.

    Attributes:
        left_out: The samples that are not used, by reason.
        bad: Those of them that could not be read, by reason.
        notes: Other facts for the summary.
    """

    def __init__(self, scanner: Scanner) -> None:
        self.scanner, self.shards = scanner, scanner.shards
        self.left_out: dict[str, int] = {}
        self.bad = Counter[str]()
        self.notes = {"shards": f"{len(self.shards):,}"}
        if not scanner.storage.index_dir and is_remote(self.shards.path(0)):
            scanner.storage.cluster.note_unshared_shards()

    @abstractmethod
    def __len__(self) -> int:
        """Count the records."""

    @abstractmethod
    def locate(self, record: int) -> tuple[int, SelectedSample | BadSample]:
        """Return a record's shard, and what the scan found."""

    @abstractmethod
    def plan(self, batch_size: int, seed: int, window: Window) -> Plan:
        """Return the training plan."""

    def faults(self) -> Iterator[tuple[str, str]]:
        """Yield a reason and a description for each bad sample and cut shard known at setup."""
        return iter(())


class IndexedRecords(SubjectRecords):
    """Exactly the accepted samples, each once a pass. Bad ones are named and left out at setup."""

    def __init__(self, scanner: Scanner, workers: int, options: LoaderOptions) -> None:
        super().__init__(scanner)
        self.index = scanner.index(workers, options.multiprocessing_context)
        self.report = report = IndexReport.unpack(self.index)
        self.left_out, self.bad = _left_out(report), report.bad
        if cuts := self.index.meta["cuts"]:
            more = f", and {len(cuts) - 1} more shards are" if len(cuts) > 1 else ""
            self.notes["cut"] = f"{cuts[0]}{more}"
            for cut in cuts:
                _warn_of_cut(cut)
        if self.bad:
            _name_bad_samples(report, options)
            _, first = next(report.cases())
            self.notes["first bad sample"] = f"{first}. The log names them all"
            if self.bad.total() == (total := len(self) + report.left_out.total()):
                raise LitDataError(
                    f"All {total} samples are bad: {dict(self.bad)}. One is {first}."
                )
            require_few_bad(self.bad, total, first, options.max_bad_fraction)

    def __len__(self) -> int:
        return len(self.index["rows"])

    @override
    def locate(self, record: int) -> tuple[int, SelectedSample]:
        shard = int(self.index["starts"].searchsorted(record, side="right")) - 1
        if self.scanner.revision(shard) != self.index.string("revisions", shard):
            raise changed_during_run(self.shards.path(shard))
        return shard, self.scanner.selected(shard, int(self.index["rows"][record]))

    @override
    def plan(self, batch_size: int, seed: int, window: Window) -> Plan:
        if window == "all":
            if not any(is_pipe(tar) or is_gzipped(tar) for tar in self.shards.paths()):
                return FullShufflePlan(ShardGroups.of_counts([len(self)]), batch_size, seed, False)
            window = None  # Such tars are read whole, so keep to the default window.
        groups = ShardGroups.of_counts(np.diff(self.index["starts"]))
        return WindowPlan(groups, batch_size, seed, window=window)

    @override
    def faults(self) -> Iterator[tuple[str, str]]:
        yield from ((_as_bad(reason), case) for reason, case in self.report.cases())
        yield from (("cut shards", cut) for cut in self.index.meta["cuts"])


class StreamedRecords(SubjectRecords):
    """Scans a shard when it is first read. Its bad samples stay records, for the loader to count.

    A pass takes `samples_per_shard` from each shard; by default as many as the seed's first shard
    accepts. A shard that has fewer records repeats them.
    """

    def __init__(
        self, scanner: Scanner, samples_per_shard: int | None, seed: int, options: LoaderOptions
    ) -> None:
        super().__init__(scanner)
        self.options = options
        self._results: dict[int, ScanResult] = {}
        self.notes["streaming"] = "the records are an estimate, and a pass drops or repeats some"
        if samples_per_shard is None:
            shard, _ = self.open_first(shards_to_try(len(self.shards), seed))
            result = self._result(shard)
            samples_per_shard = len(result.rows)
            self.left_out = _left_out(result.add_to(IndexReport()))
            self.notes["left out"] = f"counted in {self.shards.name(shard)} alone"
        self.samples_per_shard = samples_per_shard

    def __len__(self) -> int:
        return len(self.shards) * self.samples_per_shard

    @override
    def locate(self, record: int) -> tuple[int, SelectedSample | BadSample]:
        row, shard = divmod(record, len(self.shards))
        shard, count = self.open_first([shard])
        rows, _, bad, _ = self._result(shard)
        if (row := row % count) >= len(rows):
            return shard, bad[row - len(rows)]
        return shard, self.scanner.selected(shard, rows[row])

    @override
    def plan(self, batch_size: int, seed: int, window: Window) -> Plan:
        shards, per_visit = len(self.shards), self.samples_per_shard
        width = shards if window == "all" else window
        return StreamingPlan(shards, per_visit, self.open_first, batch_size, seed, width)

    def open_first(self, shards: Sequence[int]) -> tuple[int, int]:
        """Return the first of some shards that accepts a sample, and how many records it has."""
        for shard in shards:
            if (result := self._result(shard)).rows:
                return shard, len(result.rows) + len(result.bad)
        report = IndexReport()
        for shard in shards:
            self._result(shard).add_to(report)
        raise LitDataError(
            f"No sample is accepted in {len(shards)} shards in a row, such as "
            f"{self.shards.name(shards[0])}. Left out: {_left_out(report)}. "
            "Check the files and `filter`."
        )

    def _result(self, shard: int) -> ScanResult:
        if (result := self._results.get(shard)) is None:
            result = self.scanner.result(shard)
            if result.cut:
                _warn_of_cut(result.cut)
            if not result.rows:  # It has no records, so the loader never meets its bad samples.
                report, name = result.add_to(IndexReport()), printable(self.shards.name(shard))
                _name_bad_samples(report, self.options)
                logger.warning(
                    "Skipped shard %s, which accepts nothing: %s", name, _left_out(report)
                )
            if len(self._results) >= _REMEMBERED_RESULTS:
                self._results.clear()
            self._results[shard] = result
        return result


def _as_bad(reason: str) -> str:
    return f"bad sample ({reason})"


def _left_out(report: IndexReport) -> dict[str, int]:
    """Return the counts for `summary()`, which tell bad samples from rejected ones."""
    bad = Counter({_as_bad(reason): count for reason, count in report.bad.items()})
    return dict((report.left_out - report.bad + bad).most_common())


def _name_bad_samples(report: IndexReport, options: LoaderOptions) -> None:
    """Log every bad sample, or raise for the first if `on_error` says so."""
    for _, case in report.cases():
        refuse_if_strict(options, [case])
        log_skip(case)


def _warn_of_cut(description: str) -> None:
    warn(f"{description}. The whole samples before that are used. Copy or download it again.")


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
