"""Asking a server so that its faults cost time, and are never taken for the data's."""

import asyncio
import errno
import inspect
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from lit_data.errors import LitDataError
from lit_data.storage.overlap import IN_FLIGHT, waiting

T = TypeVar("T")

RETRY_DELAYS = (0.1, 0.4, 1.6, 6.4)
HTTP_PATIENCE = 60.0
SILENCE = 2.0
"""Seconds without any answer, after which a request is made a second time."""

ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)

_FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_HTTP_ABSENT = (404, 410)
_HTTP_REFUSED = (401, 403)


class RangesIgnoredError(LitDataError):
    """A web server was about to send a whole file in answer to a request for a part."""


def is_http(url: str) -> bool:
    """Tell whether a URL is a web server's."""
    return url.startswith(("http://", "https://"))


def with_defaults(url: str, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Add the settings that a URL's back end needs to the user's `storage_options`."""
    if url.startswith(("s3://", "s3a://")):  # botocore would keep to 10 requests at a time.
        config = {"max_pool_connections": 2 * IN_FLIGHT, **(options.get("config_kwargs") or {})}
        return {**options, "config_kwargs": config}
    if not is_http(url):
        return options
    from aiohttp import ClientTimeout  # Slow to import, and local data never needs it.

    # aiohttp limits the whole request, which fails large downloads.
    timeout = ClientTimeout(total=None, sock_connect=HTTP_PATIENCE, sock_read=HTTP_PATIENCE)
    return {**options, "client_kwargs": {"timeout": timeout, **options.get("client_kwargs", {})}}


def with_retries(url: str, request: Callable[[], T]) -> T:
    """Make a remote request, again after a growing pause if it fails.

    Raises:
        FileNotFoundError: At once, if the object does not exist.
        FileExistsError: At once, if it was to be new.
        NotImplementedError: At once, if the back end cannot do that, as HTTP cannot write.
        OSError: At once, if the local disk cannot take a download.
        LitDataError: If every attempt failed. An outage is never taken for a bad sample.
    """
    delays = iter(RETRY_DELAYS)
    while True:
        try:
            return request()
        except (LitDataError, FileExistsError, NotImplementedError):
            raise
        except Exception as error:  # Back ends share no base class for network faults.
            fault = _real_fault(url, error)
            if isinstance(fault, ABSENT) or getattr(fault, "errno", None) in _FULL_DISK:
                raise
            status, delay = getattr(fault, "status", None), next(delays, None)
            if delay is None or isinstance(fault, PermissionError) or status in _HTTP_REFUSED:
                # The repr of an HTTP error would show the request's headers, credentials and all.
                raise LitDataError(
                    f"Cannot read {url}: {type(fault).__name__}: {fault}. "
                    "Check the connection, the credentials and `storage_options`."
                ) from error
            time.sleep(delay)


def ask_for_info(filesystem: Any, url: str, path: str) -> Mapping[str, Any]:
    """Describe a remote file. It raises as `with_retries` does."""
    filesystem.invalidate_cache(path)  # Else s3fs answers from any earlier listing.
    return dict(_ask(filesystem, url, "info", path))


def ask_for_content(filesystem: Any, url: str, path: str, span: range | None = None) -> bytes:
    """Return a remote file, or a span of it. It raises as `with_retries` does.

    Raises:
        RangesIgnoredError: Before the rest of the file is sent.
    """
    if span is None:
        return bytes(
            _ask(filesystem, url, "cat_file", path, **_in_one_request(filesystem.__class__))
        )
    check = {"raise_for_status": _require_range} if is_http(url) else {}
    return bytes(_ask(filesystem, url, "cat_file", path, start=span.start, end=span.stop, **check))


def takes_many_requests(filesystem: Any) -> bool:
    """Tell whether a back end runs its requests on fsspec's event loop, as HTTP and S3 do."""
    return inspect.iscoroutinefunction(getattr(filesystem.cat_file, "__wrapped__", None))


def _ask(filesystem: Any, url: str, method: str, path: str, **options: Any) -> Any:
    if not takes_many_requests(filesystem):
        return with_retries(url, partial(getattr(filesystem, method), path, **options))

    def send() -> Future[Any]:
        request = getattr(filesystem, f"_{method}")(path, **options)
        return asyncio.run_coroutine_threadsafe(request, filesystem.loop)

    with waiting():
        return with_retries(url, partial(_silence.first_answer, send))


class _Silence:
    """Tells a request that hangs from one that is slow, by whether any other is being answered.

    On a busy link, asking again for everything that takes long would only make it busier.
    """

    def __init__(self) -> None:
        self._since, self._repeats = 0.0, 0

    def first_answer(self, send: Callable[[], Future[T]]) -> T:
        answered: SimpleQueue[Future[T]] = SimpleQueue()
        begun, sent = time.monotonic(), list[Future[T]]()
        try:
            while True:
                if not sent or not self._left(begun):
                    if sent:
                        self._since, self._repeats = time.monotonic(), self._repeats + 1
                    sent.append(send())
                    sent[-1].add_done_callback(answered.put)
                with suppress(Empty):
                    first = answered.get(timeout=self._left(begun))
                    self._since, self._repeats = time.monotonic(), 0
                    return first.result()
        finally:
            for request in sent:
                request.cancel()

    def _left(self, begun: float) -> float:
        """Return the seconds to wait before looking again, or 0 if it is time to ask again."""
        end = max(begun, self._since) + SILENCE * 2.0**self._repeats
        return min(max(end - time.monotonic(), 0), SILENCE)


_silence = _Silence()


async def _require_range(response: Any) -> None:
    if response.status == 200:
        response.close()
        raise RangesIgnoredError


@cache
def _in_one_request(filesystem: type) -> Mapping[str, int]:
    """Keep s3fs from asking for each file's size first, to see whether to fetch it in parts."""
    read = getattr(filesystem, "_cat_file", None)
    splits = read and "max_concurrency" in inspect.signature(read).parameters
    return {"max_concurrency": 1} if splits else {}


def _real_fault(url: str, error: Exception) -> BaseException:
    """See through fsspec's HTTP back end, which reports any failed look-up as a missing file."""
    cause = error.__cause__
    disguised = is_http(url) and isinstance(error, FileNotFoundError)
    if disguised and cause and getattr(cause, "status", None) not in _HTTP_ABSENT:
        return cause
    return error
