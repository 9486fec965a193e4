"""Keeping secrets out of the `config.yaml` that LightningCLI saves, and asking for them again."""

from collections.abc import Iterator, Mapping
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Trainer

from lit_data.hyperparameters import NOT_SAVED, may_hold_credentials


def hide_from_saved_config(trainer: Trainer, section: str | None = None) -> None:
    """Give a Trainer's `SaveConfigCallback` a copy of its config, or of a section, without them."""
    for callback in vars(trainer)["callbacks"]:
        if any(kind.__name__ == "SaveConfigCallback" for kind in type(callback).__mro__):
            config = callback.config.clone()
            if section is None:
                config = with_marks(config)
            elif section in config:
                config[section] = with_marks(config[section])
            callback.config = config


def with_marks(value: Any, is_secret: bool = False) -> Any:
    """Copy a part of a config, with a mark for each text that may grant access."""
    if isinstance(value, Namespace | Mapping):
        items = (vars(value) if isinstance(value, Namespace) else value).items()
        marked = {k: with_marks(v, is_secret or k == "storage_options") for k, v in items}
        return Namespace(**marked) if isinstance(value, Namespace) else marked
    if type(value) in (list, tuple):
        return type(value)(with_marks(item, is_secret) for item in value)
    is_hidden = isinstance(value, str) and (is_secret or may_hold_credentials(value))
    return NOT_SAVED if is_hidden else value


def marked_keys(value: Any, key: str = "") -> Iterator[str]:
    """Yield the dotted name of each value of a config that is such a mark, or a list with one."""
    if isinstance(value, Namespace | Mapping):
        for name, item in (vars(value) if isinstance(value, Namespace) else value).items():
            is_whole = key.endswith("storage_options") or name == "init_args"
            yield from marked_keys(item, key if is_whole else f"{key}.{name}".lstrip("."))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from marked_keys(item, key)
    elif isinstance(value, str) and value == NOT_SAVED:
        yield key
