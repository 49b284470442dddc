"""The prefix cache of training: keys, values and recurrent states that later passes read, with gradients.

A prefix microbatch runs twice. The first time, without gradients, it writes its tensors to the cache. The
passes that read them accumulate gradients on them. The second time, its backward pass takes in those sums.
So no autograd graph outlives its pass. `run_passes` runs one rank's passes, and keeps the cache between them.
"""

from collections import UserDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

StateKey = Hashable  # names one kind of tensor in one layer, such as `(layer, "key")`


class CachedTensor:
    """A detached copy of a tensor. Its gradient accumulates in fp32, as it may have thousands of readers."""

    def __init__(self, tensor: Tensor) -> None:
        # A copy, because a view would keep the entire row alive.
        self.tensor = tensor.detach().clone().requires_grad_()
        # The hook gets this list and not `self`, since the garbage collector cannot see a cycle through it.
        self._grad_sum: list[Tensor] = []
        self.tensor.register_post_accumulate_grad_hook(partial(_accumulate_in_fp32, self._grad_sum))

    @property
    def grad(self) -> Tensor:
        """The sum of all readers' gradients so far, in the tensor's dtype."""
        return self._grad_sum[0].to(self.tensor.dtype) if self._grad_sum else torch.zeros_like(self.tensor)


def _accumulate_in_fp32(grad_sum: list[Tensor], tensor: Tensor) -> None:
    assert tensor.grad is not None
    if grad_sum:
        grad_sum[0].add_(tensor.grad)
    else:
        grad_sum.append(tensor.grad.float())
    tensor.grad = None


# The tensors of every cached span of tokens. It is no plain dict, of which FSDP would give the model a copy.
PrefixStore = UserDict[Hashable, dict[StateKey, CachedTensor]]


@dataclass(frozen=True)
class PrefixCache:
    """One pass's access to the cached prefixes. Gradient checkpointing may repeat any call."""

    read_spans: dict[Hashable, range] = field(default_factory=dict)  # as in `ModelInputs`
    write_spans: dict[Hashable, range] = field(default_factory=dict)
    store: PrefixStore = field(default_factory=PrefixStore)

    def read(self, key: StateKey, requires_grad: bool, /) -> list[Tensor]:
        """Return the tensor that is cached under `key` for each of `read_spans`.

        `requires_grad` must be that of the pass's own tensor of this kind. Otherwise a frozen block would run
        backward only on the ranks that read the cache, and FSDP would hang.
        """
        tensors = [self.store[span][key].tensor for span in self.read_spans]
        return tensors if requires_grad else [tensor.detach() for tensor in tensors]

    def write(self, key: StateKey, tensors: Iterable[Tensor], output: Tensor, /) -> Tensor:
        """Cache a tensor for each of `write_spans`, or, with gradients enabled, pass them their gradients.

        The layer must continue with the returned `output`. That delivers the cached gradients during the
        layer's own backward pass, while FSDP has its weights gathered.
        """
        pairs = list(zip(self.write_spans, tensors, strict=True))
        if not torch.is_grad_enabled():
            for span, tensor in pairs:
                self.store.setdefault(span, {})[key] = CachedTensor(tensor)
            return output
        if not pairs:
            return output
        cached = [self.store[span][key] for span, _ in pairs]
        return _InjectGradients.apply(output, cached, *(tensor for _, tensor in pairs))


class _InjectGradients(torch.autograd.Function):
    """The identity on `output`. Its backward also gives each of `tensors` its cached copy's gradient."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, cached: list[CachedTensor], *tensors: Tensor) -> Tensor:
        ctx.cached = cached
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return grad_output, None, *(cached.grad for cached in ctx.cached)
