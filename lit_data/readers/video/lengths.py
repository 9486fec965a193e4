"""Noticing that a Matroska or AVI file is cut. FFmpeg takes it for a shorter video."""

MATROSKA = b"\x1a\x45\xdf\xa3"

_SEGMENT = b"\x18\x53\x80\x67"
_HEAD_BYTES = 256
_UNKNOWN_RIFF_SIZE = 2**32 - 1


def declared_length(data: bytes) -> int:
    """Return the bytes that a file says it has, or 0 if it does not say, as when it was piped."""
    if data.startswith(b"RIFF"):
        size = int.from_bytes(data[4:8], "little")
        return 0 if size == _UNKNOWN_RIFF_SIZE else 8 + size
    head, _, segment = data[:_HEAD_BYTES].partition(_SEGMENT)
    if not (head.startswith(MATROSKA) and segment):
        return 0
    width = 9 - segment[0].bit_length()  # Its leading zeros say how many bytes a number has.
    unknown = 2 ** (7 * width) - 1
    size = int.from_bytes(segment[:width]) & unknown
    return 0 if size == unknown else len(head) + len(_SEGMENT) + width + size
