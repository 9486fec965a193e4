"""What `summary()` returns."""

from dataclasses import dataclass
from typing import Any, Self

from lit_data.credentials import without_secrets
from lit_data.datasets.base import RecordDataset
from lit_data.errors import printable


@dataclass(frozen=True)
class SplitContents:
    """What one split of a DataModule holds.

    Attributes:
        records: How many records it has.
        groups: The records in each bucket or category.
        left_out: Entries of the files that are not used, by reason.
        notes: Other facts, such as a folder that was found by searching.
        batch_size: Samples in the largest batch, on each rank.
        batch_sizes: The same for each of the `groups`.
    """

    records: int
    groups: dict[str, int]
    left_out: dict[str, int]
    notes: dict[str, str]
    batch_size: int
    batch_sizes: dict[str, int]

    @classmethod
    def of(cls, records: RecordDataset, batch_size: int, **more: Any) -> Self:
        """Describe a dataset, given the fields that a subclass adds."""
        groups = {name: len(group) for name, group in records.groups().items()}
        left_out = {
            without_secrets(reason): count for reason, count in records.left_out.items() if count
        }
        notes = {name: without_secrets(str(note)) for name, note in records.notes.items()}
        sizes = {
            n: size for n, size in records.group_batch_sizes(batch_size).items() if n in groups
        }
        largest = max(sizes.values(), default=batch_size)
        return cls(len(records), groups, left_out, notes, largest, sizes, **more)


@dataclass(frozen=True)
class SplitSummary(SplitContents):
    """A split's contents, and the `steps` that each rank takes in an epoch."""

    steps: int

    def __str__(self) -> str:
        lines = [f"{self.records:,} records, {self.steps:,} steps at batch size {self.batch_size}"]
        if list(self.groups) != ["all"]:
            differ = len(set(self.batch_sizes.values())) > 1
            lines += [
                f"  {name}: {count:,}" + f", in batches of {self.batch_sizes.get(name)}" * differ
                for name, count in self.groups.items()
            ]
        lines += [f"  left out, {reason}: {count:,}" for reason, count in self.left_out.items()]
        lines += [f"  {name}: {note}" for name, note in self.notes.items()]
        return "\n".join(map(printable, lines))


class Summary(dict[str, SplitSummary]):
    """A `SplitSummary` for each split that a DataModule has. It prints as a short report."""

    def __repr__(self) -> str:
        return "\n".join(f"{name}: {split}" for name, split in self.items())
