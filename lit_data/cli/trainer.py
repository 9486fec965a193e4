"""`lit-data fit`, `validate`, `test` and `predict`: LightningCLI with our DataModules."""

from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lit_data.cli.config import find_classes
from lit_data.cli.parser import Parser


class _Parser(Parser, LightningArgumentParser):
    pass


class _Cli(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.set_defaults({"model": {"class_path": "lit_data.TinyAutoencoder"}})


def run_trainer(args: list[str] | None) -> None:
    """Run a Trainer's command, by default the one on the command line."""
    find_classes()
    _Cli(
        LightningModule,
        LightningDataModule,
        subclass_mode_model=True,
        subclass_mode_data=True,
        parser_kwargs={"prog": "lit-data"},
        parser_class=_Parser,
        args=args,
    )
