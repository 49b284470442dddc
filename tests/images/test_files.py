"""Image files give the pixels that a viewer shows, within limits, and the store keeps them while in use."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from padless.errors import UserError
from padless.images.decode import decode_image, measure_image
from padless.images.sources import find_source
from padless.images.store import ImageStore
from tests.tiny_vision import noise_png


def save(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_an_image_is_turned_upright_and_its_header_gives_that_size(kind):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = save(Image.open(io.BytesIO(noise_png(0))), kind, exif=exif)
        image = decode_image(data)
        assert image.size == measure_image(data) == ((16, 24) if orientation > 4 else (24, 16))
        assert image.tobytes() == ImageOps.exif_transpose(Image.open(io.BytesIO(data))).tobytes()
        assert ImageOps.exif_transpose(image).tobytes() == image.tobytes()


def test_every_colour_mode_gives_what_a_viewer_shows():
    def new(mode, colour):
        return Image.new(mode, (8, 8), colour)

    palette = new("P", 1)
    palette.putpalette([0, 0, 0, 200, 0, 0])
    grey16 = Image.fromarray(np.full((8, 8), 100 * 257, np.uint16))
    # sRGB's profile with red and blue exchanged, under another name.
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    cases = [
        (save(new("RGBA", (0, 0, 0, 0))), (255, 255, 255)),
        (save(new("LA", (0, 128))), (127, 127, 127)),
        (save(palette), (200, 0, 0)),
        (save(palette, "GIF", transparency=1), (255, 255, 255)),
        (save(grey16), (100, 100, 100)),
        (save(grey16, transparency=100 * 257), (255, 255, 255)),
        (save(new("F", 0.4), "TIFF"), (102, 102, 102)),
        (save(new("I", 100), "TIFF"), (100, 100, 100)),
        (save(new("1", 1)), (255, 255, 255)),
        (save(new("CMYK", (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
        (save(new("RGB", "red"), icc_profile=swapped), (0, 0, 255)),
        (save(new("RGB", "red"), icc_profile=b"damaged"), (255, 0, 0)),
        (save(new("RGB", "red"), "GIF", save_all=True, append_images=[new("RGB", "blue")]), (255, 0, 0)),
    ]
    found = [decode_image(data).getpixel((0, 0)) for data, _ in cases]
    np.testing.assert_allclose(found, [colour for _, colour in cases], atol=3)


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = bytearray(noise_png(0))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(UserError, match="limit of 64,000,000 pixels"):
        measure_image(bytes(data))


def test_other_formats_huge_files_and_local_files_in_requests_are_refused(tmp_path):
    with pytest.raises(UserError, match="none of the formats"):
        ImageStore().add(save(Image.new("RGB", (8, 8)), "EPS"))
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(2**27)
    with pytest.raises(UserError, match="limit of 64 MiB"):
        ImageStore().add(tmp_path / "huge.png")
    path = tmp_path / "a.png"
    for part in ({"path": str(path)}, {"image_url": {"url": path.as_uri()}}, {"base64": str(path)}):
        with pytest.raises(UserError, match="cannot be a local file"):
            find_source({"type": "image"} | part, None)


def test_an_added_image_stays_until_every_add_is_released():
    store = ImageStore()
    key = store.add(noise_png(0))
    assert store.add(noise_png(0)) == key
    store.release(key)
    assert store.read(key) == noise_png(0)
    store.release(key)
    assert key not in store
