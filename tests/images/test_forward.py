"""Images' tokens and log-probs equal those of transformers' own processor and model."""

from functools import partial

import numpy as np
import pytest
import torch

from padless.batch import Batch, Sequence
from padless.config import ModelConfig
from padless.images.identity import marker, to_placeholders
from padless.kernels.pass_runner import run_passes
from padless.layout.inputs import Layout
from padless.layout.plan import Planner
from padless.model.heads import Policy
from padless.model.loading import load_model
from padless.model.vision.features import ImageFeatures
from padless.model.vision.positions import has_three_axis_positions, three_axis_positions
from padless.model.vision.tower import load_tower
from tests.tiny_vision import FAMILIES, StockModel, load_chat, noise_png, save_tiny_vision

FIRST, SECOND, TALL = noise_png(0), noise_png(1), noise_png(2, (16, 40))
CONTENTS = [[FIRST, "Which?"], [SECOND, "Which?"], [FIRST, "Which?"], ["This", TALL, "or", FIRST], ["None"]]


def tokenise(chat, content):
    text = "".join(x if isinstance(x, str) else marker(chat.images.store.add(x)) for x in content)
    return chat.encode([chat.render([{"role": "user", "content": text}], generate=True)])[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_rows_that_differ_only_in_pixels_get_the_stock_models_logprobs(family, tmp_path):
    folder = save_tiny_vision(tmp_path, family)
    chat, stock, source = load_chat(folder), StockModel(folder), ModelConfig(str(folder))
    prompts = [tokenise(chat, content) for content in CONTENTS]
    for prompt, content in zip(prompts, CONTENTS):
        ids = to_placeholders(np.array(prompt), chat.images.processor.placeholder_id)
        assert ids.tolist() == stock.inputs(content)["input_ids"][0].tolist()
    if family.startswith("gemma"):
        return
    replies = [[40, 41, 42], [40, 41, 42], [40, 43], [50, 51], [60]]
    batch = Batch.of([Sequence(np.array(p + r), len(p))] for p, r in zip(prompts, replies))
    positions = (
        partial(three_axis_positions, chat.images) if has_three_axis_positions(stock.model.config) else None
    )
    features = ImageFeatures(chat.images, partial(load_tower, source))
    policy, expected = Policy(load_model(source), None), list(map(stock.logprobs, CONTENTS, replies))
    assert (expected[0] - expected[1]).abs().max() > 0.01
    for name, budget in ("per_microbatch", 999), ("shared_prefix", 999), ("shared_prefix", 5):
        layout = Layout(name, three_axis_positions=positions)
        passes = Planner(name, max_tokens=budget).plan(batch).scoring_passes[0]
        for seq_ids, flat in run_passes(policy, layout, passes, torch.device("cpu"), image_features=features):
            torch.testing.assert_close(flat, torch.cat([expected[i] for i in seq_ids]), atol=1e-3, rtol=0)
