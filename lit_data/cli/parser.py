"""jsonargparse's parser, with errors of one line and with `null` for nested options."""

import re
from collections.abc import Sequence
from typing import Any, NoReturn

from jsonargparse import ArgumentParser, Namespace

from lit_data.credentials import without_secrets
from lit_data.errors import LitDataError

_NOT_A_DICT = "Expected a <class 'dict'>"


class Parser(ArgumentParser):
    """jsonargparse makes the parsers of subcommands and of nested classes of this kind too."""

    def parse_args(  # type: ignore[override]
        self, args: Sequence[str] | None = None, *arguments: Any, **options: Any
    ) -> Namespace:
        """Parse flags. A `null` is handed down to a nested parser as `None`, so turn it back."""
        if args is not None and not self.exit_on_error:
            args = [re.sub(r"^(--[^=]+)=None$", r"\1=null", arg) for arg in args]
        return super().parse_args(args, *arguments, **options)

    def dump(self, cfg: Namespace, *arguments: Any, **options: Any) -> str:
        """Return a config as YAML; for `--print_config`, without its secrets."""
        parser: Any = self
        while parser and not hasattr(parser, "print_config"):
            parser = getattr(parser, "parent_parser", None)
        if parser:
            from lit_data.hyperparameters import with_marks  # It imports Lightning.

            cfg = with_marks(cfg)
        return str(super().dump(cfg, *arguments, **options))

    def instantiate(self, *arguments: Any, **options: Any) -> Any:
        """Build the classes. An error of ours is taken out of those that jsonargparse adds."""
        try:
            return super().instantiate(*arguments, **options)
        except ValueError as error:
            cause: BaseException = error
            while cause.__cause__ and not isinstance(cause, LitDataError):
                cause = cause.__cause__
            if isinstance(cause, LitDataError):
                raise cause from None
            if str(cause).startswith(_NOT_A_DICT):  # In a list of sources only the text is left.
                raise LitDataError(_in_one_line(str(error))) from None
            raise

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """End with status 2 and the cause, but without the usage, which runs to a page."""
        if not self.exit_on_error:
            super().error(message, ex)
        name = self.prog.replace(" [options]", "")
        self.exit(2, f"{name}: {_in_one_line(message)}\n")


def _in_one_line(message: str) -> str:
    """Leave off the closing dump of the whole value, which is long and may hold credentials."""
    return without_secrets(" ".join(message.partition("Given value type:")[0].split()))
