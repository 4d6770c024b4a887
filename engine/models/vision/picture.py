"""Decodes an image as a person sees it. The front end checks it so, and the worker reads it so."""

import contextlib
import io
import warnings

from PIL import Image, ImageCms, ImageOps

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_SIXTEEN_BITS = ("I", "I;16", "I;16B", "I;16L")

Image.MAX_IMAGE_PIXELS = None  # the bound is a setting
warnings.filterwarnings("ignore", module=r"PIL\.")  # of faulty EXIF, and the like


def open_picture(data: bytes) -> Image.Image:
    """Opens an image file, of which it reads only the header.

    Here and in `as_seen`, Pillow raises errors of many kinds for a damaged file.
    """
    return Image.open(io.BytesIO(data), formats=FORMATS)


def as_seen(picture: Image.Image) -> Image.Image:
    """Returns the picture's first frame in sRGB, upright, and on white where it is transparent."""
    profile = picture.info.get("icc_profile")
    picture = ImageOps.exif_transpose(picture)
    if picture.mode in _SIXTEEN_BITS:  # converting would clip it
        picture = picture.point(lambda value: value / 257).convert("L")
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")
    if profile:
        with contextlib.suppress(ImageCms.PyCMSError):  # a viewer also passes over a profile that does not fit
            srgb = ImageCms.createProfile("sRGB")
            picture = ImageCms.profileToProfile(picture, io.BytesIO(profile), srgb, outputMode="RGB") or picture
    return picture.convert("RGB")
