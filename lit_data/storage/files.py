"""Reading and writing files by path or fsspec URL, and the `Storage` settings for that."""

import errno
import io
import math
import os
import shutil
import stat
import time
import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar, cast

import fsspec
import platformdirs
from typing_extensions import override

from lit_data.credentials import without_spaces_in_secrets
from lit_data.errors import BadSampleError, LitDataError, NoDataError, warn
from lit_data.rules import RULES, Rules
from lit_data.storage.remote import (
    ABSENT,
    TooLargeError,
    ask_for_content,
    ask_for_info,
    cause_to_show,
    with_defaults,
    with_retries,
)
from lit_data.storage.stamps import note_content

T = TypeVar("T")

DEFAULT_MAX_PIXELS = 2**27

_MACHINE_FAULTS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
# Each fsspec back end has its own word for "this changes when the content does".
_REVISION_KEYS = (
    *("ETag", "etag", "md5Hash", "mtime", "LastModified", "Last-Modified", "created"),
    *("blob_id", "xet_hash"),  # Hugging Face.
    *("Content-MD5", "Digest", "sha", "modify", "modificationTime"),  # HTTP, GitHub, FTP, WebHDFS.
)
_WITHOUT_WAITING = getattr(os, "O_NONBLOCK", 0)
_GZIP_MAGIC = b"\x1f\x8b\x08"

Info = Mapping[str, Any]
"""A file's `size`, which is None if only reading can tell, and what makes its revision."""


def is_remote(path: str) -> bool:
    """Tell an fsspec URL from a local path."""
    return "://" in path


def is_pipe(path: str) -> bool:
    """Tell whether a shard is named as WebDataset names a command's output: `pipe:command`."""
    return path.startswith("pipe:")


def resolve(path: str | Path) -> str:
    """Return a URL as it is, and a local path in absolute form with `~` expanded."""
    text = os.fspath(path).removeprefix("file://")
    if is_remote(text):
        return without_spaces_in_secrets(text)
    # Path's own `expanduser` fails on a name such as `~backup`, which is no user's home.
    return str(Path(os.path.expanduser(text)).absolute())  # noqa: PTH111


def resolve_optional(path: str | Path | None) -> str | None:
    """Resolve a path that need not be given."""
    return None if path is None else resolve(path)


def join(folder: str, name: str) -> str:
    """Put a relative name below a folder. Absolute paths and URLs stay as they are."""
    is_absolute = "://" in name or name.startswith("/")
    path = name if is_absolute else f"{folder.removesuffix('/')}/{name}"
    return without_spaces_in_secrets(path) if is_remote(path) else path


class Location(NamedTuple):
    """The `folder` that relative paths start from. `dropped` is first removed from their start."""

    folder: str
    dropped: str = ""

    def __str__(self) -> str:
        return f"{self.folder}, with {self.dropped} dropped" if self.dropped else self.folder

    def of(self, path: str) -> str:
        """Return where a path of the metadata leads."""
        return join(self.folder, path.removeprefix(self.dropped))


def default_cache_dir() -> Path:
    """Return `LIT_DATA_CACHE` if it is set, else the user's cache folder."""
    return Path(os.environ.get("LIT_DATA_CACHE") or platformdirs.user_cache_dir("lit_data"))


def revision_of(info: Info) -> str:
    """Return a string that changes when the file that `Storage.info` described does."""
    return ":".join(str(info[key]) for key in ("size", *_REVISION_KEYS) if key in info)


def revision_tag(info: Info) -> str:
    """Return the best of a file's checksum, `ETag` and time, or nothing if it has only a size."""
    return next((str(info[key]) for key in _REVISION_KEYS if info.get(key) is not None), "")


def local_info(status: os.stat_result) -> Info:
    """Describe a local file as `Storage.info` does."""
    return {"size": status.st_size, "mtime": status.st_mtime_ns}


class Decoding(NamedTuple):
    """How a file's pixels are read. The first three are the loader options of these names.

    Without `converts_video`, a video's colours stay as stored, even if it is HDR.
    """

    transparency: str = "white"
    srgb: bool = False
    orientation: str = "auto"
    converts_video: bool = True


@dataclass
class Unread:
    """The content of a large file, which is left where it lies until some of it is needed.

    Attributes:
        size: Its bytes.
        revision: Changes when the content does.
        read: Returns the bytes from one offset up to another, or raises `LitDataError`.
        whole: All the bytes, once they have been asked for.
    """

    size: int
    revision: str
    read: Callable[[int, int], bytes]
    whole: bytes | None = None


