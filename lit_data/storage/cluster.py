"""Who else reads the same data."""

from dataclasses import dataclass

from lit_data.errors import warn


@dataclass
class Cluster:
    """The job as this process last saw it. Ranks may be launched after a DataModule is made.

    Attributes:
        rank: This process, among those that divide the indexing.
        world_size: How many they are.
        has_several_nodes: Whether they have caches of their own.
    """

    rank: int = 0
    world_size: int = 1
    has_several_nodes: bool = False
    _lacks_index_dir: bool = False
    _has_warned: bool = False

    def locate(self, rank: int, world_size: int, has_several_nodes: bool) -> None:
        """Take note of the job."""
        self.rank, self.world_size, self.has_several_nodes = rank, world_size, has_several_nodes
        self._warn_if_wasteful()

    def note_unshared_shards(self) -> None:
        """Take note of remote shards that are read without an `index_dir`."""
        self._lacks_index_dir = True
        self._warn_if_wasteful()

    def _warn_if_wasteful(self) -> None:
        if self.has_several_nodes and self._lacks_index_dir and not self._has_warned:
            self._has_warned = True
            warn(
                "Several nodes read remote shards without `index_dir`, so each node downloads "
                "every shard to index it. Set `LoaderOptions(index_dir=...)` to a folder or URL "
                "that all nodes see, and together they fetch each byte about once."
            )
