"""A batch with images for a tiny model of each family, and the stock model's loss and gradients on it."""

import copy
from functools import partial

import numpy as np
import torch

from padless.batch import Batch, Sequence
from padless.config import ModelConfig
from padless.images.identity import marker
from padless.layout.inputs import Layout
from padless.layout.plan import Planner
from padless.losses import sft_loss, token_weights
from padless.model.heads import Policy
from padless.model.limits import bidirectional_layers
from padless.model.loading import load_model
from padless.model.vision.features import ImageFeatures
from padless.model.vision.positions import has_three_axis_positions, three_axis_positions
from padless.model.vision.tower import load_tower
from tests.building import assert_matches, gradients_of, learner_of
from tests.once import differentiated
from tests.tiny_vision import StockModel, load_chat, noise_png, save_tiny_vision

FIRST, SECOND, TALL = noise_png(0), noise_png(1), noise_png(2, (16, 40))
# Two rows that differ only in their pixels, one that shares an image, one with two images, one with none.
CONTENTS = [[FIRST, "Which?"], [SECOND, "Which?"], [FIRST, "Which?"], ["This", TALL, "or", FIRST], ["None"]]
REPLIES = [[40, 41, 42], [40, 41, 42], [40, 43], [50, 51], [60]]


def tokenise(chat, content):
    """Return the prompt's ids for one user message: a list of strings and image files' bytes."""
    text = "".join(x if isinstance(x, str) else marker(chat.images.store.add(x)) for x in content)
    return list(chat.encode([chat.render([{"role": "user", "content": text}], generate=True)])[0])


class VisionCase:
    """A tiny model, `CONTENTS` and `REPLIES` as a batch, and the stock model's SFT loss on them."""

    def __init__(self, folder, family, **text_changes):
        if not (folder / "config.json").exists():  # in a launch, transformers would save on rank 0 alone
            save_tiny_vision(folder, family, **text_changes)
        self.chat, self.stock, self.source = load_chat(folder), StockModel(folder), ModelConfig(str(folder))
        self.prompts = [tokenise(self.chat, content) for content in CONTENTS]
        self.batch = Batch.of([Sequence(np.array(p + r), len(p))] for p, r in zip(self.prompts, REPLIES))
        self.logprobs = list(map(self.stock.logprobs, CONTENTS, REPLIES))
        self.model = load_model(self.source)
        # The stock model's parameters that the loss reaches, by their names in padless's model.
        stock = dict(self.stock.model.named_parameters())
        self.parameters = {
            name: stock[name if name in stock else name.replace("model.", "model.language_model.", 1)]
            for name, _ in self.model.named_parameters()
            if not any(part in name for part in ("vision", "multi_modal"))
        }
        self.loss = differentiated(-torch.cat(self.logprobs).mean(), self.parameters.values())

    def policy(self):
        policy = Policy(copy.deepcopy(self.model), None)
        for name, parameter in policy.model.named_parameters():
            parameter.requires_grad_(name in self.parameters)
        return policy

    def learner(self, policy, dtype=torch.float32):
        learner = learner_of(policy, Layout("packed"), dtype=dtype)
        device = learner.weights.ranks.device
        learner.image_features = ImageFeatures(
            self.chat.images, lambda: load_tower(self.source).to(device, dtype)
        )
        return learner

    def plan_with(self, learner, layout, budget):
        config = self.stock.model.config
        three_axes = partial(three_axis_positions, self.chat.images)
        learner.layout = Layout(
            layout, three_axis_positions=three_axes if has_three_axis_positions(config) else None
        )
        limits = {"ranks": learner.weights.ranks.size, "whole_images": bool(bidirectional_layers(config))}
        learner.planner = Planner(layout, budget, **limits)

    def update(self, learner, layout, budget):
        """Run one SFT update under `padding=layout`, and return it with its gradients."""
        self.plan_with(learner, layout, budget)
        return gradients_of(learner, self.batch, sft_loss, weights=token_weights(self.batch.loss_mask))

    def assert_exact(self, learner, layout, budget):
        update, gradients = self.update(learner, layout, budget)
        assert_matches(update, gradients, self.loss, self.parameters)
        return update
