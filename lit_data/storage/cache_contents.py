"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.storage.cache_folder import CachePart as CachePart
from lit_data.storage.cache_folder import CachedFile as CachedFile
from lit_data.storage.cache_folder import cached_files as cached_files
from lit_data.storage.cache_folder import remove as remove
