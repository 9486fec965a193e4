"""Measuring the files that tables name again when they change, and only then.

A table's revision does not cover the files that it names. So an index of their sizes *watches*
them: it holds their names and revisions, and each setup looks them up again. A whole path would put
the secrets of the user's URLs into the index.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from lit_data.arrays import Array, evenly_spaced
from lit_data.credentials import any_has_secrets
from lit_data.errors import BadSampleError, or_error
from lit_data.parallel import thread_map
from lit_data.readers.media import HEADER_THREADS, Measures
from lit_data.sources.source import LooseSource, Source
from lit_data.storage.changes import MISSING, Memo, mixed, stamps_of_texts
from lit_data.storage.files import is_remote
from lit_data.storage.packed import PackedIndex, pack_strings

_WATCHED_REMOTE_FILES = 256


class LooseSizes(Memo):
    """One pass through the files that one of a source's `paths` names."""

    def __init__(self, source: LooseSource, file: int) -> None:
        settings = [source.paths[file], source.options.kind, source.storage.index_settings]
        super().__init__(source.storage, "loose-sizes-1", settings)
        self._source, self._file = source, file
        self._location, self._measure = source.location(file), source.measurer(file)
        self._names, self._revisions, self._is_bad = list[str](), list[int](), list[bool]()

    def measure(
        self, names: Sequence[str], states: Array | None = None
    ) -> list[Measures | BadSampleError]:
        """Measure some files. They are watched unless their `states` are given."""
        paths = list(map(self._location.of, names))
        if states is None:  # To look a remote file up costs as much as to measure it.
            revisions = self._look_up(names, [not is_remote(path) for path in paths])
        else:
            revisions = states["revision"]

        def measure_some(places: list[int]) -> Iterator[Measures | BadSampleError]:
            some = (names[place] for place in places)
            measure = partial(or_error, self._measure, "")
            return thread_map(
                measure, some, HEADER_THREADS, when=any(map(is_remote, paths)) or None
            )

        keys = np.where(revisions > MISSING, mixed(stamps_of_texts(paths), revisions), 0)
        found = self.values(keys, measure_some)
        if states is None:
            self._names += names
            self._revisions += revisions.tolist()
            self._is_bad += (isinstance(each, BadSampleError) for each in found)
        return [each if isinstance(each, BadSampleError) else Measures(*each) for each in found]

    def index_of(self, arrays: Mapping[str, Array], meta: Mapping[str, Any]) -> PackedIndex:
        """Make an index that watches all local files, and some good and bad remote ones."""
        revisions = np.array(self._revisions, np.uint64)
        is_picked = np.zeros(len(revisions), bool)
        for is_among in (revisions == 0, (revisions == 0) & np.array(self._is_bad, bool)):
            places = np.flatnonzero(is_among)
            is_picked[places[evenly_spaced(len(places), _WATCHED_REMOTE_FILES)]] = True
        if is_picked.any():
            revisions |= self._look_up(self._names, is_picked)
        names = list(compress(self._names, revisions.tolist()))
        return watching(arrays, meta, names, revisions[revisions > 0])

    def _look_up(self, names: Sequence[str], is_wanted: Sequence[bool] | Array) -> Array:
        revisions, wanted = np.zeros(len(names), np.uint64), list(compress(names, is_wanted))
        found = self._source.revisions_of([self._file] * len(wanted), wanted)
        revisions[np.flatnonzero(is_wanted)] = found
        return revisions


def watching(
    arrays: Mapping[str, Array], meta: Mapping[str, Any], names: Sequence[str], revisions: Array
) -> PackedIndex:
    """Make an index that also watches some files of one table."""
    own = pack_strings("watched", names) | {"watched_revisions": revisions}
    return PackedIndex({**arrays, **own}, {**meta, "private": any_has_secrets(names)})


def all_watched(by_file: Mapping[int, PackedIndex]) -> dict[str, Array]:
    """Return the arrays that watch what the indexes of several tables do."""
    indexes = by_file.values()
    revisions = [index["watched_revisions"] for index in indexes]
    return pack_strings("watched", (name for i in indexes for name in i.strings("watched"))) | {
        "watched_revisions": np.concatenate([np.empty(0, np.uint64), *revisions]),
        "watched_files": np.array(list(by_file), np.int32).repeat(list(map(len, revisions))),
    }


def are_unchanged(source: Source, index: PackedIndex, file: int | None = None) -> bool:
    """Tell whether the files that an index of one table, or of all, watches are as they were."""
    if not len(then := index["watched_revisions"]):
        return True
    files = index["watched_files"].tolist() if file is None else [file] * len(then)
    return np.array_equal(source.revisions_of(files, index.strings("watched")), then)
