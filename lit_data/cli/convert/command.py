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
from lit_data.cli.convert.features_to_neighbors import write_neighbors
from lit_data.cli.convert.folder_to_jsonl import write_metadata
from lit_data.cli.convert.folder_to_tars import write_tars
from lit_data.cli.convert.masked_folder import MaskedFolder
from lit_data.cli.convert.masked_image import Orientation
from lit_data.cli.convert.masks_to_quadruped import describe_opening, describe_restarts, write_crops
from lit_data.cli.convert.masks_to_subject import SubjectSamples, describe_selection
from lit_data.cli.convert.source_folder import SourceFolder
from lit_data.cli.output import counted, show
from lit_data.cli.parser import Parser
from lit_data.errors import LitDataError
from lit_data.families.subject.writing import write_shards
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


def masks_to_quadruped(
    images: str, masks: str, out: str, orientation: Orientation = "auto"
) -> None:
    """Write crops for QuadrupedDataModule from images and their foreground masks.

    Args:
        images: Single images, or a subfolder of frames for each sequence.
        masks: A mask at each image's place: a.png, a_mask.png or a.jpg.png for a.jpg. It may be
            the images' folder.
        out: A new local folder. Its name is the category's.
        orientation: Whether masks were drawn on the upright or the stored pixels, for photos
            whose metadata turns them and whose size does not tell. With auto they are left out.
    """
    source, output = MaskedFolder(Storage(), images, masks), _local(out)
    with new_folder(output) as folder:
        restarts = write_crops(source, folder, output, orientation)
        write_report(folder, source.count, source.left_out)
    show(f"Wrote {counted(source.count, 'crop')} to {output}")
    _show_left_out(source)
    splits = describe_restarts(restarts, _NAMED_FOR_EACH_REASON)
    show(*splits, *describe_opening(source.storage, output))


def masks_to_subject(
    images: str,
    masks: str,
    labels: str,
    out: str,
    captions: str | None = None,
    shard_size: int = 1000,
    orientation: Orientation = "auto",
) -> None:
    """Write shards for SubjectPromptDataModule from images, instance masks, labels and captions.

    Args:
        images: Images at any depth.
        masks: A palette or grey map of ids at each image's place: a.png, a_mask.png or a.jpg.png
            for a.jpg. 0 is the background. It may be the images' folder.
        labels: A JSON file that maps ids to names for all images, or a folder with a.json for
            each a.jpg. An id whose name is null becomes background.
        out: A new local folder.
        captions: The folder with a.txt or a.jpg.txt for each a.jpg; by default the images'.
        shard_size: Samples in a shard.
        orientation: Whether masks were drawn on the upright or the stored pixels, for photos
            whose metadata turns them and whose size does not tell. With auto they are left out.
    """
    require_integer("shard_size", shard_size, least=1)
    source, output = MaskedFolder(Storage(), images, masks), _local(out)
    samples = SubjectSamples(source, labels, captions or images, orientation)
    with new_folder(output) as folder:
        shards = write_shards(samples, folder, "subjects", shard_size)
        write_report(folder, source.count, source.left_out)
    show(f"Wrote {counted(source.count, 'sample')} in {counted(len(shards), 'shard')} to {output}")
    _show_left_out(source)
    show(*describe_selection(source.storage, output))


def features_to_neighbors(features: str, field: str, out: str, count: int = 30) -> None:
    """Write the `neighbors` file of RegionDistillDataModule from a stored vector for each image.

    Args:
        features: The folder or URL that a FeatureWriter has filled from that DataModule's sweep.
        field: The name under which `predict_step` returned the vectors.
        out: A new local JSON file.
        count: How many of the nearest by cosine each image gets, itself included.
    """
    require_integer("count", count, least=1)
    output = _local(out, "file")
    images = write_neighbors(Storage(), resolve(features), field, output, count)
    show(f"Wrote the {min(count, images)} nearest of {counted(images, 'image')} to {output}")


_CONVERTERS: dict[str, Any] = {
    "folder-to-jsonl": folder_to_jsonl,
    "folder-to-tars": folder_to_tars,
    "coco-to-subject": coco_to_subject,
    "masks-to-subject": masks_to_subject,
    "masks-to-quadruped": masks_to_quadruped,
    "features-to-neighbors": features_to_neighbors,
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
    _show_left_out(source)


def _show_left_out(source: SourceFolder) -> None:
    if source.left_out:
        show(*describe(source.left_out, _NAMED_FOR_EACH_REASON))
        show(f"{REPORT_NAME} names all {len(source.left_out):,} files that were left out.")


def _local(out: str, kind: str = "folder") -> Path:
    if is_remote(path := resolve(out)):
        raise LitDataError(f"--out must be a local {kind}; got {path}.")
    return Path(path)
