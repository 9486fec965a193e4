"""What the converters share: an output folder that is whole or absent, and a report."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from lit_data.cli.output import blaming_output
from lit_data.errors import BadSampleError, LitDataError
from lit_data.storage.files import whole_or_absent

REPORT_NAME = "conversion.json"
_FORMAT_VERSION = 1


@contextmanager
def new_folder(output: Path) -> Iterator[Path]:
    """Yield a folder to fill, which takes the name `output` only if the block ends well."""
    output = output.resolve()
    with blaming_output(output):
        _claim(output)
        with whole_or_absent(output) as partial:
            yield partial
            if output.exists():
                output.rmdir()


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


def _claim(output: Path) -> None:
    if (partial := Path(f"{output}.partial")).exists():
        raise LitDataError(
            f"{partial} exists: another conversion is running, or one was killed. "
            "Wait for it, or remove that folder."
        )
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise LitDataError(f"{output} exists already. Remove it, or choose another output folder.")
    if output.is_mount() or output == Path.cwd():  # The finished folder could not take its place.
        raise LitDataError(
            f"{output} is a mount point or the working directory. Choose an "
            "output folder within it."
        )

    partial.mkdir(parents=True)  # Of two that race, one fails here and removes nothing.
