"""A web server on loopback that answers each request late, and counts the bytes that it sends."""

import asyncio
import multiprocessing
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from aiohttp import web


class Server(NamedTuple):
    """The URL of a folder, and a shared count of bytes."""

    url: str
    sent: Any


@contextmanager
def serving(folder: Path, latency: float) -> Iterator[Server]:
    """Serve a folder from a process of its own, with `latency` seconds for each request."""
    context = multiprocessing.get_context("fork")
    sent = context.Value("q", 0)

    async def answer(request: web.Request) -> web.Response:
        await asyncio.sleep(latency)
        if not (path := folder / request.match_info["path"]).is_file():
            raise web.HTTPNotFound
        status = path.stat()
        headers = {"ETag": str(status.st_mtime_ns)}
        if request.method == "HEAD":
            return web.Response(headers=headers | {"Content-Length": str(status.st_size)})
        start, stop, _ = request.http_range.indices(status.st_size)
        with path.open("rb") as file:  # aiohttp's own file responses cost several times the CPU.
            file.seek(start)
            body = file.read(stop - start)
        sent.value += len(body)
        if "Range" not in request.headers:
            return web.Response(body=body, headers=headers)
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
        return web.Response(body=body, status=206, headers=headers)

    def run() -> None:
        application = web.Application()
        application.router.add_get("/{path:.*}", answer)
        web.run_app(application, sock=listener, print=None)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = context.Process(target=run, daemon=True)
        process.start()
        try:
            yield Server(f"http://127.0.0.1:{listener.getsockname()[1]}", sent)
        finally:
            process.kill()
            process.join()
