"""The options that the commands share."""

import argparse
from pathlib import Path
from statistics import mean

from PIL import Image

from benchmarks.versions import commit_named

_MOST_PHOTOS = 2000


def photos_in(folder: str) -> list[Path]:
    """List the JPEG files in a folder and below it."""
    found = Path(folder).absolute().rglob("[!.]*")
    photos = sorted(path for path in found if path.suffix.lower() in (".jpg", ".jpeg"))
    if not photos:
        raise argparse.ArgumentTypeError(f"{folder} holds no JPEG files")
    return photos[:_MOST_PHOTOS]


def positive(text: str) -> int:
    """Read a count."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parser_for(module: str, description: str | None) -> argparse.ArgumentParser:
    """Return a parser whose help keeps the lines of its description."""
    layout = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(f"python -m {module}", None, description, formatter_class=layout)


def add_photos(parser: argparse.ArgumentParser) -> None:
    """Ask for the photos."""
    parser.add_argument("photos", type=photos_in, help="a folder of real JPEG photos")


def add_against(parser: argparse.ArgumentParser, description: str) -> None:
    """Offer another commit to compare with."""
    parser.add_argument("--against", type=commit_named, metavar="COMMIT", help=description)


def add_data(parser: argparse.ArgumentParser) -> None:
    """Offer to keep the inputs."""
    description = "keep the generated inputs here for later runs; by default they are temporary"
    parser.add_argument("--data", type=Path, metavar="FOLDER", help=description)


def add_turn_options(parser: argparse.ArgumentParser) -> None:
    """Offer the loaders' shape, and the number and length of their turns."""
    parser.add_argument("--workers", type=positive, default=2)
    parser.add_argument("--batch-size", type=positive, default=4)
    add_rounds(parser)


def add_rounds(parser: argparse.ArgumentParser) -> None:
    """Offer the number and length of the turns."""
    parser.add_argument("--rounds", type=positive, default=3, help="turns to take the median of")
    parser.add_argument("--seconds", type=float, default=2, help="the least length of a turn")


def describe(options: argparse.Namespace) -> str:
    """Say what was measured on, and for how long."""
    megapixels = mean(map(_pixels_of, options.photos)) / 1e6
    return (
        f"{len(options.photos):,} photos of {megapixels:.2f} megapixels on average, "
        f"{options.workers} workers, batches of {options.batch_size}, "
        f"medians of {options.rounds} turns of {options.seconds:g} s."
    )


def _pixels_of(photo: Path) -> int:
    with Image.open(photo) as image:
        return image.width * image.height
