import threading
import time
from contextlib import contextmanager, suppress


def cached_files(cache_dir, pattern="*.*"):
    shards = cache_dir / "shards"
    return sorted([*shards.glob(pattern), *shards.glob(f"unfinished/{pattern}")])


def wait_until(condition, patience=60):
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


@contextmanager
def watched_size(cache_dir):
    """Yield a list that gains the bytes in the shard cache, measured over and over."""
    sizes, stopped = [], threading.Event()

    def measure():
        paths = cached_files(cache_dir)
        with suppress(FileNotFoundError):  # Then it was no snapshot.
            size = sum(path.stat().st_size for path in paths)
            if paths == cached_files(cache_dir):
                sizes.append(size)

    def watch():
        while not stopped.wait(0.003):
            measure()

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield sizes
    finally:
        stopped.set()
        thread.join()
        measure()
