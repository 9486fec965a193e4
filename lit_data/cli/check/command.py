"""`lit-data check`: reading every record before a job does."""

import json
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from typing import IO, Any

from lit_data.checks import NonNegativeInt, PositiveInt, checked
from lit_data.cli.check.report import Cases, SplitReport
from lit_data.cli.check.worker import Inspector, tasks_for
from lit_data.cli.config import (
    add_split_and_workers,
    parse,
    prepare_for_whole_data,
    tool_parser,
    world_size_of,
)
from lit_data.cli.output import collected_warnings, counted, show, writing
from lit_data.credentials import without_secrets
from lit_data.datasets.base import RecordDataset
from lit_data.errors import LitDataError
from lit_data.family import Split
from lit_data.loading.lightning import Ranks
from lit_data.modules.base import BaseDataModule
from lit_data.modules.run import run_of
from lit_data.parallel import process_map
from lit_data.progress import progress_bar

_DESCRIPTION = """Read, transform and collate every record once. Report those that are bad,
ambiguous or filtered out, the buckets or categories, and the steps in an epoch. The exit status is
1 if there is a fault or an error."""
_REMEMBERED_MESSAGES = 10_000


def check(args: list[str]) -> None:
    """Run `lit-data check`."""
    parser = tool_parser("check", _DESCRIPTION)
    add_split_and_workers(parser)
    parser.add_argument(
        "--world_size",
        type=int,
        nargs="+",
        help="Numbers of GPUs to count steps for; by default trainer.devices x trainer.num_nodes.",
    )
    parser.add_argument("--examples", type=int, default=5, help="Cases to name for each reason.")
    parser.add_argument(
        "--out",
        type=str,
        help="A JSONL file for each fault's split, sample_id, reason and message.",
    )
    parser.add_argument("--json", action="store_true", help="Print JSON, with `ok` and `splits`.")
    options, data = parse(parser, args)
    sizes = options.world_size or [world_size_of(options.trainer)]
    prepare_for_whole_data(data, options.workers)

    reports: dict[str, SplitReport] = {}
    with writing(options.out) if options.out else nullcontext() as log:
        checker = _Checker(
            data,
            options.workers,
            [checked("world_size", size, PositiveInt) for size in sizes],
            checked("examples", options.examples, NonNegativeInt),
            log,
        )
        for split in options.split:
            if report := checker.check(split):
                reports[split] = report
                if not options.json:
                    show(*report.lines(split))
    if not reports:
        run_of(data).records(options.split[0])  # It says what is missing.
    _conclude(reports, options.json)


def _conclude(reports: dict[str, SplitReport], as_json: bool) -> None:
    faults = sum(report.fault_count for report in reports.values())
    errors = sum(report.errors.count for report in reports.values())
    records = counted(sum(report.records for report in reports.values()), "record")
    if as_json:
        splits = {split: asdict(report) for split, report in reports.items()}
        show(*json.dumps({"ok": not faults + errors, "splits": splits}, indent=2).splitlines())
    else:
        show(f"Checked {records}: {counted(faults, 'fault')}, {counted(errors, 'error')}.")
    if faults + errors:
        sys.exit(1)


