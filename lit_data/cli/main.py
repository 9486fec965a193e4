"""The entry point: LightningCLI with every DataModule of this library."""

import sys
from pathlib import Path

from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

import lit_data
from lit_data.cli.convert import convert
from lit_data.errors import LitDataError

_DESCRIPTION = "Train or evaluate a model on a lit_data DataModule."
# Commands that need no Trainer. Each takes the arguments after its name.
_TOOLS = {"convert": convert}


class _Cli(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.set_defaults({"model": {"class_path": "lit_data.TinyAutoencoder"}})


def main(args: list[str] | None = None) -> None:
    """Run `lit-data`, by default with the command line's arguments."""
    words = sys.argv[1:] if args is None else args
    try:
        if words and words[0] in _TOOLS:
            _TOOLS[words[0]](words[1:])
        else:
            _run_trainer(args)
    except LitDataError as error:
        sys.exit(f"lit-data: {error}")


def _run_trainer(args: list[str] | None) -> None:
    """Run `fit`, `validate`, `test` or `predict`."""
    for name in lit_data.__all__:  # Only a class that is imported can be given by its short name.
        getattr(lit_data, name)
    sys.path.append(str(Path.cwd()))  # For class paths to the user's own files.
    tools = " ".join(f"`lit-data {name}`: {tool.__doc__}" for name, tool in _TOOLS.items())
    _Cli(
        LightningModule,
        LightningDataModule,
        subclass_mode_model=True,
        subclass_mode_data=True,
        parser_kwargs={"prog": "lit-data", "description": _DESCRIPTION, "epilog": tools},
        args=args,
    )
