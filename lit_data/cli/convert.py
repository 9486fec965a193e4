"""`lit-data convert`: making a family's files from data in another format."""

from pathlib import Path

from jsonargparse import auto_cli

from lit_data.core.options import require_integer
from lit_data.errors import LitDataError, printable
from lit_data.readers.storage import Storage, is_remote, resolve


def coco_to_subject(
    instances: str, captions: str, images: str, output: str, shard_size: int = 1000
) -> None:
    """Write shards for SubjectPromptDataModule from COCO instances and captions.

    Args:
        instances: A COCO instances JSON file, with polygon or RLE masks.
        captions: A COCO captions JSON file of the same images. Each image's first one is used.
        images: The folder that the file names start from.
        output: The local folder to write the shards to.
        shard_size: Samples in a shard.
    """
    from lit_data.families.subject.from_coco import convert_coco  # Other commands are spared it.

    require_integer("shard_size", shard_size, least=1)
    if is_remote(output := resolve(output)):
        raise LitDataError(f"`output` must be a local folder; got {printable(output)}.")
    sources = resolve(instances), resolve(captions), resolve(images)
    result = convert_coco(Storage(), *sources, Path(output), shard_size)
    print(
        f"Wrote {result.samples:,} samples in {len(result.shards):,} shards to {printable(output)}"
    )
    for reason, count in result.left_out.items():
        print(f"  left out, {reason}: {count:,}")


_CONVERTERS = {"coco-to-subject": coco_to_subject}


def convert(args: list[str]) -> None:
    """Make a data family's files from another format."""
    name, description = "lit-data convert", convert.__doc__
    auto_cli(dict(_CONVERTERS), args, as_positional=False, prog=name, description=description)
