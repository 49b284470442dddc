"""`torch.compile` on each block, whole, and on the head's work between its matrix products."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from padless.kernels.attention import Unsupported, failure_reason
from padless.kernels.block_forward import original_forward
from padless.kernels.fused_head import CHUNK_LOGITS, reduce_logits, reduce_logits_in_blocks, rows_per_chunk
from padless.kernels.kernel_checks import TOLERANCE, random_tensors
from padless.kernels.opaque_op import INDUCTOR_OPTIONS, name_submodules
from padless.model.blocks import transformer_blocks

OPTIONS = INDUCTOR_OPTIONS | {
    # Round wherever eager mode does, so that a reference and the decoder stay near the policy.
    "emulate_precision_casts": True,
    # Otherwise a norm's backward kernel is chosen by the number of tokens, and a short pass compiles again.
    "triton.mix_order_reduction_non_strict_mode": True,
}
DYNAMO = {
    "specialize_float": True,  # a norm's epsilon and attention's scale are constants
    "skip_fsdp_guards": False,  # or switching a sharded model's adapters off would go unnoticed
    "skip_nnmodule_hook_guards": False,  # or a policy could run its critic's graph, with no balancing loss
    "recompile_limit": 256,  # every kind of block, of every model and job of a sweep, counts against it
}
# What fusing saves an H100 in one block, for each value of its hidden states, by benchmarks/gpu_time.py. In
# a small update it saves the host's time for about 130 launches instead. Compiling there with an empty cache
# fitted into processes that took 33 to 42 s in all.
SECONDS_SAVED_A_VALUE, SECONDS_SAVED_ON_THE_HOST, SECONDS_TO_COMPILE = 0.45e-9, 1e-3, 30
PROBE_ROWS = 1024  # Inductor tunes a kernel for the size that it sees first


def is_worth_compiling(config: Any, updates: int, tokens: float) -> bool:
    """On a GPU, for so many updates of so many tokens on each rank."""
    text = config.get_text_config()
    a_block = max(tokens * text.hidden_size * SECONDS_SAVED_A_VALUE, SECONDS_SAVED_ON_THE_HOST)
    return updates * getattr(text, "num_hidden_layers", 0) * a_block > SECONDS_TO_COMPILE


class Compiler:
    """The compiled functions of one model. Copies of the model share them."""

    def __init__(self, model: nn.Module, backend: Any = "inductor", checks_head: bool = True) -> None:
        for block in transformer_blocks(model):
            name_submodules(block)
        self.enabled, self.trains = True, any(parameter.requires_grad for parameter in model.parameters())
        self._block, self._measure_rows = (
            _compiled(each, backend) for each in (original_forward, reduce_logits)
        )
        self._checks_head = checks_head
        self.head_failures: dict[Any, str | None] = {}  # by the settings that were checked

    def __deepcopy__(self, _: object) -> "Compiler":
        return self

    def block_forward(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Under LoRA only the first block's input needs no gradient. Giving it one saves a second graph."""
        is_first = self.trains and args and torch.is_grad_enabled() and not args[0].requires_grad
        if is_first and any(parameter.requires_grad for parameter in block.parameters()):
            args = args[0].detach().requires_grad_(), *args[1:]
        return self._block(block, *args, **kwargs)

    def reduce_logits(self, product: Tensor, targets: Tensor, *settings: Any) -> tuple[Tensor, Tensor | None]:
        """The head's `reduce_logits`. Each formula is checked when a recipe first uses it."""
        if self._checks_head and settings not in self.head_failures:
            self.head_failures[settings] = reason = failure_reason(
                self._check_head, product, targets, settings
            )
            if reason:
                logging.getLogger(__name__).warning(f"The head runs eagerly, because when compiled {reason}.")
        if len(product) == 1 or self.head_failures.get(settings):  # one row would compile again
            return reduce_logits_in_blocks(product, targets, *settings)
        return self._compiled_measure(product, targets, settings)

    def _compiled_measure(self, product: Tensor, targets: Tensor, settings: Any) -> Any:
        # Detached, because the compiler would guard on whether they are views, and of what.
        product, targets = product.detach(), targets.clone() if targets.storage_offset() else targets.detach()
        for tensor in (product, targets):
            torch._dynamo.mark_static(tensor, 1)
        return self._measure_rows(product, targets, *settings)

    def _check_head(self, product: Tensor, targets: Tensor, settings: Any) -> None:
        """On random logits, since the first use may be the memory trial's, whose weights are zeros."""
        count = max(2, min(PROBE_ROWS, rows_per_chunk(CHUNK_LOGITS, product.shape[1], product.device)))
        left, right = (each.to(product) for each in random_tensors((count, 8), (8, product.shape[1])))
        targets = targets[torch.arange(count, device=targets.device) % len(targets)]
        actual = self._compiled_measure(left @ right, targets, settings)
        expected = reduce_logits_in_blocks(left @ right, targets, *settings)
        for ours, theirs in zip(actual, expected):
            if theirs is not None:
                Difference.of("result", ours, theirs, product.dtype).require_small()


class Difference(NamedTuple):
    """Between a compiled result and eager mode's, relative to the norm of the latter."""

    error: float
    what: str
    tolerance: float

    @classmethod
    def of(
        cls, what: str, actual: Tensor, expected: Tensor, dtype: torch.dtype, floor: float = 0
    ) -> "Difference":
        error = fp32_norm(actual - expected) / (fp32_norm(expected) + floor + 1e-30)
        return cls(math.inf if math.isnan(error) else error, what, TOLERANCE[dtype])

    def require_small(self, room: float = 1) -> None:
        if self.error > room * self.tolerance:
            raise Unsupported(f"its {self.what} is {self.error:.1%} off eager mode's")


def fp32_norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.detach(), dtype=torch.float32))


@contextmanager
def grad_mode_without_saving() -> Iterator[None]:
    """Gradients are enabled, but nothing is saved for a backward pass.

    Without gradients the compiler would build other kernels, which round differently. In bf16 that is enough
    to put unchanged weights outside GSPO's clip. This way scoring runs the very kernels of the update.
    """
    with torch.enable_grad(), saved_tensors_hooks(lambda _: None, lambda nothing: nothing):
        yield


def _compiled(function: Callable[..., Any], backend: Any) -> Callable[..., Any]:
    # Slow to import, and only a run that compiles needs them.
    import torch._dynamo.config
    import torch._inductor
    import torch.fx.experimental._config as shapes

    # transformers' mixtures look up torch's version through one, which cannot change.
    warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`")
    # Inductor's advice to its own developers, about a head with few rows.
    warnings.filterwarnings("ignore", r"\s*Online softmax is disabled")
    known = torch._inductor.list_options()  # the supported versions of torch differ
    options: dict[str, Any] = {name: value for name, value in OPTIONS.items() if name in known}
    compiled = torch.compile(function, backend=backend, dynamic=True, fullgraph=True, options=options)

    def call(*args: Any, **kwargs: Any) -> Any:
        # With duck shapes, a first length that equals the width of a head would be taken for it.
        with torch._dynamo.config.patch(DYNAMO), shapes.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            return compiled(*args, **kwargs)

    return call
