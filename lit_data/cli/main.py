"""The entry point: LightningCLI with every DataModule of this library."""

import sys
from pathlib import Path

from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

import lit_data
from lit_data.errors import LitDataError

_DESCRIPTION = "Train or evaluate a model on a lit_data DataModule."


class _Cli(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.set_defaults({"model": {"class_path": "lit_data.TinyAutoencoder"}})


def main(args: list[str] | None = None) -> None:
    """Run `lit-data fit|validate|test|predict`, by default with the command line's arguments."""
    for name in lit_data.__all__:  # Only a class that is imported can be given by its short name.
        getattr(lit_data, name)
    sys.path.append(str(Path.cwd()))  # For class paths to the user's own files.
    try:
        _Cli(
            LightningModule,
            LightningDataModule,
            subclass_mode_model=True,
            subclass_mode_data=True,
            parser_kwargs={"prog": "lit-data", "description": _DESCRIPTION},
            args=args,
        )
    except LitDataError as error:
        sys.exit(f"lit-data: {error}")
