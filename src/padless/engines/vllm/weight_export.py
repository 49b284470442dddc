"""Exports the policy's live weights in the forms that vLLM loads: full weights, or a LoRA adapter."""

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
from padless.model.fsdp import ParallelModel, unshard_tensor
from padless.model.heads import Policy
from padless.model.loading import build_meta_model, load_config
from padless.model.lora.adapted_tensors import AdaptedTensor, lora_factors, named_adapted_tensors
from padless.model.lora.merge import PREFIX
from padless.model.multimodal import TextPart
from padless.model.parameters import frozen_adapters
from padless.model.source import ADAPTER_CONFIG, adapter_stack, read_json
from padless.model.stored_weights import WeightKeys, read_tensor_infos, save_safetensors

NamedTensors = Iterator[tuple[str, Tensor]]

SHARD_BYTES = 2**30  # what the main rank holds in host memory, unless one tensor is larger
_served_checkpoints: WeakKeyDictionary[Any, "ServedCheckpoint"] = WeakKeyDictionary()


class WeightsNotWritten(UserError):
    """The weights could not be written to a folder. All ranks raise it."""

    def __init__(self, folder: Path, reason: str) -> None:
        super().__init__(folder, reason)
        self.folder, self.reason = folder, reason.rstrip(".")

    def __str__(self) -> str:
        problem = f"Cannot write the weights for vLLM to {self.folder}: {self.reason}"
        return f"{problem}. Make room there, or set engine.folder."


@dataclass(frozen=True)
class ServedCheckpoint:
    """The base checkpoint that a server has loaded, and how the live model's tensor names map onto it."""

    base: ModelConfig
    text_part: TextPart | None
    keys: WeightKeys
    why_no_reload: str | None
    num_parameters: int

    @classmethod
    def for_model(cls, model: Any, source: ModelConfig) -> "ServedCheckpoint":
        """Describe the checkpoint that vLLM loads for this model.

        The result is cached, because the checkpoint's files may change during a run.
        """
        if model not in _served_checkpoints:
            base, config = adapter_stack(source)[0], load_config(source)
            plain = build_meta_model(source, config)
            keys, text_part = WeightKeys(plain, read_tensor_infos(base)), TextPart.find(model, config)
            why_no_reload = _why_no_reload(model, source, config)
            _served_checkpoints[model] = cls(base, text_part, keys, why_no_reload, plain.num_parameters())
        return _served_checkpoints[model]


def _why_no_reload(model: Any, source: ModelConfig, config: Any) -> str | None:
    """Return why vLLM cannot load the trained weights over its base checkpoint, or None if it can."""
    base, *adapters = adapter_stack(source)
    name = base.name_or_path
    if (read_json(base, "config.json") or {}).get("quantization_config"):
        return (
            f"{name} is quantised, and the trained weights are not. Train and serve a bf16 copy of it, or "
            "train an adapter that vLLM can take: lora=default lora.experts=false."
        )
    modules = model.get_input_embeddings(), model.get_output_embeddings()
    embedding, head = (next(named_adapted_tensors(module)).parts for module in modules)
    are_equal = list(map(id, embedding)) == list(map(id, head))
    base_embedding, base_head = (getattr(module, "original_module", module) for module in modules)
    if base_embedding.weight is base_head.weight and not are_equal:  # tied inside peft's wrappers
        return (
            f"{name} has one tensor for its embedding and its head, and LoRA trains them apart. Leave both "
            "out of lora.target_modules and lora.modules_to_save. lora.tokens trains single tokens' rows."
        )
    if adapters:
        untied = getattr(config, "tie_word_embeddings", False) and not are_equal
        if untied or len(embedding[0]) != config.get_text_config().vocab_size:
            return (
                f"the adapter that the run starts from unties or resizes the embedding of {name}. "
                "Train and serve the merged model."
            )
    return None


def stream_weights(weights: ParallelModel[Policy], source: ModelConfig) -> NamedTensors:
    """Yield the weights with any adapters merged, under the checkpoint's tensor names.

    All ranks must iterate to the end. Only the main rank receives tensors, and it must not modify them.

    A multimodal checkpoint's vision and audio encoders are left out if padless did not load them, and so
    is a frozen vision tower. vLLM's layerwise reload keeps the layers that it is not sent, but with
    `--weight-transfer-config` it also needs `--language-model-only`.
    """
    model = weights.module.model
    served = ServedCheckpoint.for_model(model, source)
    if served.why_no_reload:
        raise UserError(f"vLLM cannot take the run's weights: {served.why_no_reload}")
    if not (weights.ranks.is_main or weights.sharded):
        return
    weights.release()
    for group in _group_by_block(model):
        if weights.ranks.is_main:
            yield from served.keys.to_stored_keys({t.name: _merged(weights, t) for t in group}).items()
        else:
            for part in (part for tensor in group for part in tensor.parts):
                _unshard(weights, part)
    if weights.tower and weights.ranks.is_main:
        yield from weights.tower.stored_tensors().items()


