"""Reading files by path or fsspec URL."""

import errno
import inspect
import io
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import fsspec
import platformdirs

from lit_data.errors import BadSampleError, LitDataError

T = TypeVar("T")

DEFAULT_MAX_PIXELS = 2**27
RETRY_DELAYS = (0.1, 0.4, 1.6, 6.4)
HTTP_PATIENCE = 60.0

_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_MACHINE_FAULTS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
# Each fsspec back end has its own word for "this changes when the content does".
_REVISION_KEYS = ("ETag", "etag", "md5Hash", "mtime", "LastModified", "Last-Modified", "created")
_HTTP_ABSENT = (404, 410)
_HTTP_REFUSED = (401, 403)
_GZIP_MAGIC = b"\x1f\x8b\x08"
_RANGE_SIZE = 2**16


def is_remote(path: str) -> bool:
    """Tell an fsspec URL from a local path."""
    return "://" in path


def is_pipe(path: str) -> bool:
    """Tell whether a shard is named as WebDataset names a command's output: `pipe:command`."""
    return path.startswith("pipe:")


def resolve(path: str | Path) -> str:
    """Return a URL as it is, and a local path in absolute form with `~` expanded."""
    text = os.fspath(path).removeprefix("file://")
    # Path's own `expanduser` fails on a name such as `~backup`, which is no user's home.
    return text if is_remote(text) else str(Path(os.path.expanduser(text)).absolute())  # noqa: PTH111


def resolve_optional(path: str | Path | None) -> str | None:
    """Resolve a path that need not be given."""
    return None if path is None else resolve(path)


def join(folder: str, name: str) -> str:
    """Put a relative name below a folder. Absolute paths and URLs stay as they are."""
    if is_remote(name) or name.startswith("/"):
        return name
    return f"{folder.removesuffix('/')}/{name}"


def default_cache_dir() -> Path:
    """Return `LIT_DATA_CACHE` if it is set, else the user's cache folder."""
    return Path(os.environ.get("LIT_DATA_CACHE") or platformdirs.user_cache_dir("lit_data"))


def with_retries(url: str, request: Callable[[], T]) -> T:
    """Make a remote request, again after a growing pause if it fails.

    Raises:
        FileNotFoundError: At once, if the object does not exist.
        OSError: At once, if the local disk cannot take a download.
        LitDataError: If every attempt failed. An outage is never taken for a bad sample.
    """
    delays = iter(RETRY_DELAYS)
    while True:
        try:
            return request()
        except LitDataError:
            raise
        except Exception as error:  # Back ends share no base class for network faults.
            fault = _real_fault(url, error)
            if isinstance(fault, _ABSENT) or getattr(fault, "errno", None) in _FULL_DISK:
                raise
            status, delay = getattr(fault, "status", None), next(delays, None)
            if delay is None or isinstance(fault, PermissionError) or status in _HTTP_REFUSED:
                # The repr of an HTTP error would show the request's headers, credentials and all.
                raise LitDataError(
                    f"Cannot read {url}: {type(fault).__name__}: {fault}. "
                    "Check the connection, the credentials and `storage_options`."
                ) from error
            time.sleep(delay)


def revision_of(info: Mapping[str, Any]) -> str:
    """Return a string that changes when the file that `Storage.info` described does."""
    return ":".join(str(info[key]) for key in ("size", *_REVISION_KEYS) if key in info)


def local_info(status: os.stat_result) -> Mapping[str, Any]:
    """Describe a local file as `Storage.info` does."""
    return {"size": status.st_size, "mtime": status.st_mtime_ns}


class Blob(NamedTuple):
    """A sample's file, as decoders take it.

    Attributes:
        data: Its content, which alone tells its format.
        name: Its path, for messages.
        max_pixels: A larger image or frame is refused from its header.
    """

    data: bytes
    name: str
    max_pixels: int = DEFAULT_MAX_PIXELS

    def fault(self, reason: str, detail: str = "") -> BadSampleError:
        """Make the error that blames this file."""
        return BadSampleError(self.name, reason, detail)

    def check_pixel_count(self, height: int, width: int, kind: str = "image") -> None:
        """Refuse an image or a video frame that is over `max_pixels`."""
        if height * width > self.max_pixels:
            detail = f"{width} x {height} is over `max_pixels`, {self.max_pixels}"
            raise self.fault(f"{kind} too large", detail)


