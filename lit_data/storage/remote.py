"""Making requests through fsspec, so that a network fault is retried and never blamed on data."""

import asyncio
import errno
import inspect
import math
import os
import re
import time
from collections.abc import Callable, Coroutine, Generator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cache, partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import fsspec

from lit_data.credentials import has_secrets, without_secrets
from lit_data.errors import LitDataError, UnreachableError
from lit_data.storage.overlap import IN_FLIGHT, waiting

T = TypeVar("T")

RETRY_DELAYS = (0.1, 0.4, 1.6, 6.4)
LONGEST_WAIT = 300.0
"""The seconds that a busy server may ask one request to wait, in all."""

ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)

_FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_HTTP_ABSENT = (404, 410)
_HTTP_REFUSED = (401, 403)
_HTTP_BUSY = (429, 503)
_HTTP_PAST_THE_END = 416

SILENCE = 2.0
"""The seconds after which a silent request is sent again. They double with each repeat."""

HTTP_TIMEOUT = 60.0
"""The seconds that a web server may take to accept a connection, or to send its next bytes."""

_PROTOCOLS = frozenset(fsspec.available_protocols())
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
_ESCAPED_URL = re.compile(r"(?:[\w.~:/?@!$&'()*+,;=\[\]-]|%[0-9a-fA-F]{2})+", re.ASCII)
_ONLY_FOR_HTTP = ("headers", "auth", "cookies", "proxy", "ssl", "timeout", "encoded")


class RangesIgnoredError(LitDataError):
    """A web server was about to send a whole file in answer to a request for a part."""


class TooLargeError(LitDataError):
    """A server was about to send a file of `size` bytes, more than were wanted."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.size = size


def with_retries(url: str, request: Callable[[], T], verb: str = "read") -> T:
    """Make a remote request, again after a growing pause if it fails, or when the server says.

    Raises:
        FileNotFoundError: At once, if the object does not exist.
        EOFError: At once, if a range starts past its end.
        FileExistsError: At once, if it was to be new.
        NotImplementedError: At once, if the back end cannot do that, as HTTP cannot write.
        OSError: At once, if the local disk cannot take a download.
        MemoryError: At once, as the server is not at fault.
        UnreachableError: If every attempt failed. An outage is never taken for a bad sample.
    """
    delays, waited = iter(RETRY_DELAYS), 0.0
    while True:
        try:
            return request()
        except (LitDataError, FileExistsError, NotImplementedError, MemoryError):
            raise
        except Exception as error:  # Back ends share no base class for network faults.
            fault = _real_fault(url, error)
            status, asked = _answer_in(fault)
            if isinstance(fault, ABSENT) and not cause_to_show(url, error):
                raise FileNotFoundError(without_secrets(url)) from None
            if isinstance(fault, ABSENT) or getattr(fault, "errno", None) in _FULL_DISK:
                raise
            if status == _HTTP_PAST_THE_END:
                raise EOFError from None
            waited += asked
            delay = asked or next(delays, 0)
            if remedy := _remedy(fault, status, waited, is_last_try=not delay):
                # The repr of an HTTP error would show the request's headers, credentials and all.
                message = f"Cannot {verb} {url}: {type(fault).__name__}: {fault}. {remedy}"
                raise UnreachableError(message) from cause_to_show(url, error)
            time.sleep(delay)


def cause_to_show(url: str, error: Exception) -> Exception | None:
    """Return a library's error for a traceback, unless it would print a URL's secrets there."""
    # A plain URL may have been redirected to a signed one.
    return None if has_secrets(f"{url} {error} {error.__cause__}") else error


def ask_for_info(filesystem: Any, url: str, path: str) -> Mapping[str, Any]:
    """Describe a remote file. It raises as `with_retries` does."""
    filesystem.invalidate_cache(path)  # Else s3fs answers from any earlier listing.
    return dict(_ask(filesystem, url, "info", path))


def ask_any_replica(url: str, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Do as `ask_for_info` does on a new connection, which may reach another replica."""
    options = dict(with_defaults(url, options))
    options["headers"] = {**(options.get("headers") or {}), "Connection": "close"}
    return ask_for_info(fsspec.filesystem("http", **options), url, url)


