"""A fork inherits any lock that a thread holds while native libraries clean up after it."""

import ctypes
import threading
from functools import partial
from pathlib import Path

from lit_data.readers.video.timeout import call_within
from lit_data.storage.overlap import overlapped, waiting


def end_slowly():
    """Give this thread a native destructor, as OpenCV does. This one sleeps."""
    libc, key = ctypes.CDLL(None), ctypes.c_uint()
    assert not libc.pthread_key_create(ctypes.byref(key), libc.usleep)
    assert not libc.pthread_setspecific(key, ctypes.c_void_p(200_000))
    return Path(f"/proc/self/task/{threading.get_native_id()}")


def test_decoding_leaves_no_thread_that_is_still_ending():
    assert not call_within(60, end_slowly).exists()


def test_nor_do_overlapped_reads():
    def call(both, caller):
        with waiting():
            both.wait()
        return None if threading.current_thread() is caller else end_slowly()

    calls = [partial(call, threading.Barrier(2, timeout=60), threading.current_thread())] * 2
    with overlapped(calls) as results:
        (helper,) = filter(None, results)
    assert not helper.exists()
