"""`lit-data convert`: making a family's files from data in another format."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from jsonargparse import auto_cli

from lit_data.checks import PositiveInt, checked
from lit_data.cli.convert.captioned_folder import CaptionedFolder, write_metadata, write_tars
from lit_data.cli.convert.coco_to_subject import SHARD_NAME, CocoSamples
from lit_data.cli.convert.conversion import Conversion
from lit_data.cli.convert.features_to_neighbors import write_neighbors
from lit_data.cli.convert.masked_folder import MaskedFolder, Orientation
from lit_data.cli.convert.masks_to_quadruped import describe_opening, describe_restarts, write_crops
from lit_data.cli.convert.masks_to_subject import SubjectSamples, describe_selection
from lit_data.cli.output import counted, show
from lit_data.cli.parser import Parser
from lit_data.errors import LitDataError
from lit_data.families.subject.writing import write_shards
from lit_data.storage.files import Storage, is_remote, resolve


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
    checked("shard_size", shard_size, PositiveInt)
    output = _local(out)
    if existing := next(output.glob(f"{SHARD_NAME}-*.tar"), None):
        raise LitDataError(
            f"{existing} exists already. Remove the old shards, or choose another output folder."
        )
    source = CocoSamples(Storage(), resolve(instances), resolve(captions), resolve(images))
    _show_shards(source, source.write(output, shard_size), output)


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
    checked("shard_size", shard_size, PositiveInt)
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
    source, output = MaskedFolder(Storage(), images, masks, orientation), _local(out)
    with source.new_folder(output) as folder:
        restarts = write_crops(source, folder, output)
    show(f"Wrote {counted(source.count, 'crop')} to {output}", *source.report())
    show(*describe_restarts(restarts), *describe_opening(source.storage, output))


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
    checked("shard_size", shard_size, PositiveInt)
    source, output = MaskedFolder(Storage(), images, masks, orientation), _local(out)
    samples = SubjectSamples(source, labels, captions or images)
    with source.new_folder(output) as folder:
        shards = write_shards(samples, folder, "subjects", shard_size)
    _show_shards(source, len(shards), output)
    show(*describe_selection(source.storage, output))


def features_to_neighbors(features: str, field: str, out: str, count: int = 30) -> None:
    """Write the `neighbors` file of RegionDistillDataModule from a stored vector for each image.

    Args:
        features: The folder or URL that a FeatureWriter has filled from that DataModule's sweep.
        field: The name under which `predict_step` returned the vectors.
        out: A new local JSON file.
        count: How many of the nearest by cosine each image gets, itself included.
    """
    checked("count", count, PositiveInt)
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
    with source.new_folder(output) as folder:
        write(source, folder)
    files = ", ".join(sorted(path.name for path in output.iterdir()))
    show(f"Wrote {counted(source.count, 'sample')} to {output}: {files}", *source.report())


def _show_shards(source: Conversion, shards: int, output: Path) -> None:
    written = f"{counted(source.count, 'sample')} in {counted(shards, 'shard')}"
    show(f"Wrote {written} to {output}", *source.report())


def _local(out: str, kind: str = "folder") -> Path:
    if is_remote(path := resolve(out)):
        raise LitDataError(f"--out must be a local {kind}; got {path}.")
    return Path(path)
