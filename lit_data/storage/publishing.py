"""Writing a file that others may read at any time."""

import os
from pathlib import Path

from lit_data.errors import LitDataError
from lit_data.storage.files import Storage, is_remote, whole_or_absent
from lit_data.storage.remote import with_retries


def publish(storage: Storage, path: str, content: bytes) -> None:
    """Write a file at a path or URL, so that it is whole or absent even after a power cut."""
    try:
        if is_remote(path):  # An object shows only once it is whole.
            filesystem, inner = storage.filesystem(path)
            with_retries(path, lambda: filesystem.pipe_file(inner, content), "write")
            return
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with whole_or_absent(Path(path)) as draft, draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except (OSError, NotImplementedError) as error:
        cause = getattr(error, "strerror", None) or repr(error)
        raise LitDataError(
            f"Cannot write {path}: {cause}. Choose a place that is writable and has room."
        ) from error
