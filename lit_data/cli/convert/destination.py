"""What the converters share: an output folder that is whole or absent, and a report."""

import json
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from lit_data.errors import BadSampleError, LitDataError, printable

REPORT_NAME = "conversion.json"
_FORMAT_VERSION = 1


@contextmanager
def new_folder(output: Path) -> Iterator[Path]:
    """Yield a folder to fill, which takes the name `output` only if the block ends well."""
    output = output.resolve()
    partial = output.parent / f"{output.name}.partial"
    with blaming_output(output):
        _require_unused(output, partial)
        partial.mkdir(parents=True)
        try:
            yield partial
            if output.exists():
                output.rmdir()
            partial.rename(output)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def blaming_output(output: Path) -> Iterator[None]:
    """Turn a failure to write, such as a full disk, into an error that names the folder."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise LitDataError(f"Cannot write to {printable(str(output))}: {cause}.") from error


def write_report(folder: Path, samples: int, left_out: Sequence[BadSampleError]) -> None:
    """Store the output's version, and every file that is not in it."""
    report = {
        "lit_data_format": _FORMAT_VERSION,
        "samples": samples,
        "left_out": [{"file": e.source, "reason": e.reason, "detail": e.detail} for e in left_out],
    }
    (folder / REPORT_NAME).write_text(json.dumps(report, indent=1) + "\n")


def describe(left_out: Sequence[BadSampleError], examples: int) -> list[str]:
    """Return lines that count files by reason, and name the first few of each."""
    lines = []
    for reason, count in Counter(error.reason for error in left_out).most_common():
        named = sorted(str(error) for error in left_out if error.reason == reason)[:examples]
        lines += [f"  left out, {reason}: {count:,}", *(f"    {text}" for text in named)]
    return lines


def _require_unused(output: Path, partial: Path) -> None:
    if partial.exists():
        raise LitDataError(
            f"{printable(str(partial))} exists: another conversion is running, or one was killed. "
            "Wait for it, or remove that folder."
        )
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise LitDataError(
            f"{printable(str(output))} exists already. Remove it, or choose another output folder."
        )
    if output.is_mount() or output == Path.cwd():  # The finished folder could not take its place.
        raise LitDataError(
            f"{printable(str(output))} is a mount point or the working directory. Choose an "
            "output folder within it."
        )
