"""The prompt, its tokens, and where the placeholders lie among them."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lit_data.arrays import Array
from lit_data.errors import BadSampleError, LitDataError
from lit_data.transforms.tokens import (
    CONTEXT_LENGTH,
    load_tokenizer,
    padding_of,
    plain_tokens,
    start_and_end_tokens,
)

_MAX_CAPTION_LENGTH = 64 * CONTEXT_LENGTH  # Characters; more than can fit, but quick to tokenize.


class Prompt(NamedTuple):
    """A text, its 77 ids, and the position of the placeholder of each subject that it names."""

    text: str
    tokens: Array
    positions: list[int]


class PromptWriter:
    """Adds `, the {label} is {placeholder}` to a caption for each subject.

    `tokenizer` is what `load_tokenizer` takes. CLIP's, for None, pads with the end token.

    Raises:
        LitDataError: If the tokenizer has no end token, or the placeholder is not one token of it.
    """

    def __init__(self, tokenizer: Any, placeholder: str) -> None:
        self.tokenizer = load_tokenizer(tokenizer)
        self.placeholder = placeholder
        start, end = start_and_end_tokens(self.tokenizer)
        if end is None:
            raise LitDataError(
                f"`tokenizer` has no end token: {type(self.tokenizer).__name__}. Give a "
                "Hugging Face tokenizer with an `eos_token`, or None for CLIP's."
            )
        self.opening, self.end = [] if start is None else [start], end
        pad, self.pads_left = (None, False) if tokenizer is None else padding_of(self.tokenizer)
        self.pad = end if pad is None else pad
        self.room = CONTEXT_LENGTH - len(self.opening) - 1
        self.placeholder_id = self._single_token()

    def write(self, caption: str, labels: Sequence[str], name: str) -> Prompt:
        """Return the prompt. To fit, it loses the caption's last words, then its last subjects."""
        clauses = [f", the {label} is {self.placeholder}" for label in labels]
        caption = caption[:_MAX_CAPTION_LENGTH]
        ids = self._encode(caption, *clauses)
        if len(ids) > self.room:
            while clauses and len(self._encode(*clauses)) > self.room:
                clauses.pop()
            caption = self._shortened(caption, "".join(clauses))
            ids = self._encode(caption, *clauses)

        # Counted, not searched for, as the caption or a label may hold the same token.
        ends = [len(self._encode(caption, *clauses[:n])) for n in range(1, len(clauses))]
        ends.append(len(ids))
        if not clauses or any(ids[end - 1 : end] != [self.placeholder_id] for end in ends):
            raise BadSampleError(name, "bad prompt", f"no placeholder fits after {labels[0]!r}")
        padding = [self.pad] * (self.room - len(ids))
        before, after = (padding, []) if self.pads_left else ([], padding)
        tokens = np.array([*before, *self.opening, *ids, self.end, *after], np.int64)
        positions = [len(before) + len(self.opening) + end - 1 for end in ends]
        return Prompt(caption + "".join(clauses), tokens, positions)

    def _encode(self, *parts: str) -> list[int]:
        return plain_tokens(self.tokenizer, "".join(parts))

    def _shortened(self, caption: str, ending: str) -> str:
        """Keep the words that fit. Of text without spaces, such as Chinese, keep characters."""
        word_ends = [word.end() for word in re.finditer(r"\S+", caption)]
        for cuts in (word_ends, range(1, len(caption))):
            fit = bisect_right(
                cuts, self.room, key=lambda n: len(self._encode(caption[:n], ending))
            )
            if fit:
                return caption[: cuts[fit - 1]]
        return ""

    def _single_token(self) -> int:
        before = self._encode("it is")
        ids = self._encode(f"it is {self.placeholder}")[len(before) :]
        followed = self._encode(f"it is {self.placeholder}, the")[len(before) :]
        unknown = getattr(self.tokenizer, "unk_token_id", None)
        if len(ids) != 1 or ids != followed[:1] or ids[0] in (unknown, self.end):
            raise LitDataError(
                f"`placeholder` must be one known token, also before a comma, but "
                f"{self.placeholder!r} gives {ids}. Choose a rare word such as 'sks', or add it "
                "to a Hugging Face tokenizer with `add_tokens`."
            )
        return ids[0]
