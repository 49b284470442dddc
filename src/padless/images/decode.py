"""Reads an image file into the RGB pixels that a viewer would show."""

import io

from PIL import Image, ImageOps


def decode_image(data: bytes) -> Image.Image:
    """Return the image upright and in RGB, with any transparent parts on white."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
