"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.readers.media import measure_image_file as measure_image_file
from lit_data.readers.media import read_header as read_header


from typing import Any
from lit_data.readers import media


def image_sizes(storage: Any, paths: Any, pool: Any, *, upright: bool) -> Any:
    return media.image_sizes(storage, paths, upright=upright)
