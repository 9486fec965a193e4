"""Marking cached files as in use, so that clearing the cache leaves them to the jobs that run."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import IO

if sys.platform != "win32":  # Windows itself refuses to remove a file that is open.
    import fcntl


def hold(file: IO[bytes]) -> bool:
    """Keep a file for as long as it is open or mapped. Return False if it is being removed."""
    if sys.platform != "win32":
        with suppress(OSError):  # Not every file system has locks.
            if not _try_lock(file, fcntl.LOCK_SH):
                return False
    return os.fstat(file.fileno()).st_nlink > 0


def remove_unless_held(path: Path) -> bool:
    """Remove a file that no process holds, and tell whether it was removed."""
    if sys.platform == "win32":
        path.unlink()
        return True
    with path.open("r+b") as file:  # NFS gives exclusive locks only to writers.
        if free := _try_lock(file, fcntl.LOCK_EX):
            path.unlink()
    return free


def _try_lock(file: IO[bytes], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