class Blob(NamedTuple):
    """A sample's file, as decoders take it.

    Attributes:
        content: Its bytes, which alone tell its format, or the way to them.
        name: Its path, for messages.
        max_pixels: A larger image or frame is refused from its header.
        decoding: The user's choices.
        status: What the file system said of it, if it is a local file by itself.
    """

    content: bytes | Unread
    name: str
    max_pixels: int = DEFAULT_MAX_PIXELS
    decoding: Decoding = Decoding()
    status: os.stat_result | None = None

    @property
    def data(self) -> bytes:
        """All its bytes."""
        if not isinstance(content := self.content, Unread):
            return content
        if content.whole is None:
            content.whole = content.read(0, content.size)
        return content.whole

    @property
    def size(self) -> int:
        """How many bytes it has."""
        return self.content.size if isinstance(self.content, Unread) else len(self.content)

    def read(self, start: int, stop: int) -> bytes:
        """Return some of its bytes, and read no others."""
        if not isinstance(content := self.content, Unread) or content.whole is not None:
            return self.data[start:stop]
        return content.read(start, stop) if start < (stop := min(stop, content.size)) else b""

    def fault(self, reason: str, detail: str = "") -> BadSampleError:
        """Make the error that blames this file."""
        return BadSampleError(self.name, reason, detail)

    def check_pixel_count(self, height: int, width: int, kind: str = "image") -> None:
        """Refuse an image or a video frame that is over `max_pixels`."""
        if height * width > self.max_pixels:
            detail = f"{width} x {height} is over `max_pixels`, {self.max_pixels}"
            raise self.fault(f"{kind} too large", detail)


BlobOrError = Blob | BadSampleError
"""One of a batch's files, or why it cannot be read."""


@dataclass
class Cluster:
    """This process's place in the job. It changes, as ranks may start after a DataModule is made.

    Attributes:
        rank: This process, among those that divide the indexing.
        world_size: How many they are.
        has_several_nodes: Whether they have caches of their own.
    """

    rank: int = 0
    world_size: int = 1
    has_several_nodes: bool = False
    _lacks_index_dir: bool = False
    _has_warned: bool = False

    def locate(self, rank: int, world_size: int, has_several_nodes: bool) -> None:
        """Set this process's place in the job."""
        self.rank, self.world_size, self.has_several_nodes = rank, world_size, has_several_nodes
        self._warn_if_wasteful()

    def note_unshared_shards(self) -> None:
        """Record that remote shards are read without an `index_dir`, which may cause a warning."""
        self._lacks_index_dir = True
        self._warn_if_wasteful()

    def _warn_if_wasteful(self) -> None:
        if self.has_several_nodes and self._lacks_index_dir and not self._has_warned:
            self._has_warned = True
            warn(
                "Several nodes read remote shards without `index_dir`, so each node downloads "
                "every shard to index it. Set `LoaderOptions(index_dir=...)` to a folder or URL "
                "that all nodes see, and together they fetch each byte about once."
            )


@dataclass
class _LookUps:
    """The answers that `looking_up_once` remembers. They are kept here as `Storage` is frozen."""

    known: dict[Hashable, Any] | None = None


