"""The public interface as a flat table, in which an addition never changes an existing entry."""

import argparse
import dataclasses
import inspect
import re
import typing
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import lit_data
import lit_data.testing
from lit_data.cli import main
from tests.compatibility import fixtures

REQUIRED = "required"
# These belong to Lightning and jsonargparse, and change with their releases.
_FOREIGN_FLAGS = re.compile(
    r"-h|.*(help|\+|:.*)|--(print_|data$|trainer|model|optimizer|lr_|seed_every|weights_only).*"
)


class Changes(NamedTuple):
    breaks: list[str]
    additions: list[str]


def describe():
    entries = {}
    for module in (lit_data, lit_data.testing):
        for name in module.__all__:
            entries |= describe_object(f"{module.__name__}.{name}", getattr(module, name))
    for tool in main._TOOLS:
        entries |= _flags(f"lit-data {tool}", _parser_of(tool))
    return entries


def describe_object(name, value):
    if typing.is_typeddict(value):
        return {name: "batch"} | dict(_batch_fields(name, value))
    if not inspect.isclass(value):
        return {name: "function"} | dict(_parameters(name, value))
    entries = {name: "class"} | dict(_members(name, value))
    if _is_ours(value.__init__) or dataclasses.is_dataclass(value) or issubclass(value, tuple):
        entries |= dict(_parameters(name, value))
    return entries


def compare(recorded, present):
    """A new entry breaks code only if it is required of something that was there before."""
    breaks = [
        f"{name} was `{old}` and is " + (f"`{present[name]}`" if name in present else "gone")
        for name, old in recorded.items()
        if present.get(name) != old and not _gained_a_default(old, present.get(name, ""))
    ]
    additions = []
    for name, new in present.items():
        if name not in recorded:
            demanding = new.endswith(REQUIRED) and name.rpartition(" ")[0] in recorded
            (breaks if demanding else additions).append(f"{name} is new: `{new}`")
    return Changes(breaks, additions)


def _gained_a_default(old, new):
    return old.endswith(REQUIRED) and new.startswith(f"{old.removesuffix(REQUIRED)}default ")


def _is_ours(value):
    return getattr(value, "__module__", "").startswith(("lit_data", "tests"))


def _batch_fields(name, batch):
    hints = typing.get_type_hints(batch)
    for field, hint in hints.items():
        presence = "always" if field in batch.__required_keys__ else "if switched on"
        yield f"{name} {field}", f"{inspect.formatannotation(hint)}, {presence}"


def _members(name, kind):
    for base in kind.__mro__[1:]:
        if base.__name__ in (*lit_data.__all__, "LightningDataModule", "Exception", "UserWarning"):
            yield f"{name} is a {base.__name__}", "base"
    own = {member for base in kind.__mro__ if _is_ours(base) for member in vars(base)}
    for member in sorted(member for member in own if not member.startswith("_")):
        value, entry = inspect.getattr_static(kind, member), f"{name} .{member}"
        if _is_as_inherited(kind, member) or _is_left_out_of_the_manual(name, member):
            continue
        if inspect.isroutine(value) and callable(getattr(kind, member)):
            abstract = getattr(value, "__isabstractmethod__", False)
            yield entry, f"method, {REQUIRED}" if abstract else "method"
            yield from _parameters(entry, getattr(kind, member))
        elif member not in getattr(kind, "__dataclass_fields__", getattr(kind, "_fields", ())):
            yield entry, "attribute"


def _is_left_out_of_the_manual(name, member):
    """Datasets and mixins also have members for the library's own use, which promise nothing."""
    page = (Path(__file__).parents[2] / "docs/api/extending.md").read_text()
    listed = re.search(rf"::: {name}\n +options:\n +members: \[(.*)\]", page)
    is_recorded = f"{name} .{member}" in fixtures.read(fixtures.INTERFACE)
    return listed and member not in listed[1].split(", ") and not is_recorded


def _is_as_inherited(kind, member):
    """An override that is called as a public base's method is may come and go."""

    def names(owner):
        value = getattr(owner, member)
        return list(inspect.signature(value).parameters) if inspect.isfunction(value) else None

    bases = (b for b in kind.__mro__[1:] if b.__name__ in lit_data.__all__ or not _is_ours(b))
    return any(hasattr(base, member) and names(base) == names(kind) for base in bases)


def _parameters(name, function):
    listed = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, parameter in enumerate(listed):
        entry, empty = f"{name} {parameter.name}", parameter.default is parameter.empty
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield entry, parameter.kind.description
            continue
        way = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"position {place}"
        yield entry, f"{way}, {REQUIRED if empty else f'default {_shown(parameter.default)}'}"
        yield from ((f"{entry} {choice!r}", "choice") for choice in _choices(parameter.annotation))


def _shown(default):
    """A group of options is shown by its name, as its fields have entries of their own."""
    with suppress(TypeError):
        if dataclasses.is_dataclass(default) and default == type(default)():
            return f"{type(default).__name__}()"
    return repr(default)


def _choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return typing.get_args(annotation)
    return [choice for part in typing.get_args(annotation) for choice in _choices(part)]


def _parser_of(tool):
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        suppress(SystemExit),
    ):
        main.main([tool, "--help"])
    return print_help.call_args.args[0]


def _flags(command, parser):
    entries = {command: "command"}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, below in action.choices.items():
                entries |= _flags(f"{command} {name}", below)
            continue
        required = action.required or action.dest in getattr(parser, "required_args", ())
        for flag in action.option_strings or [f"<{action.dest}>"]:
            if not _FOREIGN_FLAGS.fullmatch(flag):
                # Not its default, which may depend on the machine, as a count of workers does.
                entries[f"{command} {flag}"] = f"flag, {REQUIRED if required else 'default given'}"
    return entries
