"""Runs recipes on a tiny vision-language model and rows with images."""

from functools import cached_property

import torch

from tests.recipes.lab import Lab, lines, write_rows
from tests.tiny_vision import StockModel, noise_png, save_tiny_vision

IMAGES = [noise_png(0), noise_png(1), noise_png(2, (16, 40))]
# The images and the reply of each row. The first two rows differ only in their pixels.
ROWS = [([0], "red"), ([1], "blue"), ([0], "green one"), ([2, 1], "two"), ([], "none"), ([2], "tall")]


class VisionLab(Lab):
    """A `Lab` whose rows have images. Every step has all six rows, and so three distinct images."""

    def __init__(self, folder, family):
        super().__init__(folder, save_tiny_vision(folder / "base", family))
        self.family = family
        for number, image in enumerate(IMAGES):
            (folder / f"{number}.png").write_bytes(image)
        rows = [
            {"prompt": "Which?", "images": [f"{n}.png" for n in images], "completion": reply}
            | {"chosen": reply, "rejected": "no"}
            for images, reply in ROWS
        ]
        write_rows(self.rows, rows)

    @cached_property
    def teacher(self):
        return save_tiny_vision(self.folder / "teacher", self.family, seed=1)

    def settings(self, recipe):
        return [*super().settings(recipe), "train.batch_size=6", "train.max_steps=2", "eval.max_examples=2"]


def stock_eval_loss(stock: StockModel):
    """Return the SFT loss that transformers' own model and processor give the two held-out rows."""
    encode = stock.processor.tokenizer.encode
    with torch.no_grad():
        logprobs = [
            stock.logprobs([IMAGES[number], "Which?"], encode(f"{reply}<|end|>"))
            for (number,), reply in ROWS[:2]
        ]
    return -torch.cat(logprobs).mean().item()


def encoded_images(run):
    return [line["padding/encoded_images"] for line in lines(run) if line["step"]]
