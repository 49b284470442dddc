"""The self-test's `images` checks, on a small random Gemma 3 and Qwen3-VL.

They compare training and generation with transformers' own multimodal model, which is given one dialogue at
a time as text and pixels. Gemma 3 attends both ways inside an image. Qwen3-VL has positions with three axes,
and adds an image's features to several layers.
"""

import copy
import json
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoConfig, AutoModelForImageTextToText

from padless.batch import Batch, Sequence, Tokens
from padless.chat.tokenizer import load_chat_tokenizer
from padless.config import DataConfig, ModelConfig
from padless.engines.local.images import PromptImages
from padless.images.identity import marker
from padless.images.processor import why_transformers_is_too_old
from padless.kernels.attention import AttentionLayer, AttentionOptions
from padless.kernels.kernel_checks import TOLERANCE, check_attention
from padless.kernels.segment_attention import CPU_FLASH, VARLEN
from padless.layout.microbatch import LAYOUTS
from padless.layout.plan import Planner
from padless.losses import sft_loss, token_weights
from padless.model.limits import bidirectional_layers
from padless.model.loading import load_model
from padless.model.multimodal import drop_towers
from padless.model.vision.features import ImageFeatures
from padless.model.vision.self_check import ImageRun, noise_png, processor_inputs
from padless.model.vision.tower import load_tower
from padless.parallel.ranks import Ranks
from padless.selftest.checks import (
    CheckSkipped,
    Measurements,
    Section,
    Tensors,
    compare_with_oracle,
    reference_and_tolerance,
)
from padless.selftest.exactness import (
    Prepare,
    check_start_up,
    compare_last_gradients,
    require_compiled,
    try_compile,
)
from padless.selftest.models import SMALL, PreparedModel, build_requests, random_tokens, run_requests
from padless.selftest.recipes import END, byte_tokenizer

TEXT = SMALL | {"eos_token_id": 0, "bos_token_id": None, "pad_token_id": None}
VISION = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 4, "initializer_range": 0.2}
PLACEHOLDER_ID = 257  # the first id after those of the bytes and of the end of a turn
SPECIAL_TOKENS = {
    "image_token": "<|image_pad|>",
    "boi_token": "<|vision_start|>",
    "eoi_token": "<|vision_end|>",
}
TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ 'TAG' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}" + END + "{% endfor %}"
)
# For each model type: what its chat template writes for an image, its config, and its processors' settings.
MODELS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "gemma3": (
        "<|vision_start|>",
        {
            "text_config": TEXT
            | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 100},
            "vision_config": VISION | {"image_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2},
            "mm_tokens_per_image": 144,
            "image_token_index": PLACEHOLDER_ID,
        },
        {
            "image_processor": {
                "image_processor_type": "Gemma3ImageProcessor",
                "size": {"height": 48, "width": 48},
            },
            "image_seq_length": 144,
        },
    ),
    "qwen3_vl": (
        "<|vision_start|><|image_pad|><|vision_end|>",
        {
            "text_config": TEXT | {"rope_parameters": {"mrope_section": [12, 10, 10], "rope_theta": 100.0}},
            "vision_config": VISION
            | {
                "depth": 2,
                "num_heads": 2,
                "out_hidden_size": SMALL["hidden_size"],
                "deepstack_visual_indexes": [0],
            },
            "image_token_id": PLACEHOLDER_ID,
        },
        {
            "image_processor": {
                "image_processor_type": "Qwen2VLImageProcessor",
                "patch_size": 4,
                "size": {"shortest_edge": 64, "longest_edge": 2**14},
            },
        },
    ),
}
BELOW_ONE_IMAGE = 100  # a token budget


def image_checks(ranks: Ranks, dtype: torch.dtype) -> Section:
    """For each model, yield checks of its start-up, its gradients in each layout, and its generation."""
    yield "attention both ways", partial(_check_attention, ranks.device, dtype)
    if reason := why_transformers_is_too_old():
        yield "models", partial(_skip, reason)
        return
    for name in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            # Built lazily, so that an error in building is reported as the first check's failure.
            yield from _model_checks(name, cache(partial(_Case, name, Path(folder), ranks, dtype)))


def _skip(reason: str) -> Measurements:
    raise CheckSkipped(reason)


def _check_attention(device: torch.device, dtype: torch.dtype) -> Measurements:
    """Check the device's fastest kernel on the attention layers of real Gemma models."""
    layers = [AttentionLayer(4, 2, dim, dim, AttentionOptions(1.0, window=1)) for dim in (128, 256)]
    kernel = VARLEN if device.type == "cuda" else CPU_FLASH
    return {
        "error": check_attention(kernel, layers, device, dtype, with_images=True),
        "limit": TOLERANCE[dtype],
    }


def _model_checks(name: str, case: Callable[[], "_Case"]) -> Section:
    prepare: Prepare = cache(lambda: case().prepare())
    compiled: Prepare = partial(require_compiled, cache(lambda: try_compile(case().prepare)))

    def check_gradients(prepare: Prepare, layout: str, budget: int = 900) -> Measurements:
        return case().check_gradients(prepare(), layout, budget)

    yield f"{name}, start-up", partial(check_start_up, prepare, set())
    for layout in LAYOUTS:
        yield f"{name}, {layout}", partial(check_gradients, prepare, layout)
    yield f"{name}, below one image", partial(check_gradients, prepare, "shared_prefix", BELOW_ONE_IMAGE)
    yield f"{name}, decoder", lambda: case().check_decoder(prepare())
    yield f"{name}, compiled", partial(check_gradients, compiled, "shared_prefix", BELOW_ONE_IMAGE)
    yield f"{name}, compiled decoder", lambda: case().check_decoder(compiled())