def export_bytes(weights: ParallelModel[Policy], source: ModelConfig, as_adapter: bool) -> int:
    """Return the bytes of the parameters that `write_adapter` or `write_weights` writes."""
    if as_adapter:
        adapters = weights.masters | frozen_adapters(weights.module)
        return sum(tensor.numel() for tensor in adapters.values()) * weights.dtype.itemsize
    count = ServedCheckpoint.for_model(weights.module.model, source).num_parameters
    count += sum(tensor.numel() for tensor in weights.tower.stored_tensors().values()) if weights.tower else 0
    return count * weights.dtype.itemsize


def write_weights(weights: ParallelModel[Policy], source: ModelConfig, folder: Path) -> None:
    """Write the full weights for vLLM's `reload_weights`, with no config file. All ranks must call it."""
    _write_on_main(weights, stream_weights(weights, source), folder, _write_shards)


def write_adapter(
    weights: ParallelModel[Policy], source: ModelConfig, lora: LoraConfig, folder: Path
) -> None:
    """Write the LoRA adapter for vLLM's `/v1/load_lora_adapter`. All ranks must call it."""
    model = weights.module.model
    served = ServedCheckpoint.for_model(model, source)
    weights.release()
    adapted = {
        tensor.name.removesuffix(".weight"): adapter
        for tensor in named_adapted_tensors(model)
        for adapter in tensor.adapters
    }
    if served.text_part:  # the server has loaded the full multimodal model
        adapted = {served.text_part.to_full_name(name): adapter for name, adapter in adapted.items()}
    stream = (
        (f"{PREFIX}{name}.{key}", _unshard(weights, factor))
        for name, adapter in adapted.items()
        for key, factor in lora_factors(adapter).items()
    )
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": lora.rank, "lora_alpha": lora.alpha}
    config |= {"use_rslora": lora.use_rslora}
    config |= {"target_modules": list(adapted), "base_model_name_or_path": served.base.name_or_path}

    def write(stream: NamedTensors, folder: Path) -> None:
        tensors = {name: tensor.cpu() for name, tensor in stream}
        save_safetensors(tensors, folder / "adapter_model.safetensors")
        (folder / ADAPTER_CONFIG).write_text(json.dumps(config))

    _write_on_main(weights, stream, folder, write)


def _group_by_block(model: nn.Module) -> Iterator[list[AdaptedTensor]]:
    """Group the tensors by transformer block, or by module outside the blocks. A tied tensor comes once."""
    blocks = set(transformer_blocks(model))
    block_names = {name for name, module in model.named_modules() if module in blocks}
    distinct: dict[tuple[int, ...], AdaptedTensor] = {}
    for tensor in named_adapted_tensors(model):
        distinct.setdefault(tuple(map(id, tensor.parts)), tensor)

    def owner(tensor: AdaptedTensor) -> str:
        ancestors = [tensor.name[: dot.start()] for dot in re.finditer(r"\.", tensor.name)]
        return next((name for name in ancestors if name in block_names), tensor.name.rpartition(".")[0])

    return (list(group) for _, group in groupby(distinct.values(), owner))


def _merged(weights: ParallelModel[Policy], tensor: AdaptedTensor) -> Tensor:
    unsharded = {id(part): _unshard(weights, part) for part in tensor.parts}  # in the same order on all ranks
    return tensor.merged(lambda part: unsharded[id(part)])


def _unshard(weights: ParallelModel[Policy], tensor: Tensor) -> Tensor:
    """Gather a tensor in the compute dtype. Buffers, such as a router's bias, keep their own dtype."""
    dtype = weights.dtype if isinstance(tensor, nn.Parameter) else tensor.dtype
    return unshard_tensor(tensor, weights.ranks.device, dtype)


def _write_on_main(
    weights: ParallelModel[Policy],
    stream: NamedTensors,
    folder: Path,
    write: Callable[[NamedTensors, Path], None],
) -> None:
    """Run `write` on the main rank, and raise on all ranks if it fails. All ranks must call it."""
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
    deque(stream, maxlen=0)  # finish iterating, because every gather needs every rank
    if failure := weights.ranks.gather(failure)[0]:
        raise WeightsNotWritten(folder, failure)


def _write_shards(stream: NamedTensors, folder: Path) -> None:
    files: dict[str, str] = {}
    shard: dict[str, Tensor] = {}
    size = number = 0

    def flush() -> None:
        file = folder / f"model-{number:05}.safetensors"
        save_safetensors(shard, file)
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
