"""Getting any source's index: from the cache, or built by workers and ranks together."""

from collections.abc import Iterable
from contextlib import closing
from functools import cache, lru_cache, partial
from itertools import islice

from lit_data.loading.jobs import run_jobs
from lit_data.options import LoaderOptions
from lit_data.sources.base import Source
from lit_data.sources.columns import ColumnError, Columns
from lit_data.sources.loose import LooseSource
from lit_data.sources.measuring import (
    measure_rows,
    still_current,
)
from lit_data.sources.packing import RowWriter
from lit_data.sources.probing import probe_source
from lit_data.sources.row_indexer import RowIndexer
from lit_data.sources.tars import TarSource
from lit_data.storage.files import is_remote
from lit_data.storage.index_cache import with_progress
from lit_data.storage.index_dir import shared_index
from lit_data.storage.overlap import in_threads
from lit_data.storage.packed import PackedIndex

_FILES_TRIED = 8


def index_source(source: Source, workers: int, loader: LoaderOptions) -> None:
    """Give a source its index, which `workers` processes help to build if it is not cached.

    Raises:
        LitDataError: If a column is missing, no row is left, or the rows are of several splits.
    """
    _index(source, workers, loader)
    rules = source.storage.rules
    if rules.limits_crops and source.needs_probe and probe_source(source):
        source.measures_all = True
        _index(source, workers, loader)


def _index(source: Source, workers: int, loader: LoaderOptions) -> None:
    storage, revisions = source.storage, source.revisions()
    files = range(len(revisions))
    open_file = lru_cache(1)(source.open_file)  # It may read a whole table or walk a folder.

    @cache
    def is_slow() -> bool:
        if len(files) < 2 or isinstance(source, LooseSource):  # Threads measure loose files.
            return False
        return source.is_slow_to_index(*open_file(0))

    @cache
    def require_columns() -> None:
        _require_columns(open_file(file)[1] for file in files)

    def prepare(share: slice) -> None:
        if (workers or storage.index_dir) and is_slow():
            require_columns()
            jobs = [partial(_prepare, source, *job) for job in enumerate(revisions)]
            run_jobs(f"Indexing {source}", jobs, workers, loader, share)

    def build() -> PackedIndex:
        require_columns()
        mapped = in_threads if is_remote(source.paths[0]) and not is_slow() else map
        with closing(RowWriter(storage)) as writer:
            indexer, opened = RowIndexer(source, writer), mapped(open_file, files)
            for file in with_progress(files, source.paths[0], "files"):
                indexer.add_file(file, revisions[file], *next(opened))
            open_file.cache_clear()  # Memory peaks in what follows.
            return indexer.finish(revisions)

    def is_current(index: PackedIndex) -> bool:
        is_of_files = list(index.strings("revisions")) == revisions
        return is_of_files and still_current(source, index.meta["stamps"])

    settings = [source.kind, source.settings(), repr(source.options), storage.index_settings]
    settings += [storage.rules.version, source.measures_all]
    source.packed = shared_index(
        storage, "rows-3", [], build, settings, is_current, revision=revisions, parts=prepare
    )


def share_offsets(source: Source, workers: int, loader: LoaderOptions) -> None:
    """With an `index_dir`, have the ranks list an indexed source's tars, for range requests."""
    storage = source.storage
    if storage.fetch == "shards" or not isinstance(source, TarSource) or not source.shard_count:
        return
    if not storage.index_dir:
        if is_remote(source.tar_path(0)):
            storage.cluster.note_unshared_shards()
    elif not source.is_read_whole:
        jobs = partial(run_jobs, f"Listing {source}", source.indexing_jobs(), workers, loader)
        settings = [source.settings(), source.revisions(), source.shard_count]
        # An empty index, which says that all parts are there.
        shared_index(storage, "offsets-1", [], lambda: PackedIndex({}), settings, parts=jobs)


def _require_columns(of_files: Iterable[Columns | None]) -> None:
    """Fail if the first files all lack a column. A single one may, as JSON leaves keys out."""
    lacking: dict[str, ColumnError] | None = None
    for columns in filter(None, islice(of_files, _FILES_TRIED)):
        so_far = columns.absent if lacking is None else lacking
        if not (lacking := {name: so_far[name] for name in so_far if name in columns.absent}):
            return
    if lacking:
        raise next(iter(lacking.values()))


def _prepare(source: Source, file: int, revision: str) -> None:
    """Fill the caches of one file."""
    table, columns = source.open_file(file)
    if columns:
        measure_rows(source, file, revision, table, columns)