class _Case:
    """A model with its processor, and prompts of which two differ only in their pixels."""

    def __init__(self, model_type: str, folder: Path, ranks: Ranks, dtype: torch.dtype) -> None:
        self.ranks, self.dtype = ranks, dtype
        self.stock, self.source = _save_model(model_type, folder), ModelConfig(str(folder))
        self.chat = chat = load_chat_tokenizer(self.source, DataConfig())
        self.features = ImageFeatures(chat.images, lambda: load_tower(self.source).place(ranks.device, dtype))
        sizes = (128, 72), (128, 72), (40, 88)
        first, second, tall = (marker(chat.images.store.add(noise_png(*x))) for x in enumerate(sizes))
        contents = f"See {first}, and?", f"See {second}, and?", f"See {first}, or {tall}?", "See nothing."
        self.texts = [chat.render([{"role": "user", "content": text}], generate=True) for text in contents]
        self.prompts = [np.array(ids, np.int64) for ids in chat.encode(self.texts)]
        self.replies = [random_tokens(np.random.default_rng(length), length) for length in (5, 40)]
        self.reference = reference_and_tolerance(self._stock_gradients, self.stock, dtype)

    def prepare(self) -> PreparedModel:
        images = ImageRun(self.source, self.chat, required=True)
        return PreparedModel(drop_towers(load_model(self.source)), self.ranks, self.dtype, images)

    def check_gradients(self, prepared: PreparedModel, layout: str, budget: int) -> Measurements:
        """Compare the gradients of one SFT update with those of transformers' own model."""
        batch = Batch.of(
            [Sequence(np.append(p, reply), len(p)) for reply in self.replies] for p in self.prompts
        )
        learner = prepared.learner(
            Planner(layout, budget, whole_images=bool(bidirectional_layers(self.stock.config)))
        )
        learner.image_features = self.features
        update = learner.update(batch, sft_loss, weights=token_weights(batch.loss_mask))
        return compare_last_gradients(prepared, *self.reference) | {"positions": update.padding.computed}

    def check_decoder(self, prepared: PreparedModel) -> Measurements:
        """Compare the log-probs that the built-in engine samples with those of transformers' own model."""
        decoder = prepared.decoder.with_images(PromptImages(self.features, prepared.layout))
        # A reply ends at a special token, because transformers refuses a placeholder that has no image.
        engine = prepared.engine(
            decoder, stop_ids=range(PLACEHOLDER_ID, int(SMALL["vocab_size"])), cache_gib=0.01
        )
        requests = run_requests(engine, build_requests(self.prompts, samples=2, max_new_tokens=20))
        name = "the tensor of sampled log-probs"

        @torch.no_grad()
        def stock_logprobs(model: Any) -> Tensors:
            rows = [(self.texts[index // 2], np.array(r.ids)) for index, r in enumerate(requests)]
            return {name: torch.cat([self._stock_logprobs(model, *row) for row in rows])}

        actual = {name: torch.tensor([logprob for request in requests for logprob in request.logprobs])}
        return compare_with_oracle(actual, stock_logprobs, self.stock, self.dtype)

    def _stock_gradients(self, model: Any) -> Tensors:
        rows = [self._stock_logprobs(model, text, reply) for text in self.texts for reply in self.replies]
        trained = {
            name: x for name, x in model.named_parameters() if "language_model" in name or "lm_head" in name
        }
        return dict(zip(trained, torch.autograd.grad(-torch.cat(rows).mean(), list(trained.values()))))

    def _stock_logprobs(self, model: Any, text: str, reply: Tokens) -> Tensor:
        inputs, targets = processor_inputs(self.chat.images, text), torch.from_numpy(reply)
        inputs["input_ids"] = torch.cat([inputs["input_ids"], targets[None, :-1]], dim=1)
        for name in inputs.keys() & {"attention_mask", "token_type_ids", "mm_token_type_ids"}:
            inputs[name] = F.pad(inputs[name], (0, len(reply) - 1), value=name == "attention_mask")
        logits = model(**inputs, use_cache=False).logits[0, -len(reply) :]
        return -F.cross_entropy(logits.double(), targets, reduction="none")


def _save_model(model_type: str, folder: Path) -> Any:
    """Write a random model with its tokenizer and processor, and return the model."""
    tag, settings, processor = copy.deepcopy(MODELS[model_type])
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(model_type, **settings)).eval()
    for name, weight in model.named_parameters():
        if "projection" in name:
            weight.detach().normal_(std=0.1)  # Gemma 3's starts as zeros, which would hide the pixels
    model.save_pretrained(folder)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(list(SPECIAL_TOKENS.values()), special_tokens=True)
    tokenizer.chat_template = TEMPLATE.replace("TAG", tag)
    tokenizer.save_pretrained(folder)
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | SPECIAL_TOKENS))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor.pop("image_processor")))
    (folder / "processor_config.json").write_text(json.dumps(processor))
    return model
