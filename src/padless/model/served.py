"""How a live model relates to the checkpoint that a server loaded."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from padless.config import ModelConfig
from padless.model.loading import empty_model, load_config
from padless.model.source import read_json, stack
from padless.model.stored_weights import read_entries
from padless.model.text_part import TextPart
from padless.model.unwrapping import stock_tensors
from padless.model.weight_keys import WeightKeys

_known: WeakKeyDictionary[Any, "Served"] = WeakKeyDictionary()


@dataclass(frozen=True)
class Served:
    base: ModelConfig
    part: TextPart | None
    keys: WeightKeys
    why_no_reload: str | None

    @classmethod
    def of(cls, model: Any, source: ModelConfig) -> "Served":
        """Read once for a model: the source may change or go while the run lasts."""
        if model not in _known:
            base, config = stack(source)[0], load_config(source)
            keys = WeightKeys(empty_model(source, config), read_entries(base))
            _known[model] = cls(base, TextPart.of(model, config), keys, _why_no_reload(model, base, config))
        return _known[model]

    def in_whole(self, name: str) -> str:
        """A module's name in the whole multimodal model, which is what the server loaded."""
        return self.part.in_whole(name) if self.part else name


def _has_tied_ends(model: Any) -> bool:
    """Inside peft's wrappers, which may move one without the other."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    embedding, head = (getattr(end, "original_module", end) for end in ends)
    return embedding.weight is head.weight


def _why_no_reload(model: Any, base: ModelConfig, config: Any) -> str | None:
    name = base.name_or_path
    if (read_json(base, "config.json") or {}).get("quantization_config"):
        return (
            f"{name} is quantised, and the trained weights are not. Train and serve a bf16 copy of it, or "
            "train an adapter that vLLM can take: lora=default lora.experts=false."
        )
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    embedding, head = (next(stock_tensors(end)).parts for end in ends)
    are_equal = list(map(id, embedding)) == list(map(id, head))
    if _has_tied_ends(model) and not are_equal:
        return (
            f"{name} has one tensor for its embedding and its head, and LoRA trains them apart. Leave both "
            "out of lora.target_modules and lora.modules_to_save. lora.tokens trains single tokens' rows."
        )
    if getattr(model, "has_merged_adapter", False):
        untied = getattr(config, "tie_word_embeddings", False) and not are_equal
        if untied or len(embedding[0]) != config.get_text_config().vocab_size:
            return (
                f"the adapter that the run starts from unties or resizes the embedding of {name}. "
                "Train and serve the merged model."
            )
    return None
