"""Reading tar shards from a dataset."""

from collections.abc import Sequence
from functools import cached_property

from lit_data.readers.tar import Member, TarReader
from lit_data.storage.files import Storage


class TarReaderMixin:
    """Reads members of numbered shards. List it before `RecordDataset` among the bases.

    Attributes:
        allow_pipes: Whether `pipe:` shards are run. Only for names that the user typed.
    """

    storage: Storage
    allow_pipes: bool = False

    @cached_property
    def tars(self) -> TarReader:
        """The reader of this dataset's shards."""
        return TarReader(self.storage, allow_pipes=self.allow_pipes)

    def shard_path(self, shard: int) -> str:
        """Return a shard's path or URL. The dataset supplies this."""
        raise NotImplementedError

    def read_member(self, shard: int, member: str | Member) -> bytes:
        """Return a member's content. One that is missing or cut raises `BadSampleError`."""
        return self.tars.read(self.shard_path(shard), member)

    def fetch_ahead(self, shards: Sequence[int]) -> None:
        """Start to download those of the shards that are remote."""
        self.tars.fetch_ahead([self.shard_path(shard) for shard in shards])
