"""A DataModule's sources: one for training, and another or a share of it for evaluation."""

import os
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lit_data.checks import optional_count, require_number
from lit_data.datasets.bad_samples import log_skip, refuse_if_strict, require_few_bad
from lit_data.datasets.sharded import Window
from lit_data.errors import LitDataError, warn
from lit_data.features.listed import Inventory, Listing
from lit_data.options import LoaderOptions
from lit_data.sources.base import Source
from lit_data.sources.finding import find_source
from lit_data.sources.folder import FolderSource
from lit_data.sources.indexing import index_source, share_offsets
from lit_data.sources.inventory import inventory_of
from lit_data.sources.options import SourceOptions
from lit_data.sources.selection import Share
from lit_data.sources.unused import unused_files
from lit_data.storage.files import Storage, changed_during_run, is_pipe, resolve
from lit_data.storage.folders import Tree
from lit_data.storage.locations import folder_and_parents
from lit_data.storage.shard_lists import short_names

Paths = str | Path | Sequence[str | Path]
"""A path, folder, glob, brace range or URL, or a list of them."""


class SourceSplits:
    """Finds and indexes each source on first use.

    Attributes:
        patterns: What was given for training (True) and for evaluation, in absolute form.
    """

    def __init__(
        self, data: Paths, val_data: Paths | None, val_fraction: float, options: SourceOptions
    ) -> None:
        self.patterns = {True: _resolved(data), False: _resolved(val_data) if val_data else ()}
        self.fraction = require_number("val_fraction", val_fraction, least=0, most=1)
        self.options = options
        self._opened: dict[tuple[str, ...], Source] = {}
        if self.fraction and val_data:
            raise LitDataError("Give `val_data` or `val_fraction`, not both.")

    def open(
        self, training: bool, storage: Storage, workers: int, loader: LoaderOptions
    ) -> tuple[Source, Share] | None:
        """Return a split's source and its share of that, or None if it has none."""
        if not (patterns := self._patterns_of(training)):
            return None
        if patterns not in self._opened or self._opened[patterns].storage != storage:
            source, trees = self.find(storage, patterns)
            index_source(source, workers, loader)
            _report(source, loader)
            source.unused = unused_files(source, trees)
            share_offsets(source, workers, loader)
            self._opened[patterns] = source
            if len(self._opened) == 2:
                _warn_of_overlap(*(self._opened[self.patterns[side]] for side in (True, False)))
        source = self._opened[patterns]
        share = Share(self.fraction, bool(self.fraction) and not training)
        if share.is_held_out and not share.holds(source).any():
            raise LitDataError(
                f"`val_fraction` of {self.fraction} takes none of {len(source):,} rows. Raise it."
            )
        return source, share

    def find(self, storage: Storage, patterns: Sequence[str]) -> tuple[Source, list[Tree]]:
        """Do as `find_source` does, with these options."""
        return find_source(storage, patterns, self.options, self.patterns[False])

    def listing(
        self, training: bool, storage: Storage, window: Window, sync_buckets: bool
    ) -> Listing | None:
        """Describe a split's data without opening it, or return None if it has none."""
        if not (patterns := self._patterns_of(training)):
            return None
        selection = {
            "filters": repr(self.options.filters),
            "columns": self.options.columns,
            "val_fraction": self.fraction,
            "shard_window": window,
        }
        inventory = partial(self._inventory_at, storage, patterns)
        return Listing([short_names([p])[0] for p in patterns], selection, inventory, sync_buckets)

    @property
    def skipped(self) -> Counter[str]:
        """The bad samples that indexing has left out, by reason."""
        return sum((Counter(source.bad) for source in self._opened.values()), Counter())

    def _inventory_at(self, storage: Storage, patterns: tuple[str, ...]) -> Inventory:
        source, _ = self.find(storage, patterns)
        opened = self._opened.get(patterns)
        if opened and list(opened.packed.strings("revisions")) != source.revisions():
            raise changed_during_run(str(opened))
        return inventory_of(source)

    def _patterns_of(self, training: bool) -> tuple[str, ...]:
        return self.patterns[training or bool(self.fraction)]


def as_window(shard_window: Any) -> Window:
    """Check a `shard_window`."""
    return "all" if shard_window == "all" else optional_count("shard_window", shard_window)


def _resolved(paths: Paths) -> tuple[str, ...]:
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths or ())
    if not given or "" in given:
        raise LitDataError("The data is empty. Give a path, folder, glob or URL, or a list.")
    return tuple(text if is_pipe(text := os.fspath(each)) else resolve(each) for each in given)


def _warn_of_overlap(train: Source, val: Source) -> None:
    whole = set(train.paths).difference(train.chosen if isinstance(train, FolderSource) else ())
    if shared := [path for path in val.paths if whole & {path, *folder_and_parents(path)}]:
        warn(
            f"{shared[0]} is validation data, but is trained on too. Narrow the training data down."
        )


def _report(source: Source, loader: LoaderOptions) -> None:
    """Treat the faults that indexing found as bad samples, now and not days into the run."""
    bad, faults = source.bad, source.faults
    refuse_if_strict(loader, faults.values())
    example = next(iter(faults.values()), None)
    require_few_bad(
        bad, len(source) + sum(source.left_out.values()), example, loader.max_bad_fraction
    )
    for reason, case in faults.items():
        log_skip(f"{case}, and {bad[reason] - 1:,} more like it" if bad[reason] > 1 else case)
    for name, kind in source.packed.meta["kinds"].items():
        if kind == "unclear":
            warn(
                f"The column {name!r} of {source} is kept as text, as it has numbers such as "
                "1,024. Save it without thousands separators to get a tensor."
            )
    if (column := source.packed.meta["weight_column"]) and "weight" not in source.options.columns:
        warn(
            f"The column {column!r} is taken to say how often each row comes up in a pass. Confirm "
            f'that with `columns={{"weight": "{column}"}}`, or ignore it with None.'
        )
