"""The entry point. It imports only the command that is run, as Lightning takes seconds."""

import sys
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path

from lit_data.errors import LitDataError

# Each is a function `NAME(args)`, in `NAME.py` or, if it takes several modules, `NAME/command.py`.
_TOOLS = {
    "demo": "Train on synthetic data of every family, resume a run and save previews.",
    "convert": "Make a family's files from another format.",
    "check": "Read every record, and report faults, buckets and steps.",
    "preview": "Save a plot of any batch of a run, and print its sample ids.",
    "index": "Build the indexes ahead of a job.",
    "cache": "Show or clear the cached indexes and shards.",
    "bench": "Measure samples a second by worker count, and where the time goes.",
}
_TRAINER_COMMANDS = {
    "fit": "Train a model; without --model, a small built-in one.",
    "validate": "Evaluate a model on the validation data.",
    "test": "Evaluate a model on the test data.",
    "predict": "Run a model on the test data, or store its features of any split.",
}
_HELP = """\
usage: lit-data COMMAND [OPTIONS]

Lightning DataModules for vision training data.

{}

{}

Most commands take one configuration: --config FILE.yaml, and flags such as
--data.batch_size 8. `lit-data COMMAND --help` lists a command's options."""


def main(args: list[str] | None = None) -> None:
    """Run `lit-data`, by default with the command line's arguments."""
    command, *rest = (sys.argv[1:] if args is None else args) or ["--help"]
    try:
        if command in ("-h", "--help"):
            print(_HELP.format(_listed(_TOOLS), _listed(_TRAINER_COMMANDS)))
        elif command in _TOOLS:
            _run_tool(command, rest)
        elif _TRAINER_COMMANDS.keys() & {command, *(rest if command.startswith("-") else ())}:
            from lit_data.cli.trainer import run_trainer

            run_trainer(command, args)
        else:
            close = get_close_matches(command, _TOOLS | _TRAINER_COMMANDS, n=1)
            hint = f"Did you mean {close[0]}?" if close else "See `lit-data --help`."
            raise LitDataError(f"{command!r} is not a command. {hint}")
    except LitDataError as error:
        sys.exit(f"lit-data: {error}")


def _run_tool(name: str, args: list[str]) -> None:
    from lit_data.cli.output import print_warning, warnings_to

    folder = ".command" if Path(__file__).with_name(name).is_dir() else ""
    try:
        with warnings_to(print_warning):
            getattr(import_module(f"lit_data.cli.{name}{folder}"), name)(args)
    except KeyboardInterrupt:
        sys.exit(130)


def _listed(commands: dict[str, str]) -> str:
    return "\n".join(f"  {name:10}{summary}" for name, summary in commands.items())
