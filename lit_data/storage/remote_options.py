"""What fsspec is given for a URL: the user's options for its protocol, and our defaults."""

import inspect
import os
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import fsspec

from lit_data.storage.overlap import IN_FLIGHT

HTTP_PATIENCE = 60.0

_PROTOCOLS = frozenset(fsspec.available_protocols())
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
_ESCAPED_URL = re.compile(r"(?:[\w.~:/?@!$&'()*+,;=\[\]-]|%[0-9a-fA-F]{2})+", re.ASCII)
_ONLY_FOR_HTTP = ("headers", "auth", "cookies", "proxy", "ssl", "timeout", "encoded")


def is_http(url: str) -> bool:
    """Tell whether a URL is a web server's."""
    return url.startswith(("http://", "https://"))


def with_defaults(url: str, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return those of the user's `storage_options` that are for a URL, and what else it needs."""
    if "::" in url.partition("?")[0]:  # fsspec deals those of a chained URL out itself.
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
    # botocore would keep to 10 requests at a time.
    config = {"max_pool_connections": 2 * IN_FLIGHT, **(options.get("config_kwargs") or {})}
    return options | {"config_kwargs": config}


def _for_http(url: str, options: dict[str, Any]) -> dict[str, Any]:
    from aiohttp import ClientTimeout  # Slow to import, and local data never needs it.

    session = {
        # aiohttp limits the whole request, which fails large downloads.
        "timeout": ClientTimeout(total=None, sock_connect=HTTP_PATIENCE, sock_read=HTTP_PATIENCE),
        # With this it also searches for a .netrc file before every request.
        "trust_env": any(map(os.environ.get, _PROXY_VARIABLES)),
        "requote_redirect_url": False,
    }
    # It would spell some escapes otherwise, and the signature would no longer match.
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
