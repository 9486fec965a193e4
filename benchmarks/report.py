"""Markdown output that can be pasted into the docs."""

import platform
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import psutil

_PACKAGES = ("lit_data", "torch", "torchvision", "numpy", "Pillow", "simplejpeg")


def print_heading(*packages: str) -> None:
    """Name the hardware and the versions, with those of some more packages."""
    cores, memory = len(psutil.Process().cpu_affinity()), psutil.virtual_memory().total / 2**30
    versions = ", ".join(f"{name} {version(name)}" for name in (*_PACKAGES, *packages))
    print(f"{_processor()}, {cores} cores, {memory:.0f} GiB, {platform.system()}.")
    print(f"Python {platform.python_version()}, {versions}.", flush=True)
    if (busy := psutil.cpu_percent(0.2)) > 25:
        print(f"Other work takes {busy:.0f}% of the CPUs, so times will be off.", file=sys.stderr)


class Table:
    """Prints its head at once and each row when it is known, aligned for the terminal too.

    Args:
        labels: The titles of the leading text columns, each with its width.
        figures: The titles of the other columns.
    """

    def __init__(self, labels: dict[str, int], figures: Sequence[str]) -> None:
        self.formats = [f"<{width}" for width in labels.values()]
        self.formats += [f">{len(title)}" for title in figures]
        print()
        self.add(*labels, *figures)
        rules = [":".rjust(len(title), "-") for title in figures]
        self.add(*("-" * width for width in labels.values()), *rules)

    def add(self, *cells: str) -> None:
        """Print a row."""
        print("|", " | ".join(map(format, cells, self.formats)), "|", flush=True)


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
