"""What later passes read of earlier ones: keys and values, recurrent states, and their gradients.

A pass that others read runs twice. The first time it only leaves its tensors here. Its readers' gradients
add up on them, and the second time its backward pass takes those sums in.
"""

from collections import UserDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

StateKey = Hashable  # one kind of tensor in one layer, such as `(layer, "key")`


class CachedTensor:
    """A tensor without its graph. Its gradient adds up in fp32, since it may have thousands of readers."""

    def __init__(self, tensor: Tensor) -> None:
        # A copy, because a view would keep the whole row alive.
        self.tensor = tensor.detach().clone().requires_grad_()
        self._sum: list[Tensor] = []  # the hook must not hold `self`: the collector cannot see that cycle
        self.tensor.register_post_accumulate_grad_hook(partial(_move_gradient, self._sum))

    @property
    def gradient(self) -> Tensor:
        return self._sum[0].to(self.tensor.dtype) if self._sum else torch.zeros_like(self.tensor)


def _move_gradient(total: list[Tensor], tensor: Tensor) -> None:
    assert tensor.grad is not None
    total[:] = [total[0].add_(tensor.grad) if total else tensor.grad.float()]
    tensor.grad = None


# By stretch of tokens. Not a plain dict, of which FSDP would hand the model a copy.
PrefixStore = UserDict[Hashable, dict[StateKey, CachedTensor]]


@dataclass(frozen=True)
class PrefixCache:
    """One pass's view of the store. Gradient checkpointing may repeat any call."""

    read_spans: dict[Hashable, range] = field(default_factory=dict)  # as in `Inputs`
    write_spans: dict[Hashable, range] = field(default_factory=dict)
    store: PrefixStore = field(default_factory=PrefixStore)

    def read(self, slot: StateKey, trained: bool) -> list[Tensor]:
        """A tensor for each of `past`. `trained` says whether the row's own such tensor needs a gradient.

        Without that, a frozen block would run backward only on the ranks that read, and FSDP would hang.
        """
        tensors = [self.store[stretch][slot].tensor for stretch in self.read_spans]
        return tensors if trained else [tensor.detach() for tensor in tensors]

    def write(self, slot: StateKey, tensors: Iterable[Tensor], output: Tensor) -> Tensor:
        """Takes a tensor for each of `kept`. The layer must go on with the `output` that comes back.

        That ties their gradients to the layer's own backward pass, when FSDP has its weights at hand.
        """
        pairs = list(zip(self.write_spans, tensors, strict=True))
        if not torch.is_grad_enabled():
            for stretch, tensor in pairs:
                self.store.setdefault(stretch, {})[slot] = CachedTensor(tensor)
            return output
        if not pairs:
            return output
        sums = [self.store[stretch][slot] for stretch, _ in pairs]
        return _WithGradients.apply(output, sums, *(tensor for _, tensor in pairs))


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, sums: list[CachedTensor], *tensors: Tensor) -> Tensor:
        ctx.sums = sums
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None, *(each.gradient for each in ctx.sums)
