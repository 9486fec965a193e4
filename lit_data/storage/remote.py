"""Asking a server so that its faults cost time, and are never taken for the data's."""

import errno
import inspect
import time
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, TypeVar

import fsspec

from lit_data.errors import LitDataError
from lit_data.storage.hedging import first_answer
from lit_data.storage.overlap import IN_FLIGHT, waiting

T = TypeVar("T")

RETRY_DELAYS = (0.1, 0.4, 1.6, 6.4)
HTTP_PATIENCE = 60.0

ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)

_PROTOCOLS = frozenset(fsspec.available_protocols())
_FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_HTTP_ABSENT = (404, 410)
_HTTP_REFUSED = (401, 403)


class RangesIgnoredError(LitDataError):
    """A web server was about to send a whole file in answer to a request for a part."""


def is_http(url: str) -> bool:
    """Tell whether a URL is a web server's."""
    return url.startswith(("http://", "https://"))


def with_defaults(url: str, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return those of the user's `storage_options` that are for a URL, and what else it needs."""
    options = _of_protocol(url, options)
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
            if isinstance(fault, TypeError):
                raise LitDataError(
                    f"Cannot read {url}: {fault}. Check `storage_options`. Those that are for one "
                    "protocol of several go under its name, as in {'s3': {'profile': 'training'}}."
                ) from error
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


def _of_protocol(url: str, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Unpack the options that stand under the URL's protocol, and drop those of other protocols."""
    if "::" in url.partition("?")[0]:  # fsspec deals those of a chained URL out itself.
        return options
    nested = {k: v for k, v in options.items() if k in _PROTOCOLS and isinstance(v, Mapping)}
    common = {name: value for name, value in options.items() if name not in nested}
    return common | dict(nested.get(url.partition("://")[0], {}))


def _ask(filesystem: Any, url: str, method: str, path: str, **options: Any) -> Any:
    if not takes_many_requests(filesystem):
        return with_retries(url, partial(getattr(filesystem, method), path, **options))

    request = partial(getattr(filesystem, f"_{method}"), path, **options)
    with waiting():
        return with_retries(url, partial(first_answer, request, filesystem.loop))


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
