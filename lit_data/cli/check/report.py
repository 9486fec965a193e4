"""What `lit-data check` reports. Its JSON is these classes' fields."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from lit_data.cli.output import counted
from lit_data.modules.summary import SplitContents


@dataclass
class Cases:
    """How often a fault occurs, and where it does first."""

    count: int = 0
    examples: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class SplitReport(SplitContents):
    """One split. Each record is read, and `left_out` keeps only what is no fault.

    Attributes:
        steps: Steps in an epoch, by the number of ranks. None if that many cannot run.
        faults: Bad samples and faulty entries, by reason. A run skips them.
        errors: What would stop a run, and for how many records.
        warnings: What a run would warn of.
        ambiguous: Records with a file that loads, but may be meant otherwise, by reason.
        advice: For each of those reasons, how such files are read and what settles it.
    """

    steps: dict[int, int | None] = field(default_factory=dict)
    faults: dict[str, Cases] = field(default_factory=dict)
    errors: Cases = field(default_factory=Cases)
    warnings: Cases = field(default_factory=Cases)
    ambiguous: dict[str, Cases] = field(default_factory=dict)
    advice: dict[str, str] = field(default_factory=dict)

    @property
    def fault_count(self) -> int:
        """How many bad samples and faulty entries there are."""
        return sum(cases.count for cases in self.faults.values())

    def lines(self, split: str) -> list[str]:
        """Return the report for people to read."""
        title = f"{split}: {counted(self.records, 'record')}, batch size {self.batch_size}"
        return [title, *(f"  {line}" for line in self._details())]

    def _details(self) -> Iterator[str]:
        for ranks, steps in self.steps.items():
            shown = "none" if steps is None else f"{steps:,}"
            yield f"steps in an epoch on {counted(ranks, 'GPU')}: {shown}"
        yield from (f"{name}: {note}" for name, note in self.notes.items())
        if list(self.groups) != ["all"]:
            yield from _counts("buckets or categories", self.groups)
        yield from _counts("left out", self.left_out)
        yield from _cases("warnings", self.warnings)
        for reason, cases in self.ambiguous.items():
            yield from _cases(f"ambiguous, {reason}", cases)
            yield f"  {self.advice[reason]}"
        for reason, cases in self.faults.items():
            yield from _cases(f"FAULT, {reason}", cases)
        yield from _cases("ERRORS that would stop a run", self.errors)


def _counts(title: str, counts: dict[str, int]) -> Iterator[str]:
    if counts:
        yield f"{title}:"
        width = len(f"{max(counts.values()):,}")
        yield from (f"  {count:{width},}  {name}" for name, count in counts.items())


def _cases(title: str, cases: Cases) -> Iterator[str]:
    if cases.count:
        yield f"{title}: {cases.count:,}"
        yield from (f"  {example}" for example in cases.examples)
