"""Record new public names, runs and stores. What is recorded already stays as it is."""

import argparse
import contextlib
import os
import sys
import tempfile
from pathlib import Path

from lit_data.loading.state import FORMAT_VERSION
from tests.compatibility import fixtures, frozen_data, interface, runs, stores


def record_interface(accept_breaks):
    present = interface.describe()
    changes = interface.compare(fixtures.read(fixtures.INTERFACE), present)
    for kind, lines in changes._asdict().items():
        print(f"{len(lines)} {kind}", *lines, sep="\n  ")
    if changes.breaks and not accept_breaks:
        sys.exit("Nothing was recorded. Undo the breaks, or pass --accept-breaks.")
    fixtures.write_interface(present)


def record_new_runs():
    path = fixtures.CHECKPOINTS[FORMAT_VERSION]
    recorded = fixtures.read(path)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["LIT_DATA_CACHE"] = str(Path(folder, "cache"))
        frozen_data.write_all(Path(folder))
        for name in runs.RUNS:
            if name not in recorded:
                recorded[name] = runs.record(name, "last.ckpt")
                print(f"Recorded the run {name!r}")
        stores.record_new()
    fixtures.write_checkpoints(path, recorded)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(fixtures.COMMAND, description=__doc__)
    parser.add_argument("--accept-breaks", action="store_true", help="also record broken names")
    record_interface(parser.parse_args().accept_breaks)
    record_new_runs()
