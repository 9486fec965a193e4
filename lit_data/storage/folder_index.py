"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.storage.folders import Marker as Marker
from lit_data.storage.folders import IndexedFolder as IndexedFolder
from lit_data.storage.folders import FolderIndex as FolderIndex
from lit_data.storage.folders import pack_stamps as pack_stamps
from lit_data.storage.folders import has_same_stamps as has_same_stamps
