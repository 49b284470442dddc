"""How a live model relates to the checkpoint that a server loaded."""

import json
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from safetensors import SafetensorError
from torch import Tensor, nn

from padless.config import LoraConfig, ModelConfig
from padless.errors import UserError, first_line
from padless.model.blocks import transformer_blocks
from padless.model.heads import Policy
from padless.model.loading import build_meta_model, load_config
from padless.model.lora.adapted_tensors import AdaptedTensor, lora_factors, named_adapted_tensors
from padless.model.lora.merge import PREFIX
from padless.model.multimodal import TextPart
from padless.model.source import ADAPTER_CONFIG, adapter_stack, read_json
from padless.model.stored_weights import WeightKeys, read_tensor_infos, save_safetensors
from padless.parallel.fsdp import ParallelModel, unshard_tensor

_known: WeakKeyDictionary[Any, "ServedCheckpoint"] = WeakKeyDictionary()


@dataclass(frozen=True)
class ServedCheckpoint:
    base: ModelConfig
    part: TextPart | None
    keys: WeightKeys
    why_no_reload: str | None

    @classmethod
    def of(cls, model: Any, source: ModelConfig) -> "ServedCheckpoint":
        """Read once for a model: the source may change or go while the run lasts."""
        if model not in _known:
            base, config = adapter_stack(source)[0], load_config(source)
            keys = WeightKeys(build_meta_model(source, config), read_tensor_infos(base))
            _known[model] = cls(base, TextPart.find(model, config), keys, _why_no_reload(model, base, config))
        return _known[model]

    def in_whole(self, name: str) -> str:
        """A module's name in the whole multimodal model, which is what the server loaded."""
        return self.part.to_full_name(name) if self.part else name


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
    embedding, head = (next(named_adapted_tensors(end)).parts for end in ends)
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


# MERGED: The policy's live weights, in the forms that a vLLM server loads: the whole model, or an adapter.

NamedTensors = Iterator[tuple[str, Tensor]]

SHARD_BYTES = 2**30  # what the main rank holds in host memory, unless one tensor is larger


def stream_weights(weights: ParallelModel[Policy], source: ModelConfig) -> NamedTensors:
    """Collective: all ranks iterate to the end, and the main one gets the tensors. It must not change them.

    A multimodal checkpoint's towers are left out where padless did not load them. vLLM's reload keeps the
    layers that it is not sent, but with `--weight-transfer-config` it also needs `--language-model-only`.
    """
    model = weights.module.model
    served = ServedCheckpoint.of(model, source)
    if served.why_no_reload:
        raise UserError(f"vLLM cannot take the run's weights: {served.why_no_reload}")
    if not (weights.ranks.is_main or weights.sharded):
        return
    weights.release()
    for group in _by_block(model):
        if weights.ranks.is_main:
            yield from served.keys.to_stored_keys(
                {each.name: _merged(weights, each) for each in group}
            ).items()
        else:
            for part in (part for each in group for part in each.parts):
                _whole(weights, part)


def write_weights(weights: ParallelModel[Policy], source: ModelConfig, folder: Path) -> None:
    """Collective. A folder for vLLM's `reload_weights`, which reads no config."""
    _write_on_main(weights, stream_weights(weights, source), folder, _write_shards)


def write_adapter(
    weights: ParallelModel[Policy], source: ModelConfig, lora: LoraConfig, folder: Path
) -> None:
    """Collective. A folder for vLLM's `/v1/load_lora_adapter`, if `why_no_adapter` has nothing to say."""
    model = weights.module.model
    served = ServedCheckpoint.of(model, source)
    weights.release()
    adapted = {
        served.in_whole(each.name.removesuffix(".weight")): adapter
        for each in named_adapted_tensors(model)
        for adapter in each.adapters
    }
    stream = (
        (f"{PREFIX}{name}.{key}", _whole(weights, factor))
        for name, adapter in adapted.items()
        for key, factor in lora_factors(adapter).items()
    )
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": lora.rank, "lora_alpha": lora.alpha}
    config |= {"target_modules": list(adapted), "base_model_name_or_path": served.base.name_or_path}

    def write(stream: NamedTensors, folder: Path) -> None:
        save_safetensors(
            {name: tensor.cpu() for name, tensor in stream}, folder / "adapter_model.safetensors"
        )
        (folder / ADAPTER_CONFIG).write_text(json.dumps(config))

    _write_on_main(weights, stream, folder, write)


def _by_block(model: nn.Module) -> Iterator[list[AdaptedTensor]]:
    """What lies outside the blocks comes module by module. A tied tensor comes once, as it is stored."""
    found = set(transformer_blocks(model))
    inside = {name for name, module in model.named_modules() if module in found}
    distinct: dict[tuple[int, ...], AdaptedTensor] = {}
    for each in named_adapted_tensors(model):
        distinct.setdefault(tuple(map(id, each.parts)), each)

    def owner(each: AdaptedTensor) -> str:
        above = [each.name[: dot.start()] for dot in re.finditer(r"\.", each.name)]
        return next((name for name in above if name in inside), each.name.rpartition(".")[0])

    return (list(group) for _, group in groupby(distinct.values(), owner))


def _merged(weights: ParallelModel[Policy], stock: AdaptedTensor) -> Tensor:
    wholes = {id(part): _whole(weights, part) for part in stock.parts}  # in the other ranks' order
    return stock.merged(lambda part: wholes[id(part)])


def _whole(weights: ParallelModel[Policy], tensor: Tensor) -> Tensor:
    """As the model computes with it. Buffers, such as a router's bias, keep their precision."""
    dtype = weights.dtype if isinstance(tensor, nn.Parameter) else tensor.dtype
    return unshard_tensor(tensor, weights.ranks.device, dtype)


def _write_on_main(
    weights: ParallelModel[Policy],
    stream: NamedTensors,
    folder: Path,
    write: Callable[[NamedTensors, Path], None],
) -> None:
    failure = None
    if weights.ranks.is_main:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            write(stream, folder)
        except (OSError, SafetensorError) as error:
            failure = getattr(error, "strerror", None) or first_line(error)
            with suppress(OSError):  # a full disk needs the room for a checkpoint
                for file in folder.glob("*.safetensors"):
                    file.unlink()
    deque(stream, maxlen=0)  # every gather needs every rank
    if failure := weights.ranks.gather(failure)[0]:
        raise UserError(
            f"Cannot write the weights for vLLM to {folder}: {failure.rstrip('.')}. "
            "Make room there, or set engine.folder."
        )


def _write_shards(stream: NamedTensors, folder: Path) -> None:
    files: dict[str, str] = {}
    shard: dict[str, Tensor] = {}
    size = number = 0

    def flush() -> None:
        save_safetensors(shard, file := folder / f"model-{number:05}.safetensors")
        files.update(dict.fromkeys(shard, file.name))
        shard.clear()

    for name, tensor in stream:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            flush()
            size, number = 0, number + 1
        shard[name] = tensor.cpu()
        size += tensor.nbytes
    flush()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
