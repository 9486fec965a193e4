"""Decoding JSON as people have it: with a byte-order mark, in UTF-16, or with NaN."""

import json
from typing import Any

import msgspec

from lit_data.errors import LitDataError, printable


def decode_json(data: bytes, schema: Any, source: str, expected: str) -> Any:
    """Decode JSON straight into a msgspec schema, skipping the fields that it does not name.

    Args:
        data: The file's content.
        schema: A type that msgspec understands. Numbers written as `"5"` or `5.0` are accepted.
        source: The file's name, for messages.
        expected: What the file should be, for messages.
    """
    try:
        try:
            return msgspec.json.decode(data, type=schema, strict=False)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            # The standard library is slower, but knows the encodings and NaN, and names the line.
            return msgspec.convert(json.loads(data), type=schema, strict=False)
    except msgspec.ValidationError as error:
        raise LitDataError(f"{printable(source)} is not {expected}: {error}.") from error
    except (ValueError, RecursionError) as error:
        raise LitDataError(
            f"{printable(source)} is not valid JSON: {error}. It should be {expected}, in UTF-8."
        ) from error
