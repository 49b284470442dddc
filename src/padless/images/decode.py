"""Reads an image file into the RGB pixels that a viewer would show, within limits on its size."""

import base64
import io
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from padless.errors import UserError, first_line

MAX_IMAGE_BYTES = 64 * 2**20
MAX_IMAGE_PIXELS = 64_000_000
# Pillow knows many more, some of which it hands to other programs, as it hands EPS to Ghostscript.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")

_ORIENTATIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)
_TOO_MANY_PIXELS = f"The image is over the limit of {MAX_IMAGE_PIXELS:,} pixels. Scale it down."


def check_file_size(num_bytes: int) -> None:
    if num_bytes > MAX_IMAGE_BYTES:
        raise UserError(f"The image is over the limit of {MAX_IMAGE_BYTES // 2**20} MiB. Scale it down.")


def read_image_file(path: Path) -> bytes:
    """Return a file's content. A pipe or a device, which might never end, is not even opened."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise UserError(f"The image {path} is not a regular file.")
        check_file_size(status.st_size)
        return path.read_bytes()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read the image {str(path)[:300]}: {reason}.") from error


def measure_image(data: bytes) -> tuple[int, int]:
    """Return the width and height of the upright image, from the file's header alone."""
    with _open(data) as image:
        return (image.height, image.width) if _read_orientation(image) in _SIDEWAYS else image.size


def is_image_file(data: bytes) -> bool:
    """Return whether the bytes start as a file in one of `FORMATS` does."""
    Image.init()
    return any(
        name in Image.OPEN and (accepts := Image.OPEN[name][1]) and accepts(data[:16]) for name in FORMATS
    )


def find_media_type(data: bytes) -> str:
    """Return an image file's MIME type, such as `image/png`."""
    with _open(data) as image:
        return f"image/{str(image.format).lower().replace('mpo', 'jpeg')}"  # MPO is a JPEG with more frames


def check_image(data: bytes) -> None:
    """Raise if an image file is truncated or broken."""
    with _open(data) as image:
        image.draft(None, (1, 1))  # reads all of a JPEG, but computes only a 64th of its pixels
        image.load()


def decode_image(data: bytes) -> Image.Image:
    """Return the file's first frame upright and in sRGB, with any transparent parts on white."""
    with _open(data) as image:
        return _as_viewed(image)


def encode_image(image: Image.Image) -> bytes:
    """Return a PNG file of an image in memory, as a viewer would show it."""
    with _explain_errors():
        _check_pixels(image)
        _as_viewed(image).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def to_data_url(data: bytes, media_type: str) -> str:
    """Return an image file as a URL such as `data:image/png;base64,...`."""
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


@contextmanager
def _open(data: bytes) -> Iterator[Image.Image]:
    check_file_size(len(data))
    Image.init()
    with _explain_errors():
        image = Image.open(io.BytesIO(data), formats=[name for name in FORMATS if name in Image.OPEN])
        _check_pixels(image)
        yield image


@contextmanager
def _explain_errors() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except UnidentifiedImageError:
        raise UserError(f"The image is in none of the formats {', '.join(FORMATS)}.") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise UserError(_TOO_MANY_PIXELS) from None
    except Exception as error:  # each format's decoder raises its own types
        raise UserError(f"The image is broken: {first_line(error).rstrip('.')}.") from error


def _check_pixels(image: Image.Image) -> None:
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise UserError(_TOO_MANY_PIXELS)


def _read_orientation(image: Image.Image) -> int | None:
    """Return the EXIF orientation that is still to be applied. Viewers ignore EXIF data that is damaged."""
    if image.format != "TIFF":  # which Pillow turns upright itself
        with suppress(Exception):
            # PNG's own `getexif` decodes the image, to look for a chunk that browsers do not read.
            return Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    return None


def _as_viewed(image: Image.Image) -> Image.Image:
    turn, profile = _ORIENTATIONS.get(_read_orientation(image) or 1), image.info.get("icc_profile")
    image = _to_eight_bits(image)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    image = _to_srgb(image, profile)
    if alpha:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    image.info.clear()  # or another reader would apply the orientation and the profile again
    return image if turn is None else image.transpose(turn)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit and floating-point greys, which Pillow's `convert` would clip to white or black."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image))
    if image.mode == "F":
        white = 1 if values.max() <= 1 else 255
    else:  # 32 bits are what `Image.fromarray` makes of ordinary integers, which are mostly 8-bit values
        white = 255 if image.mode == "I" and values.max() <= 255 else 65535
    grey = Image.fromarray(
        (values.astype(np.float32).clip(0, white) * (255 / white)).round().astype(np.uint8)
    )
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]).convert("L"))
    return grey


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Return a new RGB image, converted by its ICC profile. Viewers ignore a profile that is unusable."""
    if profile:
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError, OSError):
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "sRGB" not in ImageCms.getProfileDescription(source):
                colours = image.convert({"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB"))
                srgb = ImageCms.createProfile("sRGB")
                image = ImageCms.profileToProfile(colours, source, srgb, outputMode="RGB") or image
    return (image.convert("RGBA") if image.has_transparency_data else image).convert("RGB")
