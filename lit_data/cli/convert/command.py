"""`lit-data convert`: making a family's files from data in another format."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from jsonargparse import auto_cli

from lit_data.checks import require_integer
from lit_data.cli.convert.captioned_folder import CaptionedFolder
from lit_data.cli.convert.coco_to_subject import convert_coco
from lit_data.cli.convert.destination import REPORT_NAME, describe, new_folder, write_report
from lit_data.cli.convert.folder_to_jsonl import write_metadata
from lit_data.cli.convert.folder_to_tars import write_tars
from lit_data.cli.output import counted, show
from lit_data.cli.parser import Parser
from lit_data.errors import LitDataError
from lit_data.storage.files import Storage, is_remote, resolve

_NAMED_FOR_EACH_REASON = 5


def coco_to_subject(
    instances: str, captions: str, images: str, out: str, shard_size: int = 1000
) -> None:
    """Write shards for SubjectPromptDataModule from COCO instances and captions.

    Args:
        instances: A COCO instances JSON file, with polygon or RLE masks.
        captions: A COCO captions JSON file of the same images. Each image's first one is used.
        images: The folder that the file names start from.
        out: The local folder to write the shards to.
        shard_size: Samples in a shard.
    """
    require_integer("shard_size", shard_size, least=1)
    folder, sources = _local(out), (resolve(instances), resolve(captions), resolve(images))
    samples, shards, left_out = convert_coco(Storage(), *sources, folder, shard_size)
    show(f"Wrote {counted(samples, 'sample')} in {counted(shards, 'shard')} to {folder}")
    for reason, count in left_out.items():
        show(f"  left out, {reason}: {count:,}")


def folder_to_jsonl(folder: str, out: str, caption_suffix: str = ".txt") -> None:
    """Write a `meta_folder` for TextToImageDataModule or SuperResolutionDataModule.

    Args:
        folder: Images at any depth, each with its caption beside it: a.txt or a.jpg.txt for a.jpg.
            They are not copied.
        out: A new local folder for the JSONL files.
        caption_suffix: How the names of the caption files end.
    """
    source = CaptionedFolder(Storage(), resolve(folder), caption_suffix, ["images"])
    _convert_folder(source, _local(out), write_metadata)


def folder_to_tars(
    folder: str, out: str, caption_suffix: str = ".txt", shard_size: int = 1000
) -> None:
    """Write tars and the manifests images.tsv and videos.tsv for TarCaptionDataModule.

    Args:
        folder: Images and videos at any depth, each with its caption beside it: a.txt or a.jpg.txt
            for a.jpg. They are copied as they are.
        out: A new local folder.
        caption_suffix: How the names of the caption files end.
        shard_size: The most files in a tar. A tar also ends once it has 1 GiB.
    """
    require_integer("shard_size", shard_size, least=1)
    source = CaptionedFolder(Storage(), resolve(folder), caption_suffix, ["images", "videos"])
    _convert_folder(source, _local(out), partial(write_tars, shard_size=shard_size))


_CONVERTERS: dict[str, Any] = {
    "folder-to-jsonl": folder_to_jsonl,
    "folder-to-tars": folder_to_tars,
    "coco-to-subject": coco_to_subject,
}


def convert(args: list[str]) -> None:
    """Make a data family's files from another format."""
    settings: dict[str, Any] = {"prog": "lit-data convert", "description": convert.__doc__}
    auto_cli(_CONVERTERS, args, as_positional=False, parser_class=Parser, **settings)


def _convert_folder(
    source: CaptionedFolder, output: Path, write: Callable[[CaptionedFolder, Path], None]
) -> None:
    with new_folder(output) as folder:
        write(source, folder)
        source.require_samples()
        write_report(folder, source.count, source.left_out)
    files = ", ".join(sorted(path.name for path in output.iterdir()))
    show(f"Wrote {counted(source.count, 'sample')} to {output}: {files}")
    if source.left_out:
        show(*describe(source.left_out, _NAMED_FOR_EACH_REASON))
        show(f"{REPORT_NAME} names all {len(source.left_out):,} files that were left out.")


def _local(out: str) -> Path:
    if is_remote(path := resolve(out)):
        raise LitDataError(f"--out must be a local folder; got {path}.")
    return Path(path)
