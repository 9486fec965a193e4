"""Running another commit's `lit_data` beside this checkout's."""

import argparse
import compileall
import io
import subprocess
import sys
import tarfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
_REPOSITORY = Path(__file__).parents[1]


def commit_named(name: str) -> str:
    """Return the short hash of a commit, a branch or a tag."""
    try:
        found = _git("rev-parse", "--verify", "--short", "--end-of-options", f"{name}^{{commit}}")
    except (OSError, subprocess.CalledProcessError):
        raise argparse.ArgumentTypeError(f"git finds no commit {name} in {_REPOSITORY}") from None
    return found.decode().strip()


def unpack(commit: str, folder: Path) -> Path:
    """Write a commit's package into a folder, and return that."""
    with tarfile.open(fileobj=io.BytesIO(_git("archive", commit, "lit_data"))) as archive:
        archive.extractall(folder, filter="data")
    compileall.compile_dir(folder, quiet=1)
    return folder


def switch_to(folder: Path) -> None:
    """Make `lit_data` mean the package in a folder from now on. Call it in a fork."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "lit_data"]:
        del sys.modules[name]
    sys.path.insert(0, str(folder))
    if not Path(import_module("lit_data").__file__).is_relative_to(folder):
        raise RuntimeError(f"The installed lit_data hides the one in {folder}.")


def in_version(package: Path | None, function: Callable[[], T]) -> T:
    """Call a function with an unpacked package, or for None with this checkout's. Use a fork."""
    if package:
        switch_to(package)
    return function()


def loader_options(pixel_cache: bool = False, **options: Any) -> Any:
    """Return the running version's `LoaderOptions`, with any pixel cache off unless asked for."""
    kind = import_module("lit_data").LoaderOptions
    if hasattr(kind, "pixel_cache"):
        options["pixel_cache"] = pixel_cache
    return kind(**options)


def _git(*arguments: str) -> bytes:
    command = ["git", "-C", str(_REPOSITORY), *arguments]
    return subprocess.run(command, check=True, capture_output=True).stdout