@dataclass(frozen=True)
class Storage:
    """How to reach the user's files, where to keep caches, and how large a file may be.

    It holds no open handle, so it is safe to fork and to pickle. `started` is when the run began.
    """

    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    cache_dir: Path = field(default_factory=default_cache_dir)
    cache_size: int = 50 * 2**30
    pixel_cache: bool | None = None
    fetch: str = "auto"
    index_dir: str | None = None
    max_pixels: int = DEFAULT_MAX_PIXELS
    max_member_size: int = 2 * 2**30
    max_line_length: int = 2**24
    reduced_jpeg: bool = False
    decoding: Decoding = field(default_factory=Decoding)
    rules: Rules = RULES
    cluster: Cluster = field(default_factory=Cluster, compare=False)
    started: float = field(default_factory=time.time, compare=False, repr=False)
    _look_ups: _LookUps = field(default_factory=_LookUps, compare=False, repr=False)

    @property
    def index_settings(self) -> tuple[object, ...]:
        """What decides which samples are bad and what their sizes are, for the key of a cache."""
        limits = self.max_pixels, self.max_member_size, self.max_line_length
        return *limits, self.decoding.orientation

    @property
    def measures_all(self) -> bool:
        """Whether to ignore recorded sizes, as they may be from before an image's rotation."""
        return self.decoding.orientation == "upright"

    def blob(
        self, content: bytes | Unread, name: str, status: os.stat_result | None = None
    ) -> Blob:
        """Wrap a sample's file for the decoders."""
        return Blob(content, name, self.max_pixels, self.decoding, status)

    def filesystem(self, url: str) -> tuple[Any, str]:
        """Return the fsspec file system of a URL, and the path within it."""
        try:
            filesystem, path = fsspec.core.url_to_fs(url, **with_defaults(url, self.options))
        except (ImportError, ValueError) as error:
            raise LitDataError(f"Cannot open {url}: {error}") from cause_to_show(url, error)
        return filesystem, path

    def request(self, url: str, span: range | None = None, most: int | None = None) -> bytes:
        """Ask a server for a file or a span of it. It raises as `ask_for_content` does."""
        filesystem, inner = self.filesystem(url)
        return ask_for_content(filesystem, url, inner, span, most)

    def read_sample(self, path: str, *, limited: bool = True, at_most: float = math.inf) -> Blob:
        """Read a sample's file. It is a bad sample if missing, or if `limited` and too large.

        Of a local file with more than `at_most` bytes, only the status is returned.
        """
        most, status = self.max_member_size if limited else None, None
        with as_bad_sample(path):
            if is_remote(path):
                try:
                    content = self.request(path, most=most)
                except TooLargeError as error:
                    raise self._too_large(error.size, path, "file") from None
                self.check_file_size(len(content) if limited else 0, path)
            else:
                file, status = open_local(path)  # A buffer would cost more than a small file does.
                with file:
                    self.check_file_size(status.st_size if limited else 0, path)
                    content = file.readall() if status.st_size <= at_most else b""
        note_content(path, content)
        return self.blob(content, path, status)

    def read(self, path: str) -> bytes:
        """Read a file that the whole data set depends on."""
        try:
            return self.read_sample(path, limited=False).data
        except BadSampleError as error:
            raise cannot_open(path, error.detail or "no such file") from error

    def open(self, path: str) -> IO[bytes]:
        """Open a file that the whole data set depends on. Reads of a remote one are retried."""
        try:
            if not is_remote(path):
                return io.BufferedReader(open_local(path)[0])
            filesystem, inner = self.filesystem(path)
            file = with_retries(path, lambda: filesystem.open(inner, "rb"))
        except (OSError, ValueError) as error:
            raise cannot_open(path, _cause_of(error)) from error

        def read(start: int, count: int) -> bytes:
            file.seek(start)
            return bytes(with_retries(path, lambda: file.read(count)))

        return cast(IO[bytes], RangeFile(read, lambda: file.seek(0, io.SEEK_END), file.close))

    def write(self, path: str, content: bytes) -> None:
        """Write a file, so that it is complete or absent even after a power cut."""
        with writing(path):
            if is_remote(path):  # An upload appears only once it is complete.
                filesystem, inner = self.filesystem(path)
                with_retries(path, lambda: filesystem.pipe_file(inner, content), "write")
                return
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            with publish(Path(path)) as draft, draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())

    def remove(self, path: str) -> None:
        """Remove a file, if that can be done."""
        filesystem, inner = self.filesystem(path)
        with suppress(OSError):
            filesystem.rm_file(inner)

    def exists(self, path: str, *, fresh: bool = False) -> bool:
        """Tell whether there is a file or folder at the path. `fresh` asks a server again."""
        if not is_remote(path):
            return os.path.exists(path)  # noqa: PTH110 (unlike Path's, it never raises)
        return self.info_if_present(path, fresh=fresh) is not None

    def info(self, path: str, *, fresh: bool = False) -> Info:
        """Return a file's size and revision without reading it. `fresh` asks a server again."""
        if is_pipe(path):
            return {"size": None}
        try:
            if not is_remote(path):
                return local_info(Path(path).stat())
            info = self.info_if_present(path, fresh=fresh)
        except (OSError, ValueError) as error:
            raise cannot_open(path, _cause_of(error)) from error
        if info is None:
            raise cannot_open(path, "no such file")
        return info

    def info_if_present(self, url: str, *, fresh: bool = False) -> Info | None:
        """Do as `info` does for a remote file, but return None if there is none."""
        return self._ask_about(url) if fresh else self.looked_up(url, lambda: self._ask_about(url))

    def looked_up(self, question: Hashable, ask: Callable[[], T]) -> T:
        """Return the answer to a question about files, which `looking_up_once` may remember."""
        if (known := self._look_ups.known) is None:
            return ask()
        if question not in known:
            known[question] = ask()
        return cast(T, known[question])

    @contextmanager
    def looking_up_once(self) -> Iterator[None]:
        """Ask about each file once during a block, however many steps of a setup need it."""
        before = self._look_ups.known
        self._look_ups.known = {} if before is None else before
        try:
            yield
        finally:
            self._look_ups.known = before

    def check_member_size(self, size: int, name: str) -> None:
        """Refuse a part of a file that would be over `max_member_size` once unpacked."""
        if size > self.max_member_size:
            raise self._too_large(size, name, "member")

    def check_file_size(self, size: int, path: str) -> None:
        """Refuse a sample's file that is over `max_member_size`."""
        if size > self.max_member_size:
            raise self._too_large(size, path, "file")

    def _too_large(self, size: int, name: str, kind: str) -> BadSampleError:
        detail = f"{size:,} bytes, and `max_member_size` is {self.max_member_size:,}"
        return BadSampleError(name, f"{kind} too large", detail)

    def _ask_about(self, url: str) -> Info | None:
        filesystem, inner = self.filesystem(url)
        try:  # Over HTTP, fsspec's `exists` starts a download, and answers no during an outage.
            answer = ask_for_info(filesystem, url, inner)
        except ABSENT:
            return None
        return {key: answer[key] for key in ("size", *_REVISION_KEYS) if key in answer}