@dataclass(frozen=True)
class Storage:
    """How to reach the user's files, where to keep caches, and how much to accept.

    It holds no open handle, so it is safe to fork and to pickle.
    """

    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    cache_dir: Path = field(default_factory=default_cache_dir)
    cache_size: int = 50 * 2**30
    fetch: str = "auto"
    index_dir: str | None = None
    max_pixels: int = DEFAULT_MAX_PIXELS
    max_member_size: int = 2 * 2**30
    max_line_length: int = 2**24
    reduced_jpeg: bool = False

    @property
    def limits(self) -> tuple[int, ...]:
        """The limits that decide which samples are bad, for the key of a cache."""
        return self.max_pixels, self.max_member_size, self.max_line_length

    def filesystem(self, url: str) -> tuple[Any, str]:
        """Return the fsspec file system of a URL, and the path within it."""
        try:
            options = _with_http_timeouts(self.options) if is_http(url) else self.options
            filesystem, path = fsspec.core.url_to_fs(url, **options)
        except (ImportError, ValueError) as error:
            raise LitDataError(f"Cannot open {url}: {error}") from error
        return filesystem, path

    def read_sample(self, path: str) -> Blob:
        """Read a file that belongs to one sample; if it is missing, the sample is bad."""
        try:
            if not is_remote(path):
                # A Path and a buffer would cost more than reading a small file does.
                with io.FileIO(path) as file:
                    return Blob(file.readall(), path, self.max_pixels)
            filesystem, inner = self.filesystem(path)
            options = _in_one_request(filesystem.__class__)
            data = with_retries(path, lambda: bytes(filesystem.cat_file(inner, **options)))
            return Blob(data, path, self.max_pixels)
        except _ABSENT as error:
            raise BadSampleError(path, "missing file") from error
        except (OSError, ValueError) as error:  # ValueError: a NUL in the name.
            if getattr(error, "errno", None) in _MACHINE_FAULTS:
                raise
            raise BadSampleError(path, "unreadable file", str(error)) from error

    def read(self, path: str) -> bytes:
        """Read a file that the whole data set depends on."""
        try:
            return self.read_sample(path).data
        except BadSampleError as error:
            raise cannot_open(path, error.detail or "no such file") from error

    def open(self, path: str) -> IO[bytes]:
        """Open a file that the whole data set depends on, for reading and seeking."""
        try:
            if not is_remote(path):
                return io.BufferedReader(io.FileIO(path))
            filesystem, inner = self.filesystem(path)
            file: IO[bytes] = with_retries(path, lambda: filesystem.open(inner, "rb"))
        except (OSError, ValueError) as error:
            raise cannot_open(path, _cause_of(error)) from error
        return file

    def exists(self, path: str) -> bool:
        """Tell whether there is a file or folder at the path."""
        if not is_remote(path):
            return os.path.exists(path)  # noqa: PTH110 (unlike Path's, it never raises)
        filesystem, inner = self.filesystem(path)
        filesystem.invalidate_cache(inner)
        # Over HTTP, fsspec's `exists` starts a download, and answers no during an outage.
        look_up = filesystem.info if is_http(path) else filesystem.exists
        try:
            return bool(with_retries(path, lambda: look_up(inner)))
        except _ABSENT:
            return False

    def info(self, path: str) -> Mapping[str, Any]:
        """Describe a file without reading it. Its `size` is None if only reading can tell."""
        if is_pipe(path):
            return {"size": None}
        try:
            if not is_remote(path):
                return local_info(Path(path).stat())
            filesystem, inner = self.filesystem(path)
            filesystem.invalidate_cache(inner)  # Else s3fs answers from any earlier listing.
            return dict(with_retries(path, lambda: filesystem.info(inner)))
        except (OSError, ValueError) as error:
            raise cannot_open(path, _cause_of(error)) from error

    def revision(self, path: str) -> str:
        """Return a string that changes when the file does, without reading the file."""
        return revision_of(self.info(path))

    def check_member_size(self, size: int, name: str) -> None:
        """Refuse a part of a file that would be over `max_member_size` once unpacked."""
        if size > self.max_member_size:
            detail = f"{size:,} bytes, and `max_member_size` is {self.max_member_size:,}"
            raise BadSampleError(name, "member too large", detail)


