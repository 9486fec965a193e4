"""A store's `settings.json`, which says what its samples were made with."""

from typing import Any, cast

import msgspec

from lit_data.errors import LitDataError
from lit_data.readers.json_files import decode_json
from lit_data.rules import FIRST_RULES
from lit_data.storage.files import Storage, join
from lit_data.storage.publishing import publish

FORMAT_VERSION = 2
SETTINGS_NAME = "settings.json"


class _Version(msgspec.Struct):
    lit_data_format: int


class Settings(msgspec.Struct):
    """What all the files of a store have in common.

    Attributes:
        variants: How many augmented draws each sample has, or 0 for the plain sample.
        recipe: The options that decide what a sample is, as JSON values.
        min_sizes: Those of the sweep's `SplitDescription`.
        weights: A checksum of the model that began the store, unless its weights were sharded.
        rules: The version of the rules that made its samples. Format 1 lacks it.
    """

    variants: int
    recipe: dict[str, Any]
    min_sizes: list[int] | None = None
    weights: str | None = None
    rules: int = FIRST_RULES.version
    lit_data_format: int = FORMAT_VERSION

    def write(self, storage: Storage, folder: str) -> None:
        """Begin a store."""
        content = msgspec.json.format(msgspec.json.encode(self), indent=1)
        publish(storage, join(folder, SETTINGS_NAME), content + b"\n")

    @staticmethod
    def read(storage: Storage, folder: str) -> "Settings | None":
        """Return a store's settings, or None if none was begun in the folder."""
        if not storage.exists(path := join(folder, SETTINGS_NAME), fresh=True):
            return None
        content, expected = storage.read(path), "the settings that `FeatureWriter` wrote"
        version = decode_json(content, _Version, path, expected).lit_data_format
        if version > FORMAT_VERSION:
            raise LitDataError(
                f"The features in {folder} have format {version}, and this release reads up to "
                f"format {FORMAT_VERSION}. Upgrade lit_data."
            )
        return cast(Settings, decode_json(content, Settings, path, expected))

    def require(self, recipe: dict[str, Any], folder: str) -> None:
        """Fail unless some options give the samples that were swept."""
        if changes := differences(self.recipe, recipe):
            raise LitDataError(
                f"The features in {folder} are of other samples: {changes}. Use the options of "
                "their sweep, or sweep again into another folder."
            )


def differences(stored: dict[str, Any], present: dict[str, Any]) -> str:
    """Name the options that have changed, among those that both sides have."""
    return "; ".join(
        f"`{name}` was {old!r} and is now {present[name]!r}"
        for name, old in stored.items()
        if present.get(name, old) != old
    )
