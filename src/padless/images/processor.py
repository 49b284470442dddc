"""The model's own processor, which decides how many tokens an image takes and prepares its pixels."""

import copy
from functools import lru_cache
from importlib import import_module
from typing import Any, NamedTuple

from PIL import Image

from padless.config import ModelConfig
from padless.errors import UserError, first_line
from padless.images.identity import MAX_IMAGE_TOKENS
from padless.model.patches import import_pixtral_processor


class ImageShape(NamedTuple):
    """How an image of some width and height appears in the model's input."""

    text: str  # what the processor puts in place of the image: placeholders, and any delimiters around them
    num_tokens: int  # the placeholders in `text`. Each receives one vector from the vision tower
    grid: tuple[int, ...]  # Qwen's `image_grid_thw`, from which it derives positions. Empty for other models


class ImageProcessor:
    """A model's transformers processor, for one image at a time.

    Attributes:
        tag: The text that the chat template writes for an image, such as `<image>`.
        placeholder_id: The token id that transformers gives every token of an image.
    """

    def __init__(self, processor: Any, placeholder_id: int) -> None:
        self.processor, self.placeholder_id = processor, placeholder_id
        self.tag: str = processor.image_token
        self.shape = lru_cache(maxsize=4096)(self._measure)

    def pixel_inputs(self, image: Image.Image) -> dict[str, Any]:
        """Return the tensors that the processor makes of an image, such as `pixel_values`."""
        return dict(self.processor(text=[self.tag], images=[[image]], return_tensors="pt"))

    def _measure(self, size: tuple[int, int]) -> ImageShape:
        """Return the `ImageShape` of an image with this width and height. Call it as `shape`."""
        inputs = self.processor(text=[self.tag], images=[[Image.new("RGB", size)]], add_special_tokens=False)
        ids = list(map(int, inputs["input_ids"][0]))
        if (num_tokens := ids.count(self.placeholder_id)) > MAX_IMAGE_TOKENS:
            raise UserError(f"The image takes {num_tokens:,} tokens, and the limit is {MAX_IMAGE_TOKENS:,}.")
        text = self.processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        grid = tuple(map(int, inputs["image_grid_thw"][0])) if "image_grid_thw" in inputs else ()
        return ImageShape(text, num_tokens, grid)


def load_image_processor(model: ModelConfig, tokenizer: Any) -> ImageProcessor:
    """Load the processor of a vision-language model, or raise if the model has none."""
    import transformers

    name, options = model.name_or_path, {"revision": model.revision}
    config = transformers.AutoConfig.from_pretrained(
        name, trust_remote_code=model.trust_remote_code, **options
    )
    if not getattr(config, "vision_config", None):
        raise UserError(f"{name} is a text-only model, so it cannot be shown images.")
    try:
        processor_class = _without_video_and_audio(_find_processor_class(config.model_type))
        settings, _ = processor_class.get_processor_dict(name, **options)
        parts = dict.fromkeys(processor_class.get_attributes()) | {
            "tokenizer": copy.deepcopy(tokenizer),  # some processors add tokens to it
            "image_processor": transformers.AutoImageProcessor.from_pretrained(name, **options),
        }
        return ImageProcessor(processor_class.from_dict(settings | parts), config.image_token_id)
    except Exception as error:  # the Hub client, the parsers and the processors raise different types
        raise UserError(f"Cannot load the image processor of {name}: {first_line(error)}") from error


def _find_processor_class(model_type: str) -> Any:
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    name = PROCESSOR_MAPPING_NAMES[model_type]
    return (
        import_pixtral_processor()
        if name == "PixtralProcessor"
        else getattr(import_module("transformers"), name)
    )


def _without_video_and_audio(processor_class: Any) -> Any:
    """Return a subclass that accepts None for its video processor, which would need torchvision."""

    def check_part(self: Any, name: str, part: Any) -> None:
        if part is not None:
            processor_class.check_argument_for_proper_class(self, name, part)

    return type(processor_class.__name__, (processor_class,), {"check_argument_for_proper_class": check_part})
