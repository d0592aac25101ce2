"""Turn the bytes of a picture's file into the RGB pixels that a viewer would show."""

import io
from contextlib import suppress

import numpy as np
from PIL import Image, ImageCms, ImageOps

# Pillow knows more, but hands some of them to other programs, such as Ghostscript.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
_WHITE_OF_16_BITS = 2**16 - 1


def decode_picture(content: bytes) -> Image.Image:
    """Return the picture in `content` upright, in sRGB, and on white where it is transparent.

    Of an animation, or a file of several pages, this is the first frame. A ValueError completes "the picture ...".
    """
    try:
        picture: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
        picture.load()
        picture = ImageOps.exif_transpose(picture)
    except Image.UnidentifiedImageError:
        raise ValueError("is not a PNG, JPEG, WebP, GIF, BMP, TIFF or AVIF file. Save it as one of those.") from None
    except Image.DecompressionBombError:
        raise ValueError("has too many pixels to be opened safely. Scale it down.") from None
    except Exception as error:  # the decoders' errors have no common base
        raise ValueError(f"is damaged or cut short ({error}). Save or fetch it again.") from None

    profile = picture.info.get("icc_profile")
    if picture.mode.startswith(("I", "F")):
        picture = _in_8_bits(picture)
    is_grey = picture.mode in ("1", "L", "LA")
    opacity = None
    if picture.has_transparency_data:
        picture = picture.convert("RGBA")
        opacity = picture.getchannel("A")
    if picture.mode != "CMYK":
        picture = picture.convert("L" if is_grey else "RGB")
    picture = _in_srgb(picture, profile)
    return picture if opacity is None else Image.composite(picture, Image.new("RGB", picture.size, "white"), opacity)


def _in_8_bits(picture: Image.Image) -> Image.Image:
    """Scale the greys of a picture of 16-bit integers or of floats. Pillow would clip them, to a white picture."""
    values, white = np.asarray(picture), 1 if picture.mode == "F" else _WHITE_OF_16_BITS
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"has values beyond 0 to {white:,}, so it is not clear how it looks. Save it in 8 or 16 bits.")
    grey = Image.fromarray((values * (255 / white)).round().astype(np.uint8))
    if (transparent := picture.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(values != transparent))
    return grey


def _in_srgb(picture: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        with suppress(ImageCms.PyCMSError):  # Viewers too pass over a profile that is broken, or for other channels.
            srgb = ImageCms.createProfile("sRGB")
            picture = ImageCms.profileToProfile(picture, io.BytesIO(profile), srgb, outputMode="RGB") or picture
    return picture.convert("RGB")
