"""Pictures of coloured shapes, for the built-in toy dataset `data=shapes`."""

import io
import random
from typing import NamedTuple

from PIL import Image, ImageDraw

SIZE = 256  # pixels on each side
QUARTERS = {"top left": (0, 0), "top right": (1, 0), "bottom left": (0, 1), "bottom right": (1, 1)}
COLOURS = {
    "red": "#e02020",
    "green": "#20a030",
    "blue": "#2040e0",
    "yellow": "#f0d010",
    "purple": "#9020b0",
    "black": "#000000",
}
SIDES = {"triangle": 3, "square": 4, "circle": 64}
SMALL, LARGE = (18, 26), (44, 58)  # ranges of the radius, in pixels


class Shape(NamedTuple):
    kind: str
    colour: str
    quarter: str
    centre: tuple[int, int]
    radius: int


def choose_shapes(rng: random.Random) -> list[Shape]:
    """Return one shape for each quarter of a picture, in different colours. The first is the smallest."""
    shapes, half = list[Shape](), SIZE // 2
    for quarter, colour in zip(rng.sample([*QUARTERS], 4), rng.sample([*COLOURS], 4)):
        radius = rng.randint(*(LARGE if shapes else SMALL))
        x, y = (half * index + rng.randint(radius + 2, half - radius - 2) for index in QUARTERS[quarter])
        shapes.append(Shape(rng.choice([*SIDES]), colour, quarter, (x, y), radius))
    return shapes


def draw_picture(shapes: list[Shape]) -> bytes:
    """Return the picture as a GIF file. A PNG's bytes, and so the data's hash, vary with zlib's version."""
    image = Image.new("P", (SIZE, SIZE), "white")
    for shape in shapes:
        ImageDraw.Draw(image).regular_polygon(
            (shape.centre, shape.radius), SIDES[shape.kind], fill=COLOURS[shape.colour]
        )
    image.save(file := io.BytesIO(), "GIF")
    return file.getvalue()
