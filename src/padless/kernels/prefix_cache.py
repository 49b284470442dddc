"""A KV cache for training, in which gradients flow. It is not vLLM's prefix caching for generation.

It holds the keys, values and recurrent-layer states of prefixes that several microbatches continue.

A microbatch that computes a prefix runs twice. The first time, without gradients, it writes its tensors to
the cache. The microbatches that read those tensors accumulate gradients on them. The second time, it
backpropagates the accumulated gradients into the weights. So no autograd graph outlives its microbatch.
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
    """A detached copy of a prefix's keys, values or recurrent state, for later microbatches to read.

    It sums the gradients from those microbatches in fp32, as there may be thousands of microbatches.
    """

    def __init__(self, tensor: Tensor) -> None:
        # A copy, because a view would keep the entire row alive.
        self.tensor = tensor.detach().clone().requires_grad_()
        # The hook gets this list and not `self`: a reference cycle through a hook is never garbage-collected.
        self._grad_sum: list[Tensor] = []
        self.tensor.register_post_accumulate_grad_hook(partial(_accumulate_in_fp32, self._grad_sum))

    @property
    def grad(self) -> Tensor:
        """The sum of the gradients that microbatches have sent to this tensor so far, in its dtype."""
        return self._grad_sum[0].to(self.tensor.dtype) if self._grad_sum else torch.zeros_like(self.tensor)


def _accumulate_in_fp32(grad_sum: list[Tensor], tensor: Tensor) -> None:
    assert tensor.grad is not None
    if grad_sum:
        grad_sum[0].add_(tensor.grad)
    else:
        grad_sum.append(tensor.grad.float())
    tensor.grad = None


# The cached tensors of each span of tokens. It is a `UserDict` because FSDP copies a plain dict argument, and
# the model's writes would be lost.
PrefixStore = UserDict[Hashable, dict[StateKey, CachedTensor]]


@dataclass(frozen=True)
class PrefixCache:
    """Lets one microbatch's layers read and write the keys, values and recurrent states of cached prefixes.

    Every method is safe to call again, as gradient checkpointing does.
    """

    read_spans: dict[Hashable, range] = field(default_factory=dict)  # as in `ModelInputs`
    write_spans: dict[Hashable, range] = field(default_factory=dict)
    store: PrefixStore = field(default_factory=PrefixStore)

    def read(self, key: StateKey, requires_grad: bool, /) -> list[Tensor]:
        """Return one layer's keys, values or recurrent state for each prefix that this microbatch continues.

        `key` says which layer and which of those tensors. `requires_grad` must equal that of the same tensor
        in the current microbatch. Otherwise a frozen block would run backward only on the ranks that read the
        cache, and FSDP would hang.
        """
        tensors = [self.store[span][key].tensor for span in self.read_spans]
        return tensors if requires_grad else [tensor.detach() for tensor in tensors]

    def write(self, key: StateKey, tensors: Iterable[Tensor], output: Tensor, /) -> Tensor:
        """Cache one layer's keys, values or recurrent states for later microbatches, and return `output`.

        `tensors` has one tensor for each prefix that this microbatch computes, and `output` is the layer's
        output.

        A prefix runs twice: first without gradients, to fill the cache, and then with them. The second time
        nothing is cached. Instead, the backward pass of the returned `output` gives `tensors` the gradients
        that their cached copies have collected. So the layer must continue with that `output`. The gradients
        then arrive during its own backward pass, while FSDP has its weights all-gathered.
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
    """Backpropagates into a prefix the gradients that later microbatches left on its cached copy.

    The forward pass returns `output` unchanged. The backward pass gives each of `tensors` (the prefix's keys,
    values or recurrent states) the gradient of that tensor's cached copy.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, cached: list[CachedTensor], *tensors: Tensor) -> Tensor:
        ctx.cached = cached
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return grad_output, None, *(cached.grad for cached in ctx.cached)
