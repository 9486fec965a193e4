"""Describing a run's sources for a checkpoint, and giving each what a checkpoint has of it."""

from collections.abc import Mapping

from lit_data.loading.snapshots import Key, LiveSnapshot, SourceState, pair_sources
from lit_data.loading.state import LoaderState
from lit_data.modules.datasets import Datasets
from lit_data.plans.base import Plan
from lit_data.storage.indexes import digest

_HOW_IT_IS_LOADED = ("batch_size", "pixels_per_batch", "num_workers", "loader", "exclude")

Members = Mapping[Key, Datasets]


class SourceSnapshots:
    """Keeps each source's snapshot for as long as it holds, as making one takes time."""

    def __init__(self) -> None:
        self._kept: dict[Key, LiveSnapshot] = {}
        self._paired: tuple[object, Mapping[Key, SourceState]] = None, {}

    def present(self, members: Members, readers: Members, plan: Plan) -> list[SourceState]:
        """Describe the sources of a training plan, which are read through `readers`."""
        sources = []
        for (key, reader), own in zip(readers.items(), plan.sources, strict=True):
            records, kept = reader.records("train"), self._kept.get(key)
            basis = records, own.seed, own.batching
            if not (kept and (kept.records, kept.fresh.seed, kept.fresh.batching) == basis):
                kept = self._kept[key] = LiveSnapshot(records, own, reader.past)
            sources.append(SourceState(key, _labels_of(members[key]), kept))
        return sources

    def keep_splits(self, state: LoaderState, members: Members) -> None:
        """Have each source keep the splits that a loaded state gives it."""
        if not state.sources:  # So a source's own run leaves this to its mixture.
            return
        if self._paired[0] is not state.sources:
            self._paired = state.sources, paired(state, members)
        for key, datasets in members.items():
            stored = self._paired[1].get(key)
            datasets.keep_past(stored.snapshot.past() if stored else None)


def paired(state: LoaderState, members: Members) -> dict[Key, SourceState]:
    """Return what a state has of each source."""
    return pair_sources(state.sources, {key: _labels_of(each) for key, each in members.items()})


def _labels_of(datasets: Datasets) -> tuple[str, str]:
    """Hash the arguments that decide a source's data, and also the first alone: its path."""
    data = datasets.data
    arguments = [(name, own) for name, own in data.hparams.items() if name not in _HOW_IT_IS_LOADED]
    whole, first = (repr([type(data).__name__, each]) for each in (arguments, arguments[:1]))
    return digest(whole, 8), digest(first, 8)
