"""From any colour mode, depth, transparency and profile to 8-bit RGB."""

import io
from contextlib import suppress
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

from lit_data.ambiguities import is_thorough, note_ambiguity
from lit_data.arrays import Array
from lit_data.readers.images.jpeg import jpeg_profile
from lit_data.readers.images.pillow import open_image
from lit_data.readers.images.png import PNG_SIGNATURE
from lit_data.storage.files import Blob

# What white may be, each with the least peak that speaks for it: a lower one would look black.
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
    if not (blob.decoding.srgb or is_thorough()) or _is_plainly_srgb(blob.data):
        return None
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


def _is_plainly_srgb(data: bytes) -> bool:
    """Spare the commonest files the cost of opening them with Pillow."""
    if data.startswith(PNG_SIGNATURE):
        return data.find(b"iCCP", 0, data.find(b"IDAT")) < 0
    if profile := jpeg_profile(data):
        with suppress(*_PROFILE_FAULTS):
            return profile[16:20] == b"RGB " and _to_srgb(profile, "RGB") is None
    return profile == b""


@lru_cache(256)  # A data set has few profiles, and building a transform takes milliseconds.
def _to_srgb(content: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None for a profile that changes no colour, as its name does not tell."""
    profile = ImageCms.ImageCmsProfile(io.BytesIO(content))
    if mode != "CMYK":  # A palette or a grey image may have either kind of profile.
        mode = "L" if profile.profile.xcolor_space == "GRAY" and mode != "RGB" else "RGB"
    transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    cube = np.mgrid[:256:51, :256:51, :256:51].reshape(3, 1, -1).T.astype(np.uint8)
    probe = Image.fromarray(cube).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if abs(change).max() > _SRGB_TOLERANCE else None