@contextmanager
def whole_or_absent(path: Path) -> Iterator[Path]:
    """Yield where to write a file or folder, which takes its name only if the block ends well."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        partial.unlink(missing_ok=True)


def cannot_open(path: str, cause: str) -> LitDataError:
    """Return the error for a file that the whole data set depends on."""
    return LitDataError(f"Cannot open {path}: {cause}. Check the path.")


def changed_during_run(path: str) -> LitDataError:
    """Return the error for a file that is no longer the one that was indexed."""
    return LitDataError(
        f"{path} has changed since this run indexed it. Start the run again, from its "
        "last checkpoint if it has one, and leave files as they are while they are in use."
    )


def _cause_of(error: OSError | ValueError) -> str:
    if isinstance(error, OSError):
        return error.strerror or "no such file"
    return str(error)  # A NUL in the name.


@cache
def _in_one_request(filesystem: type) -> Mapping[str, int]:
    """Keep s3fs from asking for each file's size first, to see whether to fetch it in parts."""
    read = getattr(filesystem, "_cat_file", None)
    splits = read and "max_concurrency" in inspect.signature(read).parameters
    return {"max_concurrency": 1} if splits else {}


def is_http(url: str) -> bool:
    """Tell whether a URL is a web server's."""
    return url.startswith(("http://", "https://"))


def _with_http_timeouts(options: Mapping[str, Any]) -> dict[str, Any]:
    """Limit a server's silence. aiohttp limits the whole request, which fails large downloads."""
    from aiohttp import ClientTimeout  # Slow to import, and local data never needs it.

    timeout = ClientTimeout(total=None, sock_connect=HTTP_PATIENCE, sock_read=HTTP_PATIENCE)
    return {**options, "client_kwargs": {"timeout": timeout, **options.get("client_kwargs", {})}}


def _real_fault(url: str, error: Exception) -> BaseException:
    """See through fsspec's HTTP back end, which reports any failed look-up as a missing file."""
    cause = error.__cause__
    disguised = is_http(url) and isinstance(error, FileNotFoundError)
    if disguised and cause and getattr(cause, "status", None) not in _HTTP_ABSENT:
        return cause
    return error


def read_range(storage: Storage, path: str, start: int, stop: int) -> bytes:
    """Read the bytes from `start` up to `stop`, or up to the end of a shorter file.

    Raises:
        OSError: If the file is missing or cannot be read.
    """
    if not is_remote(path):
        with Path(path).open("rb") as file:
            file.seek(start)
            return file.read(stop - start)
    filesystem, inner = storage.filesystem(path)
    data = with_retries(path, lambda: bytes(filesystem.cat_file(inner, start=start, end=stop)))
    # A plain web server ignores the range and sends the whole file.
    return data[start:stop] if len(data) > stop - start else data


class RetriedReads(io.RawIOBase):
    """An open remote file. It outlasts a dropped connection, and an outage is a `LitDataError`."""

    def __init__(self, file: Any, url: str) -> None:
        self.file = file
        self.url = url

    def readable(self) -> bool:
        """Say yes, as `io.BufferedReader` asks."""
        return True

    def readinto(self, buffer: Any) -> int:
        """Fill a buffer from the current position."""
        return int(with_retries(self.url, lambda: self.file.readinto(buffer)))

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Move to a position, and return it."""
        return int(self.file.seek(offset, whence))


class _RangeFile(io.RawIOBase):
    """A remote file, of which each read is one request."""

    def __init__(self, storage: Storage, url: str, size: int) -> None:
        self._storage, self._url, self._size = storage, url, size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, min(self._position + len(buffer), self._size)
        data = read_range(self._storage, self._url, start, stop) if start < stop else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def open_in_ranges(storage: Storage, path: str) -> IO[bytes]:
    """Open a file of which only parts are read. A server is asked for little more than those."""
    if not is_remote(path):
        return storage.open(path)
    if (size := storage.info(path)["size"]) is None:
        return io.BytesIO(storage.read(path))
    return io.BufferedReader(_RangeFile(storage, path, size), _RANGE_SIZE)


def is_gzip(file: IO[bytes]) -> bool:
    """Look at the start of a newly opened file, and go back there."""
    magic = file.read(len(_GZIP_MAGIC))
    file.seek(0)
    return magic == _GZIP_MAGIC


def cannot_decompress(path: str, cause: Exception) -> LitDataError:
    """Return the error for a damaged gzip file."""
    return LitDataError(f"Cannot decompress {path}: {cause}. Copy or download it again.")
