"""A brief change to every trained tensor, to see that a server follows the weights that it is sent."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from padless.model.scorers import Policy
from padless.model.unwrapping import factors, stock_tensors
from padless.model.weights import Weights, local

# Either change moves SmolLM2-135M's log-probs by about 1 nat.
FLIPPED_BIT = 1 << 20  # of an fp32 mantissa: 6 to 12% of the value, up or down, which bf16 keeps
ADDED = 0.1  # by an adapter or by token rows, as a share of the size of the weights that they are added to
FROM_ZERO = 0.02


@contextmanager
def perturbed(weights: Weights[Policy], kind: str | None = None) -> Iterator[None]:
    """Collective. Afterwards the weights are bit for bit what they were. `kind` is one of `adapted_kinds`.

    A flipped bit is flipped back. The only copies are of tensors that start at zero, which need noise.
    """
    weights.release()
    spreads, generator = _spreads(weights, kind), torch.Generator().manual_seed(0)
    with ExitStack() as undo:
        undo.callback(weights.refresh)
        undo.callback(weights.release)
        for number, (name, master) in enumerate(weights.masters.items()):
            if kind and _kind(name) != kind:
                continue
            values = local(master.detach())
            if name in spreads or not values.any():
                undo.callback(values.copy_, values.to("cpu", copy=True))
                noise = torch.randn(values.shape, generator=generator.manual_seed(number))
                values.add_(noise.to(values.device), alpha=spreads.get(name, FROM_ZERO))
            else:
                bits = values.view(torch.int32).bitwise_xor_(FLIPPED_BIT)
                undo.callback(bits.bitwise_xor_, FLIPPED_BIT)
        weights.refresh()
        yield


def adapted_kinds(weights: Weights[Policy]) -> list[str]:
    """The names of the layers that LoRA trains, such as q_proj."""
    return sorted(set(map(_kind, weights.masters)))


def _kind(name: str) -> str:
    return name.partition(".lora_")[0].rpartition(".")[2]


def _spreads(weights: Weights[Policy], kind: str | None) -> dict[str, float]:
    """The noise for token rows and for each adapter's zero factor, which are still small after a resume."""
    names = {id(parameter): name for name, parameter in weights.module.named_parameters()}
    spreads = {}
    for each in stock_tensors(weights.module.model):
        if each.rows:
            spreads[names[id(each.rows.delta)]] = ADDED * _size(weights, each.tensor)
        for adapter in each.adapters:
            drawn, zero = factors(adapter).values()
            if adapter.lora_embedding_A:
                drawn, zero = zero, drawn
            if kind and _kind(names[id(zero)]) != kind:
                continue
            gain = adapter.scaling["default"] * adapter.r["default"] ** 0.5 * _size(weights, drawn)
            base = each.quantised.weight if each.quantised else each.tensor
            spreads[names[id(zero)]] = ADDED * _size(weights, base) / gain
    return spreads


def _size(weights: Weights[Policy], tensor: Tensor) -> float:
    """The root mean square. Replicas add to both sums alike, so the placement does not matter."""
    values = local(tensor.detach())
    norm = torch.linalg.vector_norm(values, dtype=torch.float32).item()
    squares, count = weights.ranks.sum(torch.tensor([norm**2, values.numel()], dtype=torch.float64)).tolist()
    return (squares / count) ** 0.5
