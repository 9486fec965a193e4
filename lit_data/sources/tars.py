"""What the sources whose files lie in tars have in common."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, partial

from lit_data.datasets.sharded import Window
from lit_data.readers.tar import TarReader
from lit_data.sources.base import Row, Source
from lit_data.storage.files import is_pipe, is_remote
from lit_data.storage.shard_lists import is_gzipped


class TarSource(Source):
    """A source whose shards are tars."""

    allow_pipes = False

    @cached_property
    def tars(self) -> TarReader:
        """The reader of the tars."""
        return TarReader(self.storage, allow_pipes=self.allow_pipes)

    @abstractmethod
    def tar_path(self, shard: int) -> str:
        """Return a shard's path or URL."""

    @abstractmethod
    def tar_name(self, shard: int) -> str:
        """Return a shard's name, which stays when the data is moved."""

    def name_of(self, row: Row) -> str:
        """Return `<tar>:<member or key>`."""
        return f"{self.tar_name(row.shard)}:{row.file}"

    @property
    def is_read_whole(self) -> bool:
        """Whether some of the tars have to be unpacked or piped."""
        names = map(self.tar_name, range(self.shard_count))
        return any(map(is_gzipped, names)) or any(map(is_pipe, self.paths))

    @property
    def is_local(self) -> bool:
        """Go by the first tar."""
        return not (is_remote(tar := self.tar_path(0)) or is_pipe(tar))

    def window(self, asked: Window) -> Window:
        """Keep to the default window if tars are read whole."""
        return None if asked == "all" and self.is_read_whole else asked

    def fetch_ahead(self, shards: Sequence[int]) -> None:
        """Start to download those of the shards that are remote."""
        self.tars.fetch_ahead(list(map(self.tar_path, shards)))

    def indexing_jobs(self) -> Sequence[Callable[[], object]]:
        """Return a call for each tar, which lists its members."""
        return [partial(self._index_tar, shard) for shard in range(self.shard_count)]

    def _index_tar(self, shard: int) -> None:
        self.tars.index(self.tar_path(shard))
