"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.storage.shard_cache import Prefetcher as Prefetcher
