"""Pictures as people save them read as they look."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from hf_moe.data.pictures.decoding import decode_picture

RED, BLUE, WHITE, BLACK = (200, 20, 20), (20, 20, 200), (255, 255, 255), (0, 0, 0)


def halves(left=RED, right=BLUE, mode="RGB"):
    picture = Image.new(mode, (32, 16), left)
    picture.paste(Image.new(mode, (16, 16), right), (16, 0))
    return picture


def greys(left, right, dtype):
    return Image.fromarray(np.array([[left] * 16 + [right] * 16] * 16, dtype))


def saved(picture, format="PNG", **options):
    picture.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def on_its_side(format):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    return saved(halves().transpose(Image.Transpose.ROTATE_90), format, exif=exif)


def profile_with_red_and_blue_swapped():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"#XYZ").replace(b"bXYZ", b"rXYZ").replace(b"#XYZ", b"bXYZ")


PALETTE = halves().quantize(2)
BLUE_ENTRY = PALETTE.getpixel((24, 8))
LOOKS = {
    **{name: (saved(halves(), name), RED, BLUE) for name in ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "AVIF")},
    **{f"rotated {name}": (on_its_side(name), RED, BLUE) for name in ("JPEG", "PNG", "TIFF", "WEBP")},
    "transparent": (saved(halves((*RED, 255), (0, 0, 0, 0), "RGBA")), RED, WHITE),
    "half transparent": (saved(halves((*RED, 255), (0, 0, 0, 128), "RGBA")), RED, (127,) * 3),
    "transparent colour": (saved(halves(), transparency=BLUE), RED, WHITE),
    "transparent grey": (saved(halves((50, 255), (0, 0), "LA")), (50,) * 3, WHITE),
    "palette": (saved(PALETTE), RED, BLUE),
    "transparent palette": (saved(PALETTE, transparency=BLUE_ENTRY), RED, WHITE),
    "transparent GIF": (saved(PALETTE, "GIF", transparency=BLUE_ENTRY), RED, WHITE),
    "animation": (saved(halves(), "GIF", save_all=True, append_images=[halves(BLUE, RED)]), RED, BLUE),
    "CMYK JPEG": (saved(halves().convert("CMYK"), "JPEG"), RED, BLUE),
    "CMYK TIFF": (saved(halves().convert("CMYK"), "TIFF"), RED, BLUE),
    "grey": (saved(halves(50, 180, "L"), "JPEG"), (50,) * 3, (180,) * 3),
    "black and white": (saved(halves(0, 1, "1")), BLACK, WHITE),
    "16 bits": (saved(greys(50 * 257, 180 * 257, "uint16")), (50,) * 3, (180,) * 3),
    "16 bits, big-endian": (saved(greys(50 * 257, 180 * 257, ">u2"), "TIFF"), (50,) * 3, (180,) * 3),
    "16 bits, transparent": (saved(greys(50 * 257, 7, "uint16"), transparency=7), (50,) * 3, WHITE),
    "floats": (saved(greys(0.2, 1, "float32"), "TIFF"), (51,) * 3, WHITE),
    "profile": (saved(halves(BLUE, RED), icc_profile=profile_with_red_and_blue_swapped()), RED, BLUE),
    "broken profile": (saved(halves(), icc_profile=b"nonsense"), RED, BLUE),
}


@pytest.mark.parametrize("name", LOOKS)
def test_a_picture_reads_as_it_looks(name):
    content, left, right = LOOKS[name]
    picture = decode_picture(content)
    assert (picture.mode, picture.size) == ("RGB", (32, 16))
    assert picture.getpixel((6, 8)) + picture.getpixel((26, 8)) == pytest.approx(left + right, abs=5)


NOISE = Image.effect_noise((64, 64), 50)
UNREADABLE = {
    "empty": (b"", "is not a PNG"),
    "a page": (b"<html>Not found</html>", "is not a PNG"),
    "PostScript": (saved(halves(), "EPS"), "is not a PNG"),
    "half a PNG": (saved(NOISE)[:2000], "cut short"),
    "half a JPEG": (saved(NOISE, "JPEG")[:1000], "cut short"),
    "measurements": (saved(greys(-1000, 3000, "float32"), "TIFF"), "not clear how it looks"),
    "a bomb": (b"P5 20000 20000 255 ", "too many pixels"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_what_cannot_be_shown_is_refused(name):
    content, message = UNREADABLE[name]
    with pytest.raises(ValueError, match=message):
        decode_picture(content)
