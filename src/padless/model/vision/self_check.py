"""Compares padless's handling of images with transformers' own multimodal forward pass, from pixels.

This check runs at start-up, in fp32. The multimodal model that it compares with is put together from the
run's language model and a shortened vision tower, so it takes little time and next to no memory.
"""

import inspect
import io
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from padless.batch import Batch, Sequence, Tokens
from padless.chat.images import ChatImages
from padless.chat.tokenizer import ChatTokenizer
from padless.config import ModelConfig
from padless.errors import UserError
from padless.images.identity import MARKER, marked_keys, marker, to_placeholders
from padless.kernels.attention import Unsupported, set_attn_implementation
from padless.layout.inputs import upload
from padless.layout.microbatch import Positions
from padless.model.heads import Policy
from padless.model.vision.features import ImageFeatures
from padless.model.vision.positions import has_three_axis_positions, three_axis_positions
from padless.model.vision.tower import VisionTower, load_tower

# Wide, so that a processor which cuts images into tiles makes few, and swapping rows with columns shows.
IMAGE_SIZE = 128, 32
RESPONSE_LENGTH = 4


class ImageRun(NamedTuple):
    """A run that may show its model images."""

    source: ModelConfig
    chat: ChatTokenizer
    required: bool  # its data has images. Otherwise an environment may return some, or it may stay text-only

    def refuse(self, reason: str) -> None:
        """Make the first image that reaches the run stop it, with this reason."""
        self.chat.images.refusal = reason


class ImageProbe:
    """Three short dialogues, with the logits that transformers' own multimodal model gives them.

    Two have two images each and differ only in the second one's pixels, and the third has none.

    Attributes:
        batch: The dialogues' sequences. The last `RESPONSE_LENGTH` tokens of each are its response.
        logits: The `[3, RESPONSE_LENGTH, vocabulary]` fp32 logits that predict those tokens.
        three_axis_positions: What the run's `Layout` needs under that name.
    """

    @torch.backends.cudnn.flags(enabled=False)  # it would round the tower's convolution to TF32
    def __init__(self, policy: Policy, run: ImageRun, device: torch.device) -> None:
        self.required, self.refuse, chat, images = run.required, run.refuse, run.chat, run.chat.images
        self.three_axis_positions: Callable[[Tokens], Positions] | None = None
        if has_three_axis_positions(policy.model.config):
            self.three_axis_positions = partial(three_axis_positions, images)
        try:
            first, second = (marker(images.store.add(noise_png(seed, IMAGE_SIZE))) for seed in range(2))
            texts = [
                chat.render([{"role": "user", "content": f"{content} Which is brighter?"}], generate=True)
                for content in (f"See{first}and{second}", f"See{first}and{first}", "Day or night.")
            ]
            rows = [np.array(ids, np.int64) for ids in chat.encode(texts)]
            tower = _shorten(load_tower(run.source)).place(device, torch.float32)
        except UserError as error:  # such as a missing processor
            raise Unsupported(str(error).rstrip(".")) from error
        self.batch = Batch.of([Sequence(row, len(row) - RESPONSE_LENGTH)] for row in rows)
        self._image_ids = rows[0][rows[0] < 0]  # it has both images
        self._features = ImageFeatures(images, lambda: tower)(self._image_ids)
        stock = _join(tower, policy, run.source)
        self.logits = torch.stack([_stock_logits(stock, images, *row, device) for row in zip(texts, rows)])

    def features(self, image_ids: Tokens) -> Tensor:
        """Return the `[tokens, layers, hidden]` features of the dialogues' image tokens, given their ids."""
        return self._features[
            upload((image_ids[:, None] == self._image_ids).argmax(1), self._features.device)
        ]


def noise_png(seed: int, size: tuple[int, int]) -> bytes:
    """Return the bytes of a PNG file of random pixels, `size[0]` wide."""
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def processor_inputs(images: ChatImages, text: str) -> Any:
    """Return the tensors that the model's own processor makes of a rendered dialogue and its images."""
    pixels = list(map(images.store.open, marked_keys(text)))
    return images.processor.processor(
        text=[MARKER.sub(images.processor.tag, text)],
        images=[pixels] if pixels else None,
        add_special_tokens=False,
        return_tensors="pt",
    )


def _shorten(tower: VisionTower) -> VisionTower:
    """Make each stack of equal blocks in a tower run only its first, and free the others' weights.

    The tower's arguments and outputs are what the check is about, and a real tower takes seconds on a CPU.
    """
    for stack in [module for module in tower.modules() if isinstance(module, nn.ModuleList)]:
        shapes = {tuple(weight.shape for weight in block.parameters()) for block in stack}
        if len(shapes) == 1 and isinstance(stack[0], GradientCheckpointingLayer):
            _repeat_first_output(*stack)
    return tower


def _repeat_first_output(first: nn.Module, *others: nn.Module) -> None:
    latest: dict[str, Any] = {}
    first.register_forward_hook(lambda _, __, output: latest.update(output=output))
    for block in others:  # they stay in place, since models pick features by a block's index
        block._modules.clear()
        vars(block)["forward"] = lambda *_, **__: latest["output"]


def _join(tower: VisionTower, policy: Policy, source: ModelConfig) -> Any:
    """Return transformers' multimodal model, made of the tower's and the policy's own modules."""
    with torch.device("meta"):
        stock = transformers.AutoModelForImageTextToText.from_config(
            tower.model.config, trust_remote_code=source.trust_remote_code
        )
    for model in (policy.model, tower.model):
        set_attn_implementation(model, policy.default_attention)
    name = next(name for name, child in stock.base_model.named_children() if child is stock.get_decoder())
    setattr(tower.model, name, policy.model.get_decoder())
    setattr(stock, stock.base_model_prefix, tower.model)
    stock.set_output_embeddings(policy.model.get_output_embeddings())
    return stock.eval()


def _stock_logits(stock: Any, images: ChatImages, text: str, tokens: Tokens, device: torch.device) -> Tensor:
    """Return the logits that predict a dialogue's response, through the model's own processor."""
    inputs = processor_inputs(images, text)
    if inputs["input_ids"][0].tolist() != to_placeholders(tokens, images.processor.placeholder_id).tolist():
        raise Unsupported("its processor gives a dialogue with images other token ids than padless does")
    can_slice = "logits_to_keep" in inspect.signature(stock.forward).parameters
    last_only = {"logits_to_keep": RESPONSE_LENGTH + 1} if can_slice else {}
    logits = stock(**inputs.to(device), use_cache=False, **last_only).logits
    return logits[0, -RESPONSE_LENGTH - 1 : -1].float()
