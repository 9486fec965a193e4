"""Turning text into token ids, with open_clip's tokenizers or Hugging Face's."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from lit_data.arrays import Array
from lit_data.errors import LitDataError

CONTEXT_LENGTH = 77


def load_tokenizer(tokenizer: Any) -> Any:
    """Return CLIP's tokenizer for None, Hugging Face's for a name or folder, or the object."""
    if tokenizer is None:
        return _clip_tokenizer()
    if not isinstance(tokenizer, str | Path):
        return tokenizer
    try:
        from transformers import AutoTokenizer
    except ImportError as error:
        raise LitDataError(
            f"The tokenizer {tokenizer} needs the `transformers` package. Install the `hf` extra."
        ) from error
    try:
        return AutoTokenizer.from_pretrained(str(Path(tokenizer).expanduser()))
    except (OSError, ValueError) as error:
        raise LitDataError(f"Cannot load the tokenizer {tokenizer}: {error}") from error


def is_hugging_face(tokenizer: Any) -> bool:
    """Tell a Hugging Face tokenizer from an open_clip one, without importing either."""
    return hasattr(tokenizer, "model_max_length")


def padded_tokens(tokenizer: Any, text: str) -> Array:
    """Return the int64 ids of a text with its start and end tokens, padded with 0."""
    if not is_hugging_face(tokenizer):
        return np.asarray(tokenizer([text])[0], np.int64)
    ids = tokenizer(text, truncation=True, max_length=CONTEXT_LENGTH)["input_ids"]
    return np.pad(np.array(ids, np.int64), (0, CONTEXT_LENGTH - len(ids)))


def plain_tokens(tokenizer: Any, text: str) -> list[int]:
    """Return the ids of a text of any length, without start and end tokens."""
    if is_hugging_face(tokenizer):
        return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))
    return list(tokenizer.encode(text))


def start_and_end_tokens(tokenizer: Any) -> tuple[int | None, int | None]:
    """Return the ids that open and close a text, or None for one that the tokenizer lacks."""
    if is_hugging_face(tokenizer):
        return tokenizer.bos_token_id, tokenizer.eos_token_id
    return getattr(tokenizer, "sot_token_id", None), getattr(tokenizer, "eot_token_id", None)


@cache
def _clip_tokenizer() -> Any:
    from open_clip.tokenizer import SimpleTokenizer  # Takes seconds, so only when needed.

    return SimpleTokenizer(context_length=CONTEXT_LENGTH)