class RangeFile(io.BufferedIOBase):
    """A seekable binary file over any source of byte ranges. It has no buffer of its own.

    Args:
        read: Returns `count` bytes from `start`, fewer at the end, and all the rest for -1.
        size: Returns the file's length. It is called only to seek from the end.
        close: Releases the source.
    """

    def __init__(
        self,
        read: Callable[[int, int], bytes],
        size: Callable[[], int],
        close: Callable[[], None] = lambda: None,
    ) -> None:
        self._read, self._size, self._close = read, size, close
        self._position = 0

    @override
    def readable(self) -> bool:
        return True

    @override
    def seekable(self) -> bool:
        return True

    @override
    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        if whence == io.SEEK_END:
            offset += self._size()
        elif whence == io.SEEK_CUR:
            offset += self._position
        if offset < 0:
            raise ValueError(f"negative position {offset}")
        self._position = offset
        return offset

    @override
    def read(self, size: int | None = -1, /) -> bytes:
        data = self._read(self._position, -1 if size is None or size < 0 else size)
        self._position += len(data)
        return data

    read1 = read

    @override
    def close(self) -> None:
        self._close()
        super().close()


@contextmanager
def as_bad_sample(path: str) -> Iterator[None]:
    """Blame a sample's file for a failure to read it during a block."""
    try:
        yield
    except ABSENT as error:
        raise BadSampleError(path, "missing file") from error
    except (OSError, ValueError) as error:  # ValueError: a NUL in the name.
        if getattr(error, "errno", None) in _MACHINE_FAULTS:
            raise
        raise BadSampleError(path, "unreadable file", str(error)) from error


def open_local(path: str) -> tuple[io.FileIO, os.stat_result]:
    """Open a file and return it with its status. A pipe or a device raises, where it would hang."""
    file = io.FileIO(path, opener=lambda name, flags: os.open(name, flags | _WITHOUT_WAITING))
    if not stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
        file.close()
        raise OSError(errno.EINVAL, "it is a pipe or a device, not a file")
    return file, status


@contextmanager
def publish(path: Path, *, private: bool = False, has_rivals: bool = False) -> Iterator[Path]:
    """Yield a draft of a local file or folder, which is renamed to `path` if the block ends well.

    Args:
        path: The final name. The draft is `path` with `.partial` added, and replaces any file that
            a killed process has left there.
        private: Create the draft as a file that only its owner can read.
        has_rivals: Give the draft a random name, as others may be writing the same path.
    """
    draft = Path(f"{path}.{uuid.uuid4().hex}.partial" if has_rivals else f"{path}.partial")
    try:
        if not draft.is_dir():
            draft.unlink(missing_ok=True)
        if private:
            draft.touch(0o600)
        yield draft
        draft.replace(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        draft.unlink(missing_ok=True)


@contextmanager
def writing(path: str) -> Iterator[None]:
    """Turn a failure to write during a block into an error that names the place."""
    try:
        yield
    except (OSError, NotImplementedError) as error:
        cause = getattr(error, "strerror", None) or repr(error)
        raise LitDataError(
            f"Cannot write {path}: {cause}. Choose a place that is writable and has room."
        ) from error


def cannot_open(path: str, cause: str) -> LitDataError:
    """Return the error for a file that the whole data set depends on."""
    return NoDataError(f"Cannot open {path}: {cause}. Check the path.")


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


def is_gzip(file: IO[bytes]) -> bool:
    """Tell whether a newly opened file is gzipped, and rewind it."""
    magic = file.read(len(_GZIP_MAGIC))
    file.seek(0)
    return magic == _GZIP_MAGIC


def cannot_decompress(path: str, cause: Exception) -> LitDataError:
    """Return the error for a damaged gzip file."""
    return LitDataError(f"Cannot decompress {path}: {cause}. Copy or download it again.")
