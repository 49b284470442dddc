"""The policy's live weights, in the forms that a vLLM server loads: the whole model, or an adapter."""

import json
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from padless.config import LoraConfig, ModelConfig
from padless.errors import UserError, first_line
from padless.model.blocks import blocks
from padless.model.merging import PREFIX
from padless.model.nf4 import quantised_layers
from padless.model.scorers import Policy
from padless.model.served import Served
from padless.model.source import ADAPTER_CONFIG
from padless.model.unwrapping import StockTensor, factors, stock_tensors
from padless.model.weights import Weights, whole_tensor

Stream = Iterator[tuple[str, Tensor]]

SHARD_BYTES = 2**30  # what the main rank holds in host memory, unless one tensor is larger
# Layers that keep their names in vLLM's models. Elsewhere it may refuse an adapter, or pass over it without
# a word, as it does on a tied embedding and head.
_ADAPTABLE = re.compile(
    r".*\.(self_attn\.(q|k|v|o|qkv)_proj|mlp\.(gate|up|down|gate_up)_proj"
    r"|linear_attn\.(in_proj_(qkv|z|b|a|qkvz|ba)|out_proj))\.weight"
)


def stream_weights(weights: Weights[Policy], source: ModelConfig) -> Stream:
    """Collective: all ranks iterate to the end, and the main one gets the tensors. It must not change them.

    A multimodal checkpoint's towers are left out where padless did not load them. vLLM's reload keeps the
    layers that it is not sent, but with `--weight-transfer-config` it also needs `--language-model-only`.
    """
    model = weights.module.model
    served = Served.of(model, source)
    if served.why_no_reload:
        raise UserError(f"vLLM cannot take the run's weights: {served.why_no_reload}")
    if not (weights.ranks.is_main or weights.sharded):
        return
    weights.release()
    for group in _by_block(model):
        if weights.ranks.is_main:
            yield from served.keys.as_stored({each.name: _merged(weights, each) for each in group}).items()
        else:
            for part in (part for each in group for part in each.parts):
                _whole(weights, part)


def write_weights(weights: Weights[Policy], source: ModelConfig, folder: Path) -> None:
    """Collective. A folder for vLLM's `reload_weights`, which reads no config."""
    _write_on_main(weights, stream_weights(weights, source), folder, _write_shards)


def why_no_adapter(weights: Weights[Policy]) -> str | None:
    """Of a LoRA run."""
    model = weights.module.model
    if getattr(model, "has_merged_adapter", False):
        return "the run starts from another adapter"
    if quantised_layers(model):
        return "the server's base is not quantised as the run's is"
    if model.config.model_type == "llama4_text":
        return "vLLM reorders Llama 4's attention weights, but not an adapter's"
    weights.release()
    for each in stock_tensors(model):
        if each.rows:
            return "vLLM's adapters hold no token rows"
        if each.tensor.requires_grad:
            return "vLLM's adapters hold no lora.modules_to_save"
        if each.adapters and not _ADAPTABLE.fullmatch(each.name):
            return f"vLLM might ignore an adapter on {each.name.removesuffix('.weight')}"
    return None


def write_adapter(weights: Weights[Policy], source: ModelConfig, lora: LoraConfig, folder: Path) -> None:
    """Collective. A folder for vLLM's `/v1/load_lora_adapter`, if `why_no_adapter` has nothing to say."""
    model = weights.module.model
    served = Served.of(model, source)
    weights.release()
    adapted = {
        served.in_whole(each.name.removesuffix(".weight")): adapter
        for each in stock_tensors(model)
        for adapter in each.adapters
    }
    stream = (
        (f"{PREFIX}{name}.{key}", _whole(weights, factor))
        for name, adapter in adapted.items()
        for key, factor in factors(adapter).items()
    )
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": lora.rank, "lora_alpha": lora.alpha}
    config |= {"target_modules": list(adapted), "base_model_name_or_path": served.base.name_or_path}

    def write(stream: Stream, folder: Path) -> None:
        _save({name: tensor.cpu() for name, tensor in stream}, folder / "adapter_model.safetensors")
        (folder / ADAPTER_CONFIG).write_text(json.dumps(config))

    _write_on_main(weights, stream, folder, write)


def _by_block(model: nn.Module) -> Iterator[list[StockTensor]]:
    """What lies outside the blocks comes module by module. A tied tensor comes once, as it is stored."""
    found = set(blocks(model))
    inside = {name for name, module in model.named_modules() if module in found}
    distinct: dict[tuple[int, ...], StockTensor] = {}
    for each in stock_tensors(model):
        distinct.setdefault(tuple(map(id, each.parts)), each)

    def owner(each: StockTensor) -> str:
        above = [each.name[: dot.start()] for dot in re.finditer(r"\.", each.name)]
        return next((name for name in above if name in inside), each.name.rpartition(".")[0])

    return (list(group) for _, group in groupby(distinct.values(), owner))


def _merged(weights: Weights[Policy], stock: StockTensor) -> Tensor:
    wholes = {id(part): _whole(weights, part) for part in stock.parts}  # in the other ranks' order
    return stock.merged(lambda part: wholes[id(part)])


def _whole(weights: Weights[Policy], tensor: Tensor) -> Tensor:
    """As the model computes with it. Buffers, such as a router's bias, keep their precision."""
    dtype = weights.dtype if isinstance(tensor, nn.Parameter) else tensor.dtype
    return whole_tensor(tensor, weights.ranks.device, dtype)


def _write_on_main(
    weights: Weights[Policy], stream: Stream, folder: Path, write: Callable[[Stream, Path], None]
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


def _write_shards(stream: Stream, folder: Path) -> None:
    files: dict[str, str] = {}
    shard: dict[str, Tensor] = {}
    size = number = 0

    def flush() -> None:
        _save(shard, file := folder / f"model-{number:05}.safetensors")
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


def _save(tensors: dict[str, Tensor], file: Path) -> None:
    file.touch()
    mode = file.stat().st_mode
    save_file(tensors, file, {"format": "pt"})
    file.chmod(mode)  # safetensors ignores the umask, and the server may be another user
