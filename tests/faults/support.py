"""Causing faults in a forked process, and counting what they leave behind."""

import ctypes
import gc
import multiprocessing
import os
import signal
import threading
import time
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

FORK = multiprocessing.get_context("fork")
PATIENCE = 120

_NEW_USERS, _NEW_MOUNTS = 0x10000000, 0x20000
_READ_ONLY, _REMOUNT, _PRIVATE_TREE = 1, 32, 1 << 18 | 1 << 14


class Job:
    """A function running in a forked process. Whatever it starts is killed with it."""

    def __init__(self, function, *arguments):
        self._results, sender = FORK.Pipe(duplex=False)
        self.process = FORK.Process(target=_run, args=(sender, function, arguments))
        self.process.start()
        sender.close()

    def result(self):
        """Return what the function returned, or the signal that killed it. A hang fails."""
        try:
            assert self._results.poll(PATIENCE), "it hangs"
            outcome, value = self._results.recv()
        except EOFError:
            self.process.join()
            return signal.Signals(-self.process.exitcode)
        finally:
            self.end()
        if outcome == "skipped":
            pytest.skip(value)
        assert outcome == "returned", value
        return value

    def end(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()
        self._results.close()


def in_child(function, *arguments):
    return Job(function, *arguments).result()


def _run(sender, function, arguments):
    os.setpgid(0, 0)
    gc.freeze()  # Collections then pass over what pytest holds, and are quick.
    try:
        sender.send(("returned", function(*arguments)))
    except pytest.skip.Exception as skip:
        sender.send(("skipped", skip.msg))
    except BaseException:
        sender.send(("raised", traceback.format_exc()))


class SmallDisk:
    """A tmpfs over a folder, which only this process and its children see. Use it in a `Job`."""

    def __init__(self, folder, size):
        self.folder = Path(folder)
        self._libc = ctypes.CDLL(None, use_errno=True)
        user, group = os.getuid(), os.getgid()
        try:
            self._call("unshare", _NEW_USERS | _NEW_MOUNTS)
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"0 {user} 1")
            Path("/proc/self/gid_map").write_text(f"0 {group} 1")
            self._call("mount", None, b"/", None, ctypes.c_ulong(_PRIVATE_TREE), None)
            self._mount(0, f"size={size}")
        except (AttributeError, OSError) as error:
            pytest.skip(f"this system allows no private mount namespace: {error}")

    def make_read_only(self):
        self._mount(_REMOUNT | _READ_ONLY, "")

    def fill(self, leaving=0):
        status = os.statvfs(self.folder)
        (self.folder / "ballast").write_bytes(bytes(status.f_bavail * status.f_frsize - leaving))

    def free(self):
        (self.folder / "ballast").unlink()

    def _mount(self, flags, options):
        target = os.fsencode(self.folder)
        self._call("mount", b"tmpfs", target, b"tmpfs", ctypes.c_ulong(flags), options.encode())

    def _call(self, name, *arguments):
        if getattr(self._libc, name)(*arguments):
            raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def resources():
    """Count what this process holds."""
    gc.collect()
    process, mappings = psutil.Process(), Path("/proc/self/maps").read_text()
    return {
        "processes": len(process.children(recursive=True)),
        "threads": threading.active_count(),
        "descriptors": process.num_fds(),
        "shared memory": mappings.count("memfd:lit_data") + mappings.count("/dev/shm/"),
    }


@contextmanager
def nothing_leaks():
    before = resources()
    yield
    deadline = time.monotonic() + PATIENCE / 6  # A queue's thread ends a moment after its queue.
    while more := {name: n - before[name] for name, n in resources().items() if n > before[name]}:
        assert time.monotonic() < deadline, f"leaked: {more}"
        time.sleep(0.01)
