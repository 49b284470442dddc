"""Lists the tensors of a model in training under their names without LoRA, each with its adapters.

Sending weights to vLLM uses this to merge one tensor at a time while training goes on. `merge.py` cannot do
that, since it needs an unsharded model and changes it in place.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from padless.model.lora.dora import dora_layers, row_scales
from padless.model.lora.nf4 import Nf4Linear


@dataclass(frozen=True)
class AdaptedTensor:
    """One tensor of the base model, with the LoRA adapters and trained embedding rows that add to it."""

    name: str
    tensor: Tensor
    adapters: tuple[Any, ...] = ()  # peft's layers
    rows: Any = None  # `TokenRows`
    nf4_layer: Nf4Linear | None = None  # then `tensor` is its packed bits

    @property
    def parts(self) -> list[Tensor]:
        """The tensors that `merged` reads: the base tensor, its adapters' own, and trained embedding rows."""
        added = [factor for adapter in self.adapters for factor in lora_factors(adapter).values()]
        return [self.tensor, *added, *([self.rows.delta] if self.rows else [])]

    @torch.no_grad()
    def merged(self, unshard: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the base tensor plus its adapters, summed in fp32 and cast back.

        The model is not changed. `unshard` must return the full value of each tensor in `self.parts`.
        """
        if layer := self.nf4_layer:
            total, dtype = layer.nf4.dequantize(torch.float32), layer.nf4.dtype
        else:
            base = unshard(self.tensor)
            if not self.adapters and not self.rows:
                return base
            total, dtype = base.to(torch.float32, copy=True), base.dtype
        for adapter in self.adapters:
            delta = _Delta(adapter)
            whole = {id(factor): unshard(factor) for factor in lora_factors(adapter).values()}
            fp32 = {key: factor.float() for key, factor in whole.items()}
            fp32[id(self.tensor)] = total  # peft takes the dtype and the device from it
            parameters = {name: fp32[id(p)] for name, p in delta.named_parameters() if id(p) in fp32}
            total += torch.func.functional_call(delta, parameters, tie_weights=False)
            for _, dora in dora_layers(adapter):
                rows = total.T if dora.fan_in_fan_out else total
                rows *= row_scales(whole[id(dora.weight)], dora.base_norm, rows.norm(dim=1))[:, None]
        if self.rows:
            total[self.rows.ids] += unshard(self.rows.delta)
        return (total.T if layer and layer.was_conv1d else total).to(dtype)


class _Delta(nn.Module):
    """Wraps peft's `get_delta_weight` as a `forward`, so that `functional_call` can swap in other tensors."""

    def __init__(self, adapter: Any) -> None:
        super().__init__()
        self.adapter = adapter

    def forward(self) -> Tensor:
        return self.adapter.get_delta_weight("default")


def lora_factors(adapter: nn.Module) -> dict[str, Tensor]:
    """Return a peft layer's A, B and any DoRA magnitude, in that order, by their names in its file."""
    factors = ((name, factor) for name, factor in adapter.named_parameters() if name.startswith("lora_"))
    return {name.replace(".default", ""): factor for name, factor in factors}


def named_adapted_tensors(module: Any, prefix: str = "") -> Iterator[AdaptedTensor]:
    """Yield the parameters and persistent buffers in module order. A tied tensor comes once for each name."""
    adapters = []
    while hasattr(module, "lora_A") or "modules_to_save" in module._modules:
        if "modules_to_save" in module._modules:
            module = module.modules_to_save["default"]
        else:  # fused experts have one wrapper for each tensor
            adapters.append(module)
            module = module.base_layer
    if isinstance(module, Nf4Linear):
        yield AdaptedTensor(f"{prefix}weight", module.nf4.packed, tuple(adapters), nf4_layer=module)
    transient = module._non_persistent_buffers_set
    buffers = {key: buffer for key, buffer in module._buffers.items() if key not in transient}
    for key, tensor in (module._parameters | buffers).items():
        if tensor is not None:
            wrappers = tuple(item for item in adapters if getattr(item, "parameter_name", "weight") == key)
            rows = module._modules.get("token_rows") if key == "weight" else None
            yield AdaptedTensor(prefix + key, tensor, wrappers, rows)
    for key, child in module._modules.items():
        if child is not None and key != "token_rows":
            yield from named_adapted_tensors(child, f"{prefix}{key}.")
