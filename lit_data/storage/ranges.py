"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.storage.shard_cache import read_range as read_range
from lit_data.storage.shard_cache import read_at as read_at
from lit_data.storage.shard_cache import open_in_ranges as open_in_ranges
