"""`lit-data convert`: making a family's files from data in another format."""

from typing import Any

from jsonargparse import auto_cli

from lit_data.cli.convert.captioned_folder import folder_to_jsonl, folder_to_tars
from lit_data.cli.convert.coco_to_subject import coco_to_subject
from lit_data.cli.convert.features_to_neighbors import features_to_neighbors
from lit_data.cli.convert.masks_to_quadruped import masks_to_quadruped
from lit_data.cli.convert.masks_to_subject import masks_to_subject
from lit_data.cli.parser import Parser

# A converter's arguments are its flags, and its docstring is its help.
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
