"""`lit-data cache`: showing and clearing indexes, downloads and decoded pixels."""

import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import get_args

from lit_data.cli.output import counted, show, table
from lit_data.cli.parser import Parser
from lit_data.progress import in_bytes
from lit_data.storage.cache_folder import CachedFile, CachePart, cached_files, remove
from lit_data.storage.files import default_cache_dir, resolve

_DESCRIPTION = """Show the cached indexes, shards and pixels, or clear them. Only lit_data's own
files are removed, and no index or shard that a running job is writing or has mapped. Given --config
or --data flags, as for `lit-data fit`, it looks at that DataModule's cache folder. Empty lock files
stay. Between nodes it needs a file system on which flock works."""
_SECONDS_IN_A_DAY = 86400


def cache(args: list[str]) -> None:
    """Run `lit-data cache`."""
    if any(arg.startswith(("-c", "--config", "--data")) for arg in args):
        # Imported late, as only this needs Lightning.
        from lit_data.cli.config import parse, tool_parser
        from lit_data.modules.run import run_of

        options, data = parse(_with_options(tool_parser("cache", _DESCRIPTION)), args)
        folders = run_of(data).cache_folders()
    else:
        parser = _with_options(Parser(prog="lit-data cache", description=_DESCRIPTION))
        options, folders = parser.parse_args(args), [default_cache_dir()]

    for folder in [Path(resolve(options.cache_dir))] if options.cache_dir else folders:
        newest = time.time() - (options.older_than or 0) * _SECONDS_IN_A_DAY
        files = [
            file
            for file in cached_files(folder)
            if options.clear in (None, "all", file.part)
            and (options.older_than is None or file.modified < newest)
        ]
        show(*(_clear if options.clear else _describe)(folder, files))


def _with_options(parser: Parser) -> Parser:
    parser.add_argument(
        "--clear",
        nargs="?",
        const="all",
        choices=["all", *get_args(CachePart)],
        help="Remove all cached files, or one part of them.",
    )
    parser.add_argument(
        "--older_than",
        type=float,
        metavar="DAYS",
        help="Take only indexes that were built, and the rest that was last read, so long ago.",
    )
    parser.add_argument(
        "--cache_dir", type=str, help="The folder; by default LIT_DATA_CACHE, else your own."
    )
    return parser


def _describe(folder: Path, files: list[CachedFile]) -> list[str]:
    if not files:
        return [f"{folder}: nothing"]
    kinds = defaultdict(list)
    for file in files:
        kinds[f"{file.part}, {file.kind}"].append(file)
    rows = [
        (kind, counted(len(some), "file"), _size(some), f"newest {_newest(some)}")
        for kind, some in sorted(kinds.items())
    ]
    total = f"{folder}: {counted(len(files), 'file')}, {_size(files)}"
    return [total, *(f"  {line}" for line in table(rows))]


def _clear(folder: Path, files: list[CachedFile]) -> list[str]:
    removed: list[CachedFile] = []
    in_use: list[CachedFile] = []
    for file in files:
        (removed if remove(file) else in_use).append(file)
    lines = [f"{folder}: removed {counted(len(removed), 'file')}, {_size(removed)}"]
    if in_use:
        lines.append(f"  kept {counted(len(in_use), 'file')} in use, {_size(in_use)}")
    return lines


def _size(files: Iterable[CachedFile]) -> str:
    return in_bytes(sum(file.size for file in files))


def _newest(files: Iterable[CachedFile]) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(max(file.modified for file in files)))
