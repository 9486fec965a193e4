"""Decoding images to 8-bit RGB, the right way up. A damaged one is a bad sample, never filler.

Plain JPEGs go to simplejpeg, plain PNGs to `decode_png`, plain WebPs to OpenCV, and all others to
Pillow.
"""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageCms, ImageFile, PngImagePlugin, UnidentifiedImageError

from lit_data.arrays import Array, LazyImage, Size, SourceImage, pixels_of, size_of
from lit_data.errors import BadSampleError, is_thorough, note_ambiguity, size_mismatch
from lit_data.readers.images.png import (
    PNG_SIGNATURE,
    PlainPng,
    decode_png,
    has_only_pixels,
    png_header,
    png_metadata,
    png_profile,
)
from lit_data.storage.files import DEFAULT_MAX_PIXELS, Blob, Storage

IMAGE_EXTENSIONS = tuple("png jpg jpeg webp avif bmp tif tiff gif ppm jp2 jfif pgm".split())  # noqa: SIM905
"""What makes a file an image when folders and tars are listed. The earlier extension wins a tie."""

Fits = Callable[[Size], bool]
"""Tells whether a size agrees with an image's annotation."""

_JPEG_PIXELS, _JPEG_END = b"\xff\xda", b"\xff\xd9"
_JPEG_FILLER = bytes(range(0xFF))  # Anything but a marker.
_REDUCTIONS = (8, 4, 2)  # The others that libjpeg has are no faster than a whole decode.


def decode_image(blob: Blob, *, size: Size | None = None, upright: bool = False) -> Array:
    """Decode an image of any common format and colour mode into `[H, W, 3]` uint8 RGB.

    Args:
        blob: The file.
        size: The annotated size, which the image must have as stored or as it is returned.
        upright: Apply the EXIF orientation. Without it that is done only to match `size`,
            because boxes and masks usually refer to the stored pixels. The user's `orientation`
            overrules both.
    """
    return pixels_of(lazy_image(blob, size=size, upright=upright))


def lazy_image(blob: Blob, *, size: Size | None = None, upright: bool = False) -> SourceImage:
    """Do as `decode_image` does, but read only the header for now."""
    stored = _stored_colors(blob)
    if type(stored) is PlainPng and stored.is_bare and size in (None, stored.shape[:2]):
        return stored
    if upright:
        orientation = orientation_to_apply(blob, upright)
    else:
        orientation = _orientation_for_annotations(
            blob, size_of(stored), lambda found: size in (None, found)
        )
    image = _oriented(stored, orientation)
    if size is not None and size not in (size_of(stored), size_of(image)):
        raise size_mismatch(blob.name, pixels_of(stored).shape, size)  # Damage is named first.
    return image


def lazy_image_to_match(blob: Blob, fits: Fits) -> SourceImage:
    """Do as `lazy_image` does, for an image whose mask may have any of several sizes."""
    stored = _stored_colors(blob)
    return _oriented(stored, _orientation_for_annotations(blob, size_of(stored), fits))


def decode_values(blob: Blob) -> Array:
    """Decode three channels that hold numbers and not colours, so are never blended."""
    raw = blob._replace(decoding=blob.decoding._replace(transparency="drop"))
    return oriented(_decode(raw, _stored_size(raw)), orientation_to_apply(blob, upright=False))


