"""Opening a sample's file without reading more of it than is needed."""

import os
from functools import partial

from lit_data.errors import BadSampleError
from lit_data.storage.changes import settle
from lit_data.storage.files import (
    Blob,
    Storage,
    Unread,
    as_bad_sample,
    is_remote,
    open_local,
    revision_tag,
)
from lit_data.storage.indexes import settled_revision
from lit_data.storage.remote import is_http
from lit_data.storage.shard_cache import read_range
from lit_data.storage.stamps import is_taking_stamps, note_content, note_stamp, stamp_of

LARGEST_READ_AT_ONCE = 2**18
"""A local file of up to so many bytes costs less to read than to open twice."""

LARGEST_FETCHED_AT_ONCE = 2**20
"""The same for a remote one, of which each part takes a request."""

_REMEMBERED_STAMPS = 4096
_stamps: dict[tuple[str, str], int] = {}


def open_sample(storage: Storage, path: str, *, in_parts: bool = False) -> Blob:
    """Do as `Storage.read_sample` does, but leave a large local file `Unread`.

    With `in_parts` a large remote file is left unread too, which takes a request for its size.
    """
    if is_taking_stamps():
        return storage.read_sample(path)
    if is_remote(path):
        return (in_parts and _open_remote(storage, path)) or storage.read_sample(path)
    blob = storage.read_sample(path, at_most=LARGEST_READ_AT_ONCE)
    if blob.status is None or blob.status.st_size <= LARGEST_READ_AT_ONCE:
        return blob
    revision = local_revision(blob.status)
    read = partial(_read_local, path, revision)
    return blob._replace(content=Unread(blob.status.st_size, revision, read))


def note_file(role: str, blob: Blob) -> None:
    """Stamp a sample's file if stamps are being taken. The parts of a long video share the work."""
    if not is_taking_stamps():
        return
    if not (isinstance(blob.content, Unread) and blob.content.revision):
        note_content(role, blob.data)
        return
    if (stamp := _stamps.get(key := (blob.name, blob.content.revision))) is None:
        if len(_stamps) >= _REMEMBERED_STAMPS:
            _stamps.clear()
        stamp = _stamps[key] = stamp_of(blob.data)
    note_stamp(role, stamp)


def local_revision(status: os.stat_result) -> str:
    """Return a string that any later change to a local file alters, even one that hides itself."""
    settle(status.st_ctime_ns)
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def _read_local(path: str, revision: str, start: int, stop: int) -> bytes:
    with as_bad_sample(path), open_local(path)[0] as file:
        file.seek(start)
        content = file.read(stop - start)
        while len(content) < stop - start and (more := file.read(stop - start - len(content))):
            content += more  # The system hands over at most 2 GiB at a time.
        if local_revision(os.fstat(file.fileno())) != revision:
            raise _changed(path)
    return content


def _open_remote(storage: Storage, url: str) -> Blob | None:
    """Return a large file of which a server tells both the size and the revision."""
    with as_bad_sample(url):
        info = storage.info_if_present(url)
    if info is None or not revision_tag(info) or (info["size"] or 0) <= LARGEST_FETCHED_AT_ONCE:
        return None
    storage.check_file_size(info["size"], url)
    revision = settled_revision(storage, url, info)

    def read(start: int, stop: int) -> bytes:
        with as_bad_sample(url):
            content, now = read_range(storage, url, start, stop), storage.info_if_present(url)
        if now is None or now["size"] != info["size"]:
            raise _changed(url)
        # A web server without ETags may give the present time as that of every file.
        is_told = "ETag" in now or not is_http(url)
        if is_told and now != info and settled_revision(storage, url, now) != revision:
            raise _changed(url)
        return content

    return storage.blob(Unread(info["size"], revision, read), url)


def _changed(path: str) -> BadSampleError:
    return BadSampleError(path, "file changed while it was read")
