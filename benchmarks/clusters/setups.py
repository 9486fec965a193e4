"""Seconds to set up a manifest of remote TSVs, the first time and with its index cached."""

import tempfile
import time
from argparse import Namespace
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.clusters.server import serving
from benchmarks.processes import in_fork
from benchmarks.report import Table
from benchmarks.versions import loader_options
from lit_data import TarCaptionDataModule
from lit_data.writers import write_tsv

ROWS_A_TABLE = 100


def report(options: Namespace) -> None:
    """Print the table."""
    table = Table({"Tables": 6}, ("First setup, s", "Cached, s"))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for number in range(options.tables):
            rows = range(ROWS_A_TABLE)
            cells = [{"tar": f"{number}.tar", "file": f"{n}.jpg", "caption": "A"} for n in rows]
            write_tsv(folder / f"{number}.tsv", cells)
            (folder / f"{number}.tar").touch()  # A setup opens none.
        with serving(folder, options.latency) as server:
            for count in (options.tables // 4, options.tables // 2, options.tables):
                write_tsv(folder / "manifest.tsv", [{"tsv": f"{n}.tsv"} for n in range(count)])
                set_up = partial(_seconds, f"{server.url}/manifest.tsv", folder / f"cache {count}")
                first, *later = (in_fork(set_up) for _ in range(1 + options.rounds))
                table.add(f"{count:,}", f"{first:.2f}", f"{median(later):.2f}")


def _seconds(manifest: str, cache: Path) -> float:
    started = time.perf_counter()
    TarCaptionDataModule(manifest, loader=loader_options(cache_dir=cache)).setup("fit")
    return time.perf_counter() - started
