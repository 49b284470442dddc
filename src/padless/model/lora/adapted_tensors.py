"""A live model's tensors under their stock names, each with what LoRA and token rows add to it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from padless.model.lora.nf4 import Nf4Linear


@dataclass(frozen=True)
class AdaptedTensor:
    name: str
    tensor: Tensor
    adapters: tuple[Any, ...] = ()  # peft's layers
    rows: Any = None  # `TokenRows`
    nf4_layer: Nf4Linear | None = None  # then `tensor` is its packed bits

    @property
    def parts(self) -> list[Tensor]:
        added = [factor for adapter in self.adapters for factor in lora_factors(adapter).values()]
        return [self.tensor, *added, *([self.rows.delta] if self.rows else [])]

    @torch.no_grad()
    def merged(self, whole: Callable[[Tensor], Tensor]) -> Tensor:
        """`whole` gives each of the parts unsharded. They are added in fp32, and rounded once."""
        if layer := self.nf4_layer:
            total, dtype = layer.nf4.dequantize(torch.float32), layer.nf4.dtype
        else:
            base = whole(self.tensor)
            if not self.adapters and not self.rows:
                return base
            total, dtype = base.to(torch.float32, copy=True), base.dtype
        for adapter in self.adapters:
            delta, wide = (
                _Delta(adapter),
                {id(each): whole(each).float() for each in lora_factors(adapter).values()},
            )
            wide[id(self.tensor)] = total  # peft takes the dtype and the device from it
            given = {name: wide[id(each)] for name, each in delta.named_parameters() if id(each) in wide}
            total += torch.func.functional_call(delta, given, tie_weights=False)
        if self.rows:
            total[self.rows.ids] += whole(self.rows.delta)
        return (total.T if layer and layer.was_conv1d else total).to(dtype)


class _Delta(nn.Module):
    """Peft's own product of the factors, as a `forward`, which can be called on other tensors."""

    def __init__(self, adapter: Any) -> None:
        super().__init__()
        self.adapter = adapter

    def forward(self) -> Tensor:
        return self.adapter.get_delta_weight("default")


def lora_factors(adapter: nn.Module) -> dict[str, Tensor]:
    """A and B, under their names in an adapter's file."""
    own = ((name, each) for name, each in adapter.named_parameters() if name.startswith("lora_"))
    return {name.replace(".default", ""): each for name, each in own}


def named_adapted_tensors(module: Any, prefix: str = "") -> Iterator[AdaptedTensor]:
    """Parameters and stored buffers, in the model's order. A tied one comes under each of its names."""
    adapters = []
    while hasattr(module, "lora_A") or "modules_to_save" in module._modules:
        if "modules_to_save" in module._modules:
            module = module.modules_to_save["default"]
        else:  # fused experts have one wrapper for each tensor
            adapters.append(module)
            module = module.base_layer
    if isinstance(module, Nf4Linear):
        yield AdaptedTensor(f"{prefix}weight", module.nf4.packed, tuple(adapters), nf4_layer=module)
    stored = {
        key: each for key, each in module._buffers.items() if key not in module._non_persistent_buffers_set
    }
    for key, tensor in (module._parameters | stored).items():
        if tensor is not None:
            own = tuple(each for each in adapters if getattr(each, "parameter_name", "weight") == key)
            rows = module._modules.get("token_rows") if key == "weight" else None
            yield AdaptedTensor(prefix + key, tensor, own, rows)
    for key, child in module._modules.items():
        if child is not None and key != "token_rows":
            yield from named_adapted_tensors(child, f"{prefix}{key}.")
