"""A real HTTP server and a real S3 server on loopback, which count requests and fail on demand."""

import threading
import time
import uuid
from collections import Counter, defaultdict
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

import pytest
from werkzeug.exceptions import HTTPException, NotFound
from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.utils import send_from_directory
from werkzeug.wrappers import Request, Response


class _QuietHandler(WSGIRequestHandler):
    def log(self, *_):
        pass


class Server:
    """Stands between the socket and a WSGI application.

    Attributes:
        downloads: GETs of whole objects, by file name.
        ranges: GETs of byte ranges.
        look_ups: HEADs.
        sent: The bytes of the answers to GETs.
        most_at_once: The most requests that were being held at one time.
        targets: Each request's path and query, or for a proxy its URL, as they were sent.
        passwords: Those that requests came with.
        delay: Seconds for which each request is held.
        stalled: Set once a download that `stall` named has stopped half way.
    """

    def __init__(self, application):
        self._application = application
        self._socket = make_server("127.0.0.1", 0, self, True, request_handler=_QuietHandler)
        self.address = f"http://127.0.0.1:{self._socket.server_port}"
        self._counting = threading.Lock()
        self.reset()
        threading.Thread(target=self._socket.serve_forever, daemon=True).start()

    def reset(self):
        self.downloads, self.ranges, self.look_ups = Counter(), Counter(), Counter()
        self.stalled, self._released = threading.Event(), threading.Event()
        self._faults, self.targets, self.passwords = defaultdict(list), [], set()
        self.sent, self.delay, self.most_at_once, self._held = Counter(), 0, 0, 0

    def drop(self, name, times=1):
        """Close the connection half way through the next downloads of a file."""
        self._faults[name, "GET"] += ["drop"] * times

    def stall(self, name):
        """Stop half way through the next download of a file, until `release`."""
        self._faults[name, "GET"].append("stall")

    def hang(self, name, method="GET"):
        """Leave the next request for a file unanswered, until `release`."""
        self._faults[name, method].append("hang")

    def trickle(self, name):
        """Send the next answer about a file in 40 pieces, over two seconds."""
        self._faults[name, "GET"].append("trickle")

    def garble(self, name):
        """Send the next answer about a file with its bytes in reverse."""
        self._faults[name, "GET"].append("garble")

    def release(self):
        """Drop the stalled downloads, as the end of a test does."""
        self._released.set()

    def refuse(self, name, status, times=1, retry_after=None):
        """Answer the next requests for a file with an error."""
        self._refusal = {"Retry-After": retry_after} if retry_after else {}
        for method in ("HEAD", "GET"):
            self._faults[name, method] += [status] * times

    @contextmanager
    def for_one_test(self):
        self.reset()
        yield self
        self.release()

    def __call__(self, environment, start_response):
        request = Request(environment)
        name = request.path.rpartition("/")[2]
        with self._counting:
            self.targets.append(environment["RAW_URI"])
            self.passwords.add(getattr(request.authorization, "password", None))
            if request.method == "HEAD":
                self.look_ups[name] += 1
            elif request.method == "GET" and "list-type" not in request.args:
                (self.ranges if request.range else self.downloads)[name] += 1
            faults = self._faults[name, request.method]
            fault = faults.pop(0) if faults else None
        if isinstance(fault, int):
            return Response(status=fault, headers=self._refusal)(environment, start_response)
        self._hold(fault == "hang")
        body = self._application(environment, start_response)
        if fault in ("drop", "stall"):
            return self._first_half(b"".join(body), fault == "stall")
        if fault == "trickle":
            body = self._in_pieces(b"".join(body))
        return self._counted([b"".join(body)[::-1]] if fault == "garble" else body, name)

    def _hold(self, until_released):
        released = self._released
        if until_released:
            self.stalled.set()
            released.wait()
        elif self.delay:
            with self._counting:
                self._held += 1
                self.most_at_once = max(self.most_at_once, self._held)
            time.sleep(self.delay)
            with self._counting:
                self._held -= 1

    def _counted(self, body, name):
        sent = self.sent
        for chunk in body:
            with self._counting:
                sent[name] += len(chunk)
            yield chunk
        getattr(body, "close", lambda: None)()

    def _in_pieces(self, content):
        for piece in range(40):
            time.sleep(0.05)
            yield content[piece * len(content) // 40 : (piece + 1) * len(content) // 40]

    def _first_half(self, content, stall):
        released = self._released
        yield content[: len(content) // 2]
        if stall:
            self.stalled.set()
            released.wait()
        raise ConnectionError


class HttpServer(Server):
    """Serves folders. With `seekable` off it sends neither lengths nor ranges.

    With `takes_ranges` off it sends lengths, and the whole file whatever was asked for. `etags`
    is an iterator of what is put before each answer's `ETag`, as by a site's several replicas.
    With `has_validators` off it sends no `ETag` and no time.
    """

    storage_options: ClassVar[dict] = {}

    def __init__(self):
        self._folders = {}
        super().__init__(self._send_file)

    def reset(self):
        super().reset()
        self.seekable = self.takes_ranges = self.has_validators = True
        self.etags = None

    def serve(self, folder):
        """Return the URL of a folder."""
        name = uuid.uuid4().hex
        self._folders[name] = Path(folder)
        return f"{self.address}/{name}"

    def _send_file(self, environment, start_response):
        name, _, path = Request(environment).path[1:].partition("/")
        try:
            folder = self._folders[name]
            conditional = self.seekable and self.takes_ranges
            response = send_from_directory(folder, path, environment, conditional=conditional)
            if self.etags:
                response.set_etag(f"{next(self.etags)}-{response.get_etag()[0]}")
            if not self.has_validators:
                del response.headers["ETag"], response.headers["Last-Modified"]
            if not self.seekable:
                del response.headers["Content-Length"]
        except KeyError:
            response = NotFound()
        except HTTPException as error:
            response = error
        return response(environment, start_response)


class S3Server(Server):
    """moto's S3."""

    def __init__(self):
        import boto3
        from moto.server import create_backend_app

        super().__init__(create_backend_app("s3"))
        self.storage_options = {
            "key": "testing",
            "secret": "testing",
            "endpoint_url": self.address,
            "client_kwargs": {"region_name": "us-east-1"},
        }
        self.client = boto3.client(
            "s3",
            endpoint_url=self.address,
            region_name="us-east-1",
            aws_access_key_id="testing",
            aws_secret_access_key="testing",
        )

    def serve(self, folder, bucket=None):
        """Upload a folder to a bucket, and return the bucket's URL."""
        bucket = bucket or uuid.uuid4().hex
        self.client.create_bucket(Bucket=bucket)
        for path in Path(folder).rglob("*"):
            if path.is_file():
                key = path.relative_to(folder).as_posix()
                self.client.put_object(Bucket=bucket, Key=key, Body=path.read_bytes())
        return f"s3://{bucket}"


_running = {}


def _for_one_test(kind):
    if kind not in _running:
        _running[kind] = kind()
    return _running[kind].for_one_test()


@pytest.fixture
def http_server():
    with _for_one_test(HttpServer) as server:
        yield server


@pytest.fixture
def s3_server():
    with _for_one_test(S3Server) as server:
        yield server
