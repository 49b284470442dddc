"""The built-in task `data=shapes`."""

import io
from collections import Counter

import pytest
from PIL import Image, ImageColor

from padless.data.builtin_tasks import generate_shapes
from padless.data.shapes import COLOURS
from tests.recipes.in_process import run_in_process
from tests.recipes.lab import ROOT, lines
from tests.tiny_vision import save_tiny_vision


def test_only_the_picture_tells_the_answer():
    train, held_out = generate_shapes("prompts", 60, seed=0)
    assert len({row["prompt"] for row in train + held_out}) == 1
    assert max(Counter(row["answer"] for row in held_out).values()) < 0.3 * len(held_out)
    for row in train:
        (_, rarest), (next_area, _), *_ = areas = sorted(
            Image.open(io.BytesIO(row["image"])).convert("RGB").getcolors()
        )
        assert rarest == ImageColor.getrgb(COLOURS[row["answer"].lower()])
        assert next_area > 1.1 * areas[0][0] and row["rejected"] != row["chosen"]


def test_the_seed_draws_the_training_pictures_but_not_the_held_out_ones():
    (train, held_out), (other_train, same_held_out) = (generate_shapes("prompts", 5, seed) for seed in (0, 1))
    assert held_out == same_held_out and train != other_train
    assert generate_shapes("pairs", 5, 0)[0] == train


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_grpo_encodes_each_picture_once(family, tmp_path):
    model = save_tiny_vision(tmp_path / "model", family)
    settings = [
        "data=shapes",
        "data.size=4",
        f"model.name_or_path={model}",
        "debug=smoke",
        "hydra.run.dir=run",
    ]
    run_in_process(["python", str(ROOT / "recipes/grpo.py"), *settings], tmp_path)
    step = lines(tmp_path / "run")[1]
    assert (step["padding/images"], step["padding/encoded_images"]) == (4, 2)
