"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from typing import Any
from lit_data.storage import indexes
from lit_data.storage.packed import PackedIndex
from lit_data.progress import with_progress as with_progress
from lit_data.storage.indexes import digest as digest
from lit_data.storage.indexes import revisions as revisions
from lit_data.storage.indexes import current_revision as current_revision
from lit_data.storage.indexes import look_up_all as look_up_all


def cached_index(
    storage: Any,
    kind: str,
    sources: Any,
    build: Any,
    settings: Any = None,
    is_current: Any = lambda index: True,
) -> PackedIndex:
    return indexes.cached_index(
        storage, kind, build, files=sources, settings=settings, is_current=is_current
    )
