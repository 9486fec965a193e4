"""One line of the metadata, and the captions that can be drawn from it."""

import math
import re
from typing import Any

import msgspec

from lit_data.errors import BadSampleError
from lit_data.readers.jsonl import decode_line
from lit_data.readers.text import keys_in, whole_characters
from lit_data.storage.locations import plain_path

_USER_PROMPT = "user_prompt"
_WORDS_OF_A_LONG_SENTENCE = 15
_MAX_LENGTH_OF_FLAGS = 2000  # The search takes quadratic time.
_FIRST_FLAG = re.compile(
    r"""(?<!\S)--(?!.*(?:\S--|--\s))(?:  # Not the first of a pair of dashes.
        # Midjourney's flags with a number.
        (?:ar|aspect|c|chaos|cw|h|iw|niji|q|quality|r|repeat|s|seed|stop|stylize|sv|sw|v|version|w
            |weird)[\s=]*[.\d]
        # Those with words or nothing, unless a sentence follows.
        | (?:no|style|[sco]ref|p|personalize|profile|motion|loop|niji|tile|raw|hd|draft|fast|relax
            |turbo|testp?|creative|video|up(?:beta|light|anime))\b(?!-|.*\.\s+\w)
        # Any other with a number, and then another flag or the end.
        | [a-z]+\s+[\d.:x]*\d\s*(?:--[a-z]|\Z))""",
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)


class JsonlEntry(msgspec.Struct, frozen=True, gc=False):
    """A checked line.

    Attributes:
        image_path: As written, with forward slashes.
        ratio: Height / width, or NaN if the line does not say.
        long: The long caption, or an empty string.
        short: The short one, likewise.
        is_prompt: Whether a person wrote the long caption, so that it is never shortened.
        written: The path with any backslashes, which may belong to a file's name.
        split: What the line says of its split.
    """

    image_path: str
    ratio: float
    long: str
    short: str
    is_prompt: bool
    written: str = ""
    split: Any = None


class _Line(msgspec.Struct, gc=False):
    """Captions may be numbers, because pandas writes NaN for a missing text."""

    image_path: str | None = None
    h_div_w: float | None = None
    long_caption: str | int | float | msgspec.UnsetType | None = msgspec.UNSET
    text: str | int | float | msgspec.UnsetType | None = msgspec.UNSET
    long_caption_type: str | float | None = None
    split: Any = None
    subset: Any = None
    partition: Any = None
    set: Any = None


def parse_entry(line: bytes, where: str, needs_caption: bool = True) -> JsonlEntry:
    """Check a line, or raise a `BadSampleError` that says what it lacks.

    Even where a caption may be empty, a line needs the key of one, as that may be misspelt.
    """
    fields = decode_line(line, _Line, where)
    ratio = math.nan if fields.h_div_w is None else fields.h_div_w
    if not fields.image_path:
        raise _lacking(line, where, "no image path", "`image_path`")
    path, texts = fields.image_path, (fields.long_caption, fields.text, fields.long_caption_type)
    split = fields.split or fields.subset or fields.partition or fields.set
    entry = entry_of(plain_path(path), ratio, *texts, path, split)
    if not entry.long and not entry.short:
        lacks_keys = fields.long_caption is msgspec.UNSET and fields.text is msgspec.UNSET
        if needs_caption or lacks_keys:
            raise _lacking(line, where, "no caption", "`long_caption` or `text`")
    if ratio <= 0 or ratio == math.inf:
        raise BadSampleError(where, "bad aspect ratio", f"`h_div_w` is {ratio}")
    return entry


def entry_of(
    path: str, ratio: float, long: Any, short: Any, long_type: Any, *more: Any
) -> JsonlEntry:
    """Make an entry of a line's `image_path`, `h_div_w`, captions and `long_caption_type`."""
    is_prompt = _as_text(long_type) in ("", _USER_PROMPT)
    return JsonlEntry(path, ratio, _as_text(long), _as_text(short), is_prompt, *more)


def takes_short(entry: JsonlEntry, short: bool) -> bool:
    """Tell whether the short caption is used whole: if it is wanted and there, or the only one."""
    return bool(entry.short) and (short or not entry.long)


def choose_caption(entry: JsonlEntry, short: bool, length: float | None) -> str:
    """Return an entry's caption for given draws.

    `length`, from 0 to under 1, picks how many of the long one's sentences stay. None keeps all.
    """
    if takes_short(entry, short):
        caption = entry.short
    elif length is None or entry.is_prompt:
        caption = entry.long
    else:
        caption = _first_sentences(entry.long, short, length)
    return _without_flags(caption) if "--" in caption else caption


def _without_flags(caption: str) -> str:
    """Cut the flags that a prompt ends in, such as `--ar 2:3`, unless nothing would be left."""
    flag = _FIRST_FLAG.search(caption, max(0, len(caption) - _MAX_LENGTH_OF_FLAGS))
    prompt = caption[: flag.start()] if flag else caption
    return prompt if prompt.strip() else caption


def _first_sentences(caption: str, short: bool, length: float) -> str:
    parts = [part for part in caption.split(".") if part]
    if not parts:
        return caption
    in_short = 1 if len(parts[0].split()) >= _WORDS_OF_A_LONG_SENTENCE else 2
    if short:
        return ".".join(parts[:in_short])
    if len(parts) <= in_short:
        return caption
    return ".".join(parts[: in_short + 1 + int(length * (len(parts) - in_short))])


def _as_text(value: str | float | msgspec.UnsetType | None) -> str:
    if isinstance(value, str):
        return "" if value.isspace() else whole_characters(value)
    return "" if value is None or value is msgspec.UNSET or value != value else str(value)


def _lacking(line: bytes, where: str, reason: str, wanted: str) -> BadSampleError:
    detail = f"it needs a string as {wanted}; its keys are {keys_in(line)}"
    return BadSampleError(where, reason, detail)
