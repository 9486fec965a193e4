"""Describing a run's sources for a checkpoint, and giving each what a checkpoint has of it."""

from collections.abc import Mapping

from lit_data.datasets.held_out import Past, merged
from lit_data.loading.snapshots import Key, LiveExcluded, LiveSnapshot, SourceState, pair_sources
from lit_data.loading.state import LoaderState
from lit_data.modules.datasets import Datasets
from lit_data.modules.exclusions import Exclusions
from lit_data.plans.base import Plan
from lit_data.storage.indexes import digest

_HOW_IT_IS_LOADED = ("batch_size", "pixels_per_batch", "num_workers", "loader", "exclude")
_LABELLED_PATHS = 16

Members = Mapping[Key, Datasets]


class SourceSnapshots:
    """Keeps each source's snapshot for as long as it holds, as making one takes time."""

    def __init__(self) -> None:
        self._kept: dict[Key, LiveSnapshot] = {}
        self._pasts: tuple[object, Mapping[Key, Past | None]] = None, {}

    def present(self, members: Members, exclusions: Exclusions, plan: Plan) -> list[SourceState]:
        """Describe the sources of a training plan."""
        sources = []
        for (key, reader), own in zip(exclusions.readers.items(), plan.sources, strict=True):
            records, kept = reader.records("train"), self._kept.get(key)
            basis = records, own.seed, own.batching
            if not (kept and (kept.records, kept.fresh.seed, kept.fresh.batching) == basis):
                kept = self._kept[key] = LiveSnapshot(records, own, reader.past)
            excluded = LiveExcluded(records, ids) if (ids := exclusions.ids(key, "train")) else None
            sources.append(SourceState(key, _labels_of(members[key]), kept, excluded))
        return sources

    def keep_splits(self, state: LoaderState, members: Members) -> None:
        """Have each source keep the splits that a loaded state gives it."""
        if not state.sources:  # So a source's own run leaves this to its mixture.
            return
        if self._pasts[0] is not state.sources:
            self._pasts = state.sources, _pasts_of(state, members)
        for key, datasets in members.items():
            datasets.keep_past(self._pasts[1][key])


def paired(state: LoaderState, members: Members, *, guesses: bool = True) -> dict[Key, SourceState]:
    """Return what a state has of each source."""
    labels = {key: _labels_of(each) for key, each in members.items()}
    return pair_sources(state.sources, labels, guesses=guesses)


def _pasts_of(state: LoaderState, members: Members) -> dict[Key, Past | None]:
    """A source that is not known for sure may be any of those that are left."""
    pairs = paired(state, members, guesses=False)
    left = [each.snapshot.past() for each in state.sources if each not in pairs.values()]
    pasts = {key: each.snapshot.past() for key, each in pairs.items()}
    if len(pasts) == len(members) or not any(left):
        return dict.fromkeys(members) | pasts
    if len(left) == len(members) - len(pasts) == 1 and isinstance(next(iter(members)), int):
        return dict.fromkeys(members, left[0]) | pasts
    return dict.fromkeys(members, merged(list(filter(None, left)))) | pasts


def _labels_of(datasets: Datasets) -> tuple[str, ...]:
    """Hash the arguments that decide a source's data, and each path in the first of them."""
    data = datasets.data
    arguments = [(name, own) for name, own in data.hparams.items() if name not in _HOW_IT_IS_LOADED]
    first = arguments[0][1] if arguments else None
    paths = first[:_LABELLED_PATHS] if isinstance(first, list) else [first]
    return tuple(digest(repr([type(data).__name__, each]), 8) for each in (arguments, *paths))