def decode_reduced(blob: Blob, at_least: Size, *, size: Size | None = None) -> Array:
    """Decode an image upright; a large JPEG at a fraction of its size, with sides rounded up.

    At least the given height and width are left. `size` is as for `decode_image`.
    """
    if stored := _plain_jpeg_size(blob):
        orientation = orientation_to_apply(blob, upright=True)
        upright = stored[::-1] if orientation in SIDEWAYS else stored
        spare = min(upright[0] // at_least[0], upright[1] // at_least[1])
        reduction = next((factor for factor in _REDUCTIONS if factor <= spare), 1)
        if size in (None, stored, upright):
            image = decode_jpeg(blob, stored, reduction)
            if image is not None:
                return oriented(_converted(image, blob, srgb_conversion(blob)), orientation)
    return decode_image(blob, size=size, upright=True)


def lazy_image_for(
    storage: Storage, blob: Blob, target: Size, size: Size | None = None
) -> SourceImage:
    """Open an upright image that is to be resized. With `reduced_jpeg` it may come smaller."""
    if storage.reduced_jpeg and blob.data.startswith(JPEG_START):
        return decode_reduced(blob, target, size=size)
    return lazy_image(blob, size=size, upright=True)


def measure_image(blob: Blob, *, upright: bool = False) -> Size:
    """Return an image's height and width from its header, as stored or `upright`."""
    size = _stored_size(blob)
    return size[::-1] if orientation_to_apply(blob, upright) in SIDEWAYS else size


def _stored_colors(blob: Blob) -> LazyImage:
    """Open an image as it is stored, but for its colours."""
    data = blob.data
    header = png_header(data)
    is_bare = bool(header) and has_only_pixels(data)
    if header and (header[1] == "RGB" or (header[1] == "L" and is_bare)):
        blob.check_pixel_count(*(size := header[0]))
        if is_bare or not (to_srgb := srgb_conversion(blob)):
            return PlainPng(size, partial(_decode, blob, size), data, is_bare)
    else:
        to_srgb, size = srgb_conversion(blob), _stored_size(blob)
    return LazyImage(size, partial(_decode, blob, size, to_srgb))


def _stored_size(blob: Blob) -> Size:
    if size := _plain_jpeg_size(blob):
        return size
    header = png_header(blob.data)
    if size := header[0] if header else _plain_webp_size(blob.data):
        blob.check_pixel_count(*size)
        return size
    with open_image(blob) as image:
        return image.height, image.width


def _oriented(stored: LazyImage, orientation: int) -> LazyImage:
    """Apply an EXIF orientation to an image, without decoding it."""
    if orientation == 1:
        return stored
    size = size_of(stored)[::-1] if orientation in SIDEWAYS else size_of(stored)
    return LazyImage(size, lambda: oriented(stored.decode(), orientation))


def _decode(blob: Blob, size: Size, to_srgb: ImageCms.ImageCmsTransform | None = None) -> Array:
    is_jpeg = blob.data.startswith(JPEG_START)
    if is_jpeg:
        image = decode_jpeg(blob, size) if _plain_jpeg_size(blob) else None
    else:
        image = _decode_webp(blob) if blob.data[8:12] == b"WEBP" else decode_png(blob, "RGB")
    if image is not None and size_of(image) == size:
        return _converted(image, blob, to_srgb)
    image = _decode_with_pillow(blob, to_srgb)
    if size != size_of(image):  # Crops were planned for the size in the header.
        raise blob.fault("damaged image", "two decoders find two sizes")
    if is_jpeg:
        _require_whole_jpeg(blob, image, to_srgb)
    return image


def _decode_webp(blob: Blob) -> Array | None:
    """Decode an opaque still to Pillow's pixels, a fifth faster. Return None if it needs Pillow."""
    if not _plain_webp_size(blob.data):
        with open_image(blob) as opened:
            if opened.mode != "RGB" or getattr(opened, "is_animated", False):
                return None
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
    with suppress(cv2.error):
        return cv2.imdecode(np.frombuffer(blob.data, np.uint8), flags)
    return None


def _plain_webp_size(data: bytes) -> Size | None:
    """Measure a WebP that is one opaque chunk. To open it, Pillow would allocate all its pixels."""
    whole, own, bits = (
        int.from_bytes(part, "little") for part in (data[4:8], data[16:20], data[20:30])
    )
    if not (data.startswith(b"RIFF") and 30 <= len(data) == 8 + whole == 20 + own + own % 2):
        return None
    if data[8:16] == b"WEBPVP8L" and data[20] == 0x2F and not bits >> 36 & 0xF:
        return 1 + (bits >> 22 & 0x3FFF), 1 + (bits >> 8 & 0x3FFF)
    size = bits >> 64 & 0x3FFF, bits >> 48 & 0x3FFF
    is_lossy = data[8:16] == b"WEBPVP8 " and data[23:26] == b"\x9d\x01\x2a"
    return size if is_lossy and all(size) else None


def _converted(image: Array, blob: Blob, to_srgb: ImageCms.ImageCmsTransform | None) -> Array:
    return to_rgb(Image.fromarray(image), blob, to_srgb) if to_srgb else image


def _require_whole_jpeg(
    blob: Blob, image: Array, to_srgb: ImageCms.ImageCmsTransform | None
) -> None:
    """Refuse a JPEG that was cut and then given an end mark, which Pillow fills up with grey."""
    if decode_jpeg(blob, size_of(image), max(_REDUCTIONS)) is not None:
        return
    # simplejpeg stops at a file's first oddity, which may hide a cut from it. Bytes before the end
    # mark change the pixels only if some were missing.
    body, end, trailer = blob.data.rpartition(_JPEG_END)
    if end and _JPEG_PIXELS not in trailer:  # Else that mark is a thumbnail's.
        filled = blob._replace(content=body + _JPEG_FILLER + end + trailer)
        if not np.array_equal(_decode_with_pillow(filled, to_srgb), image):
            raise blob.fault("damaged image", "the JPEG is truncated")


def _decode_with_pillow(blob: Blob, to_srgb: ImageCms.ImageCmsTransform | None) -> Array:
    with open_image(blob) as image:
        return to_rgb(image, blob, to_srgb)


# Plain JPEGs

JPEG_START = b"\xff\xd8"

_PIXELS, _METADATA = 0xDA, 0xE1  # The second marker is that of both EXIF and XMP.
_PROFILE, _PROFILE_NAME = 0xE2, b"ICC_PROFILE\0"
_SIGNS_OF_A_CUT = ("premature end", "instead of rst")  # In libjpeg's messages.


def _plain_jpeg_size(blob: Blob) -> Size | None:
    """Measure a JPEG that simplejpeg can decode, or return None."""
    if not blob.data.startswith(JPEG_START):
        return None
    try:
        height, width, colorspace, _ = simplejpeg.decode_jpeg_header(blob.data)
    except (ValueError, KeyError):  # KeyError: a subsampling that it has no name for.
        return None
    blob.check_pixel_count(height, width)
    return None if colorspace in ("CMYK", "YCCK") else (height, width)  # Pillow knows their inks.


def decode_jpeg(blob: Blob, size: Size, reduction: int = 1) -> Array | None:
    """Decode a JPEG to Pillow's pixels, a third faster. Return None if it needs Pillow."""
    height, width = (-(-side // reduction) if reduction > 1 else 0 for side in size)
    try:
        image: Array = simplejpeg.decode_jpeg(blob.data, min_height=height, min_width=width)
    except ValueError as error:
        if any(sign in str(error).lower() for sign in _SIGNS_OF_A_CUT):
            raise blob.fault("damaged image", "the JPEG is truncated") from error
        return None
    return image


def _jpeg_profile(data: bytes) -> bytes | None:
    """Return a JPEG's colour profile, which may be empty, or None if its header is not sound."""
    if (segments := _segments(data, _PROFILE)) is None:
        return None
    parts = sorted(
        each[len(_PROFILE_NAME) :] for each in segments if each.startswith(_PROFILE_NAME)
    )
    return b"".join(part[2:] for part in parts)  # Each starts with its number and their count.


def _segments(data: bytes, marker: int) -> list[bytes] | None:
    """Return the contents of a header's segments of one kind, or None for any other file."""
    offset = len(JPEG_START) if data.startswith(JPEG_START) else len(data)
    found: list[bytes] = []
    while offset + 4 <= len(data) and data[offset] == 0xFF:
        if data[offset + 1] == _PIXELS:
            return found
        end = offset + 2 + int.from_bytes(data[offset + 2 : offset + 4])
        if data[offset + 1] == marker:
            found.append(data[offset + 4 : end])
        offset = end
    return None


# Pillow

# Raster formats only: some of Pillow's other plugins hand the file to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF")
_MAX_PNG_METADATA = 2**27  # Photoshop's history and generators' workflows pass Pillow's 1 MiB.


@contextmanager
def open_image(blob: Blob) -> Iterator[Image.Image]:
    """Open an image with Pillow. Whatever fails inside the block makes the sample bad."""
    Image.init()
    file, formats = io.BytesIO(blob.data), [name for name in _FORMATS if name in Image.OPEN]
    try:
        with pillow_settings(blob.max_pixels), Image.open(file, formats=formats) as image:
            blob.check_pixel_count(image.height, image.width)
            yield image
    except (BadSampleError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        detail = f"it starts with {blob.data[:16]!r}" if blob.data else "the file is empty"
        raise blob.fault("not an image", detail) from error
    except Image.DecompressionBombError as error:
        detail = f"it is far over `max_pixels`, {blob.max_pixels}"
        raise blob.fault("image too large", detail) from error
    except Exception as error:  # Pillow's plugins raise nearly every built-in type on bad data.
        raise blob.fault("damaged image", str(error)) from error


@contextmanager
def pillow_settings(max_pixels: int) -> Iterator[None]:
    """Override some of Pillow's process-wide settings. Enter it around threads that decode."""
    ours = {
        # Other libraries set it, and Pillow then invents pixels.
        (ImageFile, "LOAD_TRUNCATED_IMAGES"): False,
        # It stays as a backstop, for formats that take memory while they are opened.
        (Image, "MAX_IMAGE_PIXELS"): max(max_pixels, DEFAULT_MAX_PIXELS),
        (PngImagePlugin, "MAX_TEXT_CHUNK"): _MAX_PNG_METADATA,
        (PngImagePlugin, "MAX_TEXT_MEMORY"): _MAX_PNG_METADATA,
    }
    before = {setting: getattr(*setting) for setting in ours}
    for setting, value in ours.items():
        setattr(*setting, value)
    try:
        yield
    finally:
        for setting, value in before.items():
            setattr(*setting, value)


# From any colour mode, depth, transparency and profile to 8-bit RGB

# The possible values of white, each with the least peak at which an image would not look black.
_WHITES_OF_FLOATS = {1: 1 / 64, 255: 16, 65535: 2**12}
_WHITES_OF_32_BITS = {255: 4, 65535: 2**10, 2**31 - 1: 2**27}
_WHITES_OF_16_BITS = {65535: 2**8}
_OVERSHOOT = 0.05  # Resampling and restoration leave floats a little outside their range.
_PROFILE_FAULTS = OSError, ValueError, TypeError, ImageCms.PyCMSError
_SRGB_TOLERANCE = 2  # In levels. Vendors' sRGB profiles round their curves differently.


def to_rgb(
    image: Image.Image, blob: Blob, to_srgb: ImageCms.ImageCmsTransform | None = None
) -> Array:
    """Return an open image's `[H, W, 3]` pixels, blended as the blob's `transparency` says."""
    if image.mode.startswith(("I", "F")):
        planes = [grey_levels(image, blob)]
        if image.has_transparency_data:  # One value is transparent. Pillow would clip it first.
            planes.append((np.asarray(image) != image.info["transparency"]) * np.uint8(255))
        image = Image.merge("LA"[: len(planes)], list(map(Image.fromarray, planes)))
    rgba = image.convert("RGBA") if image.has_transparency_data else None
    image = rgba or image  # Straight to RGB, a palette's transparency warns.
    if to_srgb:
        image = to_srgb.apply(image.convert(to_srgb.input_mode))
    colors = image if image.mode == "RGB" else image.convert("RGB")
    if rgba is None or blob.decoding.transparency == "drop":
        return np.array(colors)
    ground = Image.new("RGB", colors.size, blob.decoding.transparency)
    ground.paste(colors, mask=rgba)
    return np.array(ground)


def grey_levels(image: Image.Image, blob: Blob) -> Array:
    """Scale grey of more than 8 bits, which Pillow would clip, down to 8."""
    values, is_float = np.asarray(image), image.mode == "F"
    is_32_bits = (image.format, image.mode) == ("TIFF", "I")  # A 16-bit PGM has that mode too.
    whites = (
        _WHITES_OF_FLOATS if is_float else _WHITES_OF_32_BITS if is_32_bits else _WHITES_OF_16_BITS
    )
    low, peak = float(values.min()), float(values.max())
    for white, least_peak in whites.items():
        slack = is_float * _OVERSHOOT * white
        if low >= -slack and (peak == 0 or least_peak <= peak <= white + slack):
            if is_float:
                return np.asarray(np.rint(values.clip(0, white) * (255 / white)), np.uint8)
            return np.asarray(values // ((white + 1) // 256), np.uint8)
    detail = f"they go from {low:g} to {peak:g}; scale them, or save it with 8 bits"
    raise blob.fault("unknown range of values", detail)


def srgb_conversion(blob: Blob) -> ImageCms.ImageCmsTransform | None:
    """Return what takes an image to sRGB, if the user asks for that and it is in another space."""
    if not (blob.decoding.srgb or is_thorough()):
        return None
    profile, mode = _plain_profile(blob.data), "RGB"
    if profile is None or (profile and (profile[16:20] != b"RGB " or not _is_plain_rgb(blob.data))):
        with open_image(blob) as image:
            profile, mode = image.info.get("icc_profile"), image.mode
    if not profile:
        return None
    try:
        transform = _to_srgb(profile, "CMYK" if mode == "CMYK" else Image.getmodebase(mode))
    except _PROFILE_FAULTS:
        advice = "It is read as sRGB, as browsers read it. Remove or repair the profile."
        note_ambiguity(blob.name, "unusable colour profile", advice)
        return None
    if transform and not blob.decoding.srgb:
        advice = "It is read as stored. `LoaderOptions(srgb=True)` converts it."
        note_ambiguity(blob.name, "colour profile other than sRGB", advice)
        return None
    return transform


def _plain_profile(data: bytes) -> bytes | None:
    """Return a file's colour profile, which may be empty, or None if that takes Pillow."""
    if data.startswith(PNG_SIGNATURE):
        return png_profile(data)
    return b"" if data[8:12] == b"WEBP" and _plain_webp_size(data) else _jpeg_profile(data)


def _is_plain_rgb(data: bytes) -> bool:
    if header := png_header(data):
        return header[1] == "RGB"
    with suppress(ValueError, KeyError):
        return simplejpeg.decode_jpeg_header(data)[2] in ("YCbCr", "RGB")
    return False


@lru_cache(256)  # A data set has few profiles, and building a transform takes milliseconds.
def _to_srgb(content: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return a profile's conversion to sRGB, or None if it changes no colour."""
    profile = ImageCms.ImageCmsProfile(io.BytesIO(content))
    if mode != "CMYK":  # A palette or a grey image may have either kind of profile.
        mode = "L" if profile.profile.xcolor_space == "GRAY" and mode != "RGB" else "RGB"
    transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    cube = np.mgrid[:256:51, :256:51, :256:51].reshape(3, 1, -1).T.astype(np.uint8)
    probe = Image.fromarray(cube).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if abs(change).max() > _SRGB_TOLERANCE else None


# Which way up an image is, by its EXIF or XMP metadata and the user's `orientation`

SIDEWAYS = (5, 6, 7, 8)
"""The EXIF orientations that swap height and width."""

# The arguments of `transpose_and_flip` for each EXIF orientation but 1, which changes nothing.
_ORIENTATIONS = {
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}
_FLIP_CODES = {(True, False): 0, (False, True): 1, (True, True): -1}
_PNG_METADATA = (b"eXIf", b"exif", b"XML:com.adobe.xmp")  # A chunk, and the keys of text chunks.


def orientation_to_apply(blob: Blob, upright: bool) -> int:
    """Return the EXIF orientation to apply. `upright` decides if the user chose `auto`."""
    choice = blob.decoding.orientation
    return exif_orientation(blob) if choice == "upright" or (upright and choice == "auto") else 1


def _orientation_for_annotations(blob: Blob, stored: Size, fits: Fits) -> int:
    """Return the EXIF orientation to apply to an image that boxes or masks go with.

    Annotation tools refer to either the stored or the upright pixels. So it is rotated only if the
    annotated size fits the upright image and not the stored one.
    """
    if blob.decoding.orientation != "auto":
        return orientation_to_apply(blob, upright=False)
    orientation = exif_orientation(blob)
    if orientation in SIDEWAYS and not fits(stored) and fits(stored[::-1]):
        return orientation
    if orientation != 1 and fits(stored):
        advice = (
            "Boxes and masks may have been drawn on it either way up, and it is read as stored. "
            'Look at it with `plot`, and set `LoaderOptions(orientation="upright")` or `"stored"`.'
        )
        note_ambiguity(blob.name, "turned by its metadata", advice)
    return 1


def exif_orientation(blob: Blob) -> int:
    """Return a file's EXIF orientation, which is 1 if it has none."""
    if _lacks_metadata(blob):
        return 1
    try:
        with open_image(blob) as image:
            if image.format == "TIFF":  # Pillow has rotated it already.
                return 1
            orientation = image.getexif().get(ExifTags.Base.Orientation)
            return int(orientation) if orientation in _ORIENTATIONS else 1
    except BadSampleError:  # Damaged metadata does not spoil good pixels.
        return 1


def may_hold_png_orientation(part: bytes) -> bool:
    """Tell whether a part of a PNG may hold an orientation. Pillow would decode it all to see."""
    return any(key in part for key in _PNG_METADATA)


def oriented(pixels: Array, orientation: int) -> Array:
    """Apply an EXIF orientation."""
    return pixels if orientation == 1 else transpose_and_flip(pixels, *_ORIENTATIONS[orientation])


def transpose_and_flip(
    pixels: Array, transpose: bool, reverse_rows: bool, reverse_columns: bool
) -> Array:
    """Transpose an image, then reverse it, several times as fast as NumPy would."""
    if transpose:
        pixels = cv2.transpose(pixels)
    code = _FLIP_CODES.get((reverse_rows, reverse_columns))
    return pixels if code is None else cv2.flip(pixels, code)


def _lacks_metadata(blob: Blob) -> bool:
    """Tell, without Pillow, whether a file certainly has no orientation."""
    if blob.data.startswith(PNG_SIGNATURE):
        return not may_hold_png_orientation(png_metadata(blob.data))
    return _segments(blob.data, _METADATA) == [] or bool(_plain_webp_size(blob.data))