def ask_for_content(
    filesystem: Any, url: str, path: str, span: range | None = None, most: int | None = None
) -> bytes:
    """Return a remote file, or a span of it. It raises as `with_retries` does.

    Raises:
        RangesIgnoredError: Before the rest of the file is sent.
        TooLargeError: If a web server says that it has over `most` bytes. Of such a file an object
            store sends one byte more than that.
    """
    if span is None and most is not None and not is_http(url):
        span = range(most + 1)
    if span is None:
        limit = {"raise_for_status": partial(_require_at_most, most)} if most else {}
        options = {**_in_one_request(filesystem.__class__), **limit}
        return bytes(_ask(filesystem, url, "cat_file", path, **options))
    check = {"raise_for_status": _require_range} if is_http(url) else {}
    try:
        part = _ask(filesystem, url, "cat_file", path, start=span.start, end=span.stop, **check)
    except EOFError:  # As with any range of an empty object.
        return b""
    return bytes(part)


def takes_many_requests(filesystem: Any) -> bool:
    """Tell whether a back end runs its requests on fsspec's event loop, as HTTP and S3 do."""
    return inspect.iscoroutinefunction(getattr(filesystem.cat_file, "__wrapped__", None))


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


async def _require_at_most(size: int, response: Any) -> None:
    if response.status == 200 and (response.content_length or 0) > size:
        response.close()
        raise TooLargeError(response.content_length)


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


def _answer_in(fault: BaseException) -> tuple[int | None, float]:
    """Return the HTTP status behind a fault, and the seconds that its `Retry-After` asks for."""
    response = getattr(fault.__cause__, "response", None) or getattr(fault, "response", fault)
    if isinstance(response, Mapping):  # botocore's, which s3fs gives as the cause.
        metadata = response.get("ResponseMetadata", {})
        status, headers = metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders")
    else:
        status = getattr(response, "status", None) or getattr(response, "status_code", None)
        headers = getattr(response, "headers", None)
    asked = (headers or {}).get("retry-after", "") if status in _HTTP_BUSY else ""
    with suppress(ValueError):  # There is none, or it is neither seconds nor a date.
        is_seconds = asked.isdecimal()
        seconds = (
            int(asked) if is_seconds else parsedate_to_datetime(asked).timestamp() - time.time()
        )
        return status, max(seconds, 0)
    return status, 0


def _remedy(fault: BaseException, status: int | None, waited: float, is_last_try: bool) -> str:
    """Return what the user should do, or nothing if it is worth asking again."""
    if isinstance(fault, TypeError):
        return (
            "Check `storage_options`. Those that are for one protocol of several go under its "
            "name, as in {'s3': {'profile': 'training'}}."
        )
    if isinstance(fault, ValueError) and "support range requests" in str(fault):  # From fsspec.
        return "Copy the file to disk, or use a server that answers range requests."
    if waited > LONGEST_WAIT:
        return (
            f"The server asks to wait {waited:,.0f} seconds, and the limit is {LONGEST_WAIT:g}. "
            "Try again later, with fewer workers or with credentials that allow more requests."
        )
    if is_last_try or isinstance(fault, PermissionError) or status in _HTTP_REFUSED:
        return "Check the connection, the credentials and `storage_options`."
    return ""


# Hedging: a request that seems to hang is sent again, and the first answer is taken. A request that
# is only slow must not be doubled, as that makes a busy link busier. So it counts as hanging only
# if none of its bytes have arrived for `SILENCE`, and no other request has been answered either.


class _Request(Coroutine[Any, Any, T]):
    """A back end's coroutine, which the event loop resumes whenever bytes arrive for it."""

    any_answered = 0.0

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._coroutine, self.heard = coroutine, time.monotonic()

    def send(self, value: Any) -> Any:
        self.heard = math.inf  # Time spent working, as on starting a client, does not count.
        try:
            return self._coroutine.send(value)
        finally:
            self.heard = time.monotonic()

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, Any, T]:
        return self._coroutine.__await__()


