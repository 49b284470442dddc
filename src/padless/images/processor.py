"""The model's own processor, which decides how many tokens an image takes and prepares its pixels."""

import copy
import hashlib
import json
from collections.abc import Hashable
from functools import cached_property, lru_cache
from importlib import import_module
from typing import Any, NamedTuple

from packaging.version import Version
from PIL import Image

from padless.config import ModelConfig
from padless.errors import UserError, first_line
from padless.images.identity import MAX_IMAGE_TOKENS
from padless.images.resizing import scaled_size
from padless.model.patches import import_pixtral_processor

MIN_TRANSFORMERS = Version("5.27")
_FIXED_SETTINGS = {"return_tensors", "data_format", "input_data_format", "device", "return_row_col_info"}
_SIZE_LIMITS = ("min_pixels", "max_pixels")  # Qwen's, which its image processor turns into a `size`
# Settings that save most of the processor's work, and change the pixels' values but not their number.
_QUICK_SETTINGS = {"do_rescale": False, "do_normalize": False, "resample": Image.Resampling.NEAREST}


class TextOnlyModel(UserError):
    """Raised when a model without a vision tower is given an image."""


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
        kwargs: `data.image_kwargs`, which the processor's `image_processor` has been given.
    """

    def __init__(self, processor: Any, placeholder_id: int, kwargs: dict[str, Any] | None = None) -> None:
        self.processor, self.placeholder_id, self.kwargs = processor, placeholder_id, kwargs or {}
        # A processor has defaults of its own, as Gemma 3's `do_pan_and_scan`, which only arguments override.
        self._arguments = {name: value for name, value in self.kwargs.items() if name not in _SIZE_LIMITS}
        self.tag: str = processor.image_token
        self._shapes: dict[Hashable, ImageShape] = {}  # by `scaled_size`
        self.shape = lru_cache(maxsize=4096)(self._find_shape)

    def pixel_inputs(self, image: Image.Image) -> dict[str, Any]:
        """Return the tensors that the processor makes of an image, such as `pixel_values`."""
        return dict(self._process(image, {}, return_tensors="pt"))

    @cached_property
    def digest(self) -> str:
        """A hash of the settings that decide how many tokens an image takes."""
        settings = [self.processor.to_dict(), self.processor.image_processor.to_dict(), self.kwargs]
        settings.append(self.processor.chat_template)
        return hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()

    def _process(self, image: Image.Image, settings: dict[str, Any], **options: Any) -> Any:
        settings = copy.deepcopy(self._arguments) | settings
        try:
            return self.processor(text=[self.tag], images=[[image]], images_kwargs=settings, **options)
        except Exception as error:  # each processor checks its settings and its images in its own way
            hint = " Check data.image_kwargs." if self.kwargs else ""
            raise UserError(
                f"The model's processor fails on an image of {image.width} x {image.height} pixels: "
                f"{first_line(error).rstrip('.')}.{hint}"
            ) from error

    def _find_shape(self, size: tuple[int, int]) -> ImageShape:
        """Return the `ImageShape` of an image with this width and height. Call it as `shape`."""
        if (scaled := scaled_size(self.processor, *size)) not in self._shapes:
            self._shapes[scaled] = self.measure(size)
        return self._shapes[scaled]

    def measure(self, size: tuple[int, int]) -> ImageShape:
        """Run the processor on a blank image of this width and height."""
        inputs = self._process(Image.new("RGB", size), _QUICK_SETTINGS, add_special_tokens=False)
        ids = list(map(int, inputs["input_ids"][0]))
        if (num_tokens := ids.count(self.placeholder_id)) > MAX_IMAGE_TOKENS:
            raise UserError(f"The image takes {num_tokens:,} tokens, and the limit is {MAX_IMAGE_TOKENS:,}.")
        text = self.processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        grid = tuple(map(int, inputs["image_grid_thw"][0])) if "image_grid_thw" in inputs else ()
        return ImageShape(text, num_tokens, grid)


def why_transformers_is_too_old() -> str | None:
    """Return the advice to upgrade transformers, if it predates the processor interface that is used here."""
    import transformers

    if Version(transformers.__version__).release >= MIN_TRANSFORMERS.release:
        return None
    return (
        f"Images need transformers {MIN_TRANSFORMERS} or later, not {transformers.__version__}. Upgrade it."
    )


def load_image_processor(
    model: ModelConfig, tokenizer: Any, kwargs: dict[str, Any], config: Any = None
) -> ImageProcessor:
    """Load a vision-language model's processor with `data.image_kwargs`, or raise if the model has none.

    `config` is the model's transformers config, which an adapter's folder lacks.
    """
    import transformers

    name, options = model.name_or_path, {"revision": model.revision}
    config = config or transformers.AutoConfig.from_pretrained(
        name, trust_remote_code=model.trust_remote_code, **options
    )
    if not getattr(config, "vision_config", None):
        raise TextOnlyModel(f"{name} is a text-only model, so it cannot be shown images.")
    if reason := why_transformers_is_too_old():
        raise UserError(reason)
    try:
        processor_class = _without_video_and_audio(_find_processor_class(config.model_type))
        settings, _ = processor_class.get_processor_dict(name, **options)
        image_processor = transformers.AutoImageProcessor.from_pretrained(name, **options)
        kwargs = _complete_settings(image_processor, kwargs)
        parts = dict.fromkeys(processor_class.get_attributes()) | {
            "tokenizer": copy.deepcopy(tokenizer),  # some processors add tokens to it
            "image_processor": _configure(image_processor, kwargs) if kwargs else image_processor,
        }
        return ImageProcessor(processor_class.from_dict(settings | parts), config.image_token_id, kwargs)
    except UserError:
        raise
    except Exception as error:  # the Hub client, the parsers and the processors raise different types
        raise UserError(f"Cannot load the image processor of {name}: {first_line(error)}") from error


def _complete_settings(image_processor: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Raise for an unknown setting, which transformers would ignore, and fill in a partly given `size`."""
    known = image_processor.valid_kwargs.__annotations__.keys() - _FIXED_SETTINGS
    if unknown := sorted(kwargs.keys() - known):
        raise UserError(
            f"data.image_kwargs has {unknown[0]}, but the model's image processor takes only: "
            f"{', '.join(sorted(known))}."
        )
    current = image_processor.to_dict()
    return {
        name: current[name] | value
        if isinstance(value, dict)
        and isinstance(current.get(name), dict)
        and value.keys() <= current[name].keys()
        else value
        for name, value in kwargs.items()
    }


def _configure(image_processor: Any, kwargs: dict[str, Any]) -> Any:
    """Return a copy of the image processor with other settings."""
    settings = {name: value for name, value in image_processor.to_dict().items() if name not in _SIZE_LIMITS}
    return type(image_processor).from_dict(settings | copy.deepcopy(kwargs))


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