class _Checker:
    """Counts every case, but keeps only a few, so memory does not grow with the data."""

    def __init__(
        self,
        data: BaseDataModule[Any],
        workers: int,
        world_sizes: Sequence[int],
        examples: int,
        log: IO[str] | None,
    ) -> None:
        self.data, self.workers, self.world_sizes = data, workers, world_sizes
        self.examples, self.log = examples, log
        self.run, self.configured = run_of(data), data.loader
        for each in (self.run, *self.run.sources.values()):  # A run would stop where this goes on.
            each.data.loader = replace(each.data.loader, on_error="skip", max_bad_fraction=1.0)
            if each.data.loader.fetch == "auto":  # One node reads all of each tar, in order.
                each.data.loader = replace(each.data.loader, fetch="shards")

    def check(self, split: Split) -> SplitReport | None:
        self.noted: set[str] = set()
        with collected_warnings() as warnings:
            if (records := self.data.dataset(split)) is None:
                return None
            report = self._describe(split, records)
            self._count_steps(split, report, warnings)
        faults = [case for cases in report.faults.values() for case in cases.examples]
        self._note(report.warnings, [w for w in warnings if not any(case in w for case in faults)])
        if report.records:
            self._read(split, report)
        return report

    def _describe(self, split: Split, records: RecordDataset) -> SplitReport:
        report = SplitReport.of(records, self.run.batch_size(split))
        for reason, case in records.faults():
            self._add_fault(split, report, reason, case)
        for reason, cases in report.faults.items():
            cases.count = report.left_out.pop(reason, cases.count)
        return report

    def _count_steps(self, split: Split, report: SplitReport, warnings: list[str]) -> None:
        for size in self.world_sizes:
            try:
                sampler = self.run.for_ranks(Ranks(0, size)).sampler(split)
                report.steps[size] = len(sampler)
                warnings += sampler.warnings()
            except LitDataError as error:
                report.steps[size] = None
                self._note(report.errors, [str(error)])

    def _read(self, split: Split, report: SplitReport) -> None:
        data, records = self.data, self.run.records(split)
        tasks = tasks_for(records.groups(), self.run.batch_sizes(split))
        as_bytes = replace(data.loader, uint8=True)  # Normalising would find no fault.
        inspector = Inspector(self.run.batch_dataset(split, as_bytes))
        start_method, timeout = data.loader.multiprocessing_context, data.loader.timeout
        results, bad = process_map(inspector, tasks, self.workers, start_method, timeout=timeout), 0
        with progress_bar(f"Checking {split}", "records", total=len(records)) as bar:
            for findings in results:
                for sample_id, error in findings.skips:
                    self._add_fault(split, report, error.reason, str(error), sample_id)
                for ambiguity in findings.ambiguities:
                    self._add(
                        report.ambiguous.setdefault(ambiguity.reason, Cases()), ambiguity.source
                    )
                    report.advice[ambiguity.reason] = ambiguity.advice
                for sample_id, message in findings.errors:
                    self._add(report.errors, message)
                    self._write(split, "error", message, sample_id)
                self._note(report.warnings, findings.warnings)
                bad += len(findings.skips)
                bar.set_postfix_str(f"{bad:,} bad", refresh=False)
                bar.update(findings.read)
        self._apply_policy(report, bad)

    def _apply_policy(self, report: SplitReport, bad: int) -> None:
        """Say whether the faults would stop a run with the options as they were given."""
        limit = self.configured.max_bad_fraction
        if report.faults and self.configured.on_error == "raise":
            self._add(report.errors, "`on_error` is raise, so the first fault stops a run.")
        elif bad > limit * report.records:
            share = f"{bad / report.records:.1%} of the records are bad"
            self._add(report.errors, f"{share}, more than `max_bad_fraction` ({limit}).")

    def _add_fault(
        self, split: Split, report: SplitReport, reason: str, case: str, sample_id: str = ""
    ) -> None:
        named = case if sample_id in case else f"{sample_id}: {case}"
        self._add(report.faults.setdefault(reason, Cases()), named)
        self._write(split, reason, case, sample_id or None)

    def _add(self, cases: Cases, case: str) -> None:
        cases.count += 1
        if len(cases.examples) < self.examples and case not in cases.examples:
            cases.examples.append(case)

    def _note(self, cases: Cases, messages: Sequence[str]) -> None:
        """Add messages that count once, however often they come."""
        for message in messages:
            if message not in self.noted:
                self._add(cases, message)
            if len(self.noted) < _REMEMBERED_MESSAGES:
                self.noted.add(message)

    def _write(self, split: Split, reason: str, message: str, sample_id: str | None) -> None:
        if self.log:
            row = {"split": split, "sample_id": sample_id, "reason": reason, "message": message}
            print(without_secrets(json.dumps(row)), file=self.log)