def first_answer(ask: Callable[[], Coroutine[Any, Any, T]], loop: asyncio.AbstractEventLoop) -> T:
    """Run a request on another thread's event loop, and again for as long as it hangs."""
    answers: SimpleQueue[Future[T]] = SimpleQueue()
    sent: dict[Future[T], _Request[T]] = {}

    def time_left() -> float:
        heard = max(_Request.any_answered, *(request.heard for request in sent.values()))
        return heard + SILENCE * 2.0 ** (len(sent) - 1) - time.monotonic()

    try:
        while True:
            if not sent or time_left() <= 0:
                future = asyncio.run_coroutine_threadsafe(request := _Request(ask()), loop)
                sent[future] = request
                future.add_done_callback(answers.put)
            with suppress(Empty):
                answer = answers.get(timeout=min(max(time_left(), 0), SILENCE))
                # An answer to a repeat does not count, or requests that hang together would delay
                # each other's repeats.
                if len(sent) == 1:
                    _Request.any_answered = time.monotonic()
                return answer.result()
    finally:
        for future in sent:
            future.cancel()


# What fsspec is given for a URL: the user's options for its protocol, and our defaults.


def is_http(url: str) -> bool:
    """Tell whether a URL is a web server's."""
    return url.startswith(("http://", "https://"))


def with_defaults(url: str, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return those of the user's `storage_options` that are for a URL, and what else it needs."""
    if "::" in url.partition("?")[0]:  # fsspec itself divides the options of a chained URL.
        return options
    nested = {k: v for k, v in options.items() if k in _PROTOCOLS and isinstance(v, Mapping)}
    common = {name: value for name, value in options.items() if name not in nested}
    own = nested.get(url.partition("://")[0], {})
    if is_http(url):
        return _for_http(url, {**_known_to_http(common), **own})
    if url.startswith(("s3://", "s3a://")):
        return _for_s3({**{k: v for k, v in common.items() if k not in _ONLY_FOR_HTTP}, **own})
    return {**common, **own}


def _for_s3(options: dict[str, Any]) -> dict[str, Any]:
    # By default botocore allows only 10 requests at a time.
    config = {"max_pool_connections": 2 * IN_FLIGHT, **(options.get("config_kwargs") or {})}
    return options | {"config_kwargs": config}


def _for_http(url: str, options: dict[str, Any]) -> dict[str, Any]:
    from aiohttp import ClientTimeout  # Slow to import, and local data never needs it.

    session = {
        # aiohttp limits the whole request, which fails large downloads.
        "timeout": ClientTimeout(total=None, sock_connect=HTTP_TIMEOUT, sock_read=HTTP_TIMEOUT),
        # With this it also searches for a .netrc file before every request.
        "trust_env": any(map(os.environ.get, _PROXY_VARIABLES)),
        "requote_redirect_url": False,
    }
    # aiohttp would rewrite some escapes, and a signature would no longer match.
    defaults = {"encoded": True} if "%" in url and _ESCAPED_URL.fullmatch(url) else {}
    return defaults | options | {"client_kwargs": session | dict(options.get("client_kwargs", {}))}


def _known_to_http(options: Mapping[str, Any]) -> dict[str, Any]:
    """Drop what is meant for an object store, whose keys must never reach a web server."""
    of_requests, of_sessions = _http_arguments()
    session = {k: v for k, v in (options.get("client_kwargs") or {}).items() if k in of_sessions}
    return {k: v for k, v in options.items() if k in of_requests} | {"client_kwargs": session}


@cache
def _http_arguments() -> tuple[set[str], set[str]]:
    from aiohttp import ClientSession

    takers = (
        fsspec.get_filesystem_class("http").__init__,
        ClientSession._request,
        ClientSession.__init__,
    )
    of_fsspec, of_requests, of_sessions = (
        set(inspect.signature(each).parameters) for each in takers
    )
    of_any_filesystem = {"skip_instance_cache", "use_listings_cache", "listings_expiry_time"}
    return of_fsspec | of_requests | of_any_filesystem, of_sessions
