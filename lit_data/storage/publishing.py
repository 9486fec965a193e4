"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.storage.files import Storage


def publish(storage: Storage, path: str, content: bytes) -> None:
    storage.write(path, content)
