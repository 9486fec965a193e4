"""What indexing left out of a split, and which of that is a fault in the files."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from lit_data.arrays import Array
from lit_data.credentials import without_secrets
from lit_data.datasets.bad_samples import log_skip, refuse_if_strict, require_few_bad
from lit_data.errors import BadSampleError
from lit_data.options import LoaderOptions
from lit_data.storage.packed import PackedIndex, pack_strings


class IndexReport:
    """Counts the entries that indexing does not use, and names those that are broken.

    Fill one while indexing, store it with `pack`, and get it back from the cache with `unpack`.
    An unpacked report leaves its cases in the index, so it is cheap to send to workers.

    Attributes:
        left_out: How many entries are not used, by reason. It includes the broken ones.
        bad: How many are broken, by reason.
        first_cases: For each of those reasons, where it first showed.
    """

    def __init__(self) -> None:
        self.left_out, self.bad = Counter[str](), Counter[str]()
        self.first_cases: dict[str, str] = {}
        self._cases: list[tuple[str, str]] = []
        self._index: PackedIndex | None = None

    def add_error(self, error: BadSampleError) -> None:
        """Count one broken entry, and keep its description for `cases`."""
        self.add_faults(error.reason, str(error))
        self._cases.append((error.reason, str(error)))

    def add_faults(self, reason: str, example: str, count: int = 1) -> None:
        """Count some broken entries. Only the first example of each reason is kept."""
        self.left_out[reason] += count
        self.bad[reason] += count
        if reason not in self.first_cases:
            self.first_cases[reason] = without_secrets(example)

    def cases(self) -> Iterator[tuple[str, str]]:
        """Yield a reason and a description for each broken entry that was named."""
        named = self._cases
        if index := self._index:
            stored = zip(index.strings("fault_reasons"), index.strings("fault_cases"), strict=True)
            named = [*stored, *named]
        reasons = {reason for reason, _ in named}
        yield from (first for first in self.first_cases.items() if first[0] not in reasons)
        yield from named

    def pack(
        self,
        arrays: Mapping[str, Array],
        meta: Mapping[str, Any],
        make: Callable[[dict[str, Array], dict[str, Any]], PackedIndex] = PackedIndex,
    ) -> PackedIndex:
        """Have `make` build an index of the caller's arrays and JSON values, and this report."""
        own = pack_strings("fault_reasons", (reason for reason, _ in self._cases))
        own |= pack_strings("fault_cases", (case for _, case in self._cases))
        counts = {"left_out": self.left_out, "bad": self.bad, "first_cases": self.first_cases}
        return make({**arrays, **own}, {**meta, **counts})

    @classmethod
    def unpack(cls, index: PackedIndex) -> Self:
        """Return the report that `pack` stored in an index."""
        report = cls()
        report.left_out.update(index.meta["left_out"])
        report.bad.update(index.meta["bad"])
        report.first_cases.update(index.meta["first_cases"])
        report._index = index
        return report

    def enforce(self, options: LoaderOptions, used: int) -> None:
        """Treat the broken entries as bad samples at setup, beside `used` sound ones.

        Raises:
            LitDataError: If `on_error` or `max_bad_fraction` forbids them. Otherwise the first
                case of each reason is logged.
        """
        bad, first = self.bad, next(iter(self.first_cases.values()), None)
        refuse_if_strict(options, self.first_cases.values())
        require_few_bad(bad, used + self.left_out.total(), first, options.max_bad_fraction)
        for reason, case in self.first_cases.items():
            log_skip(f"{case}, and {bad[reason] - 1:,} more like it" if bad[reason] > 1 else case)
