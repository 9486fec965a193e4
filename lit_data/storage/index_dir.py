"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from typing import Any
from lit_data.storage import indexes
from lit_data.storage.indexes import has_index as has_index
from lit_data.storage.packed import PackedIndex


def shared_index(
    storage: Any,
    kind: str,
    sources: Any,
    build: Any,
    settings: Any = None,
    is_current: Any = lambda index: True,
    *,
    revision: Any = None,
    parts: Any = lambda share: None,
) -> PackedIndex:
    return indexes.cached_index(
        storage,
        kind,
        build,
        files=sources,
        settings=settings,
        is_current=is_current,
        revision=revision,
        build_parts=parts,
        shared=True,
    )
