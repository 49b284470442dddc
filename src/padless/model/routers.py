"""The load-balancing loss of a mixture of experts (Fedus et al. 2021, arXiv 2101.03961), over a whole update.

    loss = num_experts * sum over experts of f * P

f is how often an expert is among a token's top k, and P is its router probability. As in transformers, both
are means over tokens and layers together. Only P has a gradient. So f is counted first, over all microbatches
and ranks, and then each backward pass adds its own tokens' share of the gradient.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from padless.config import ModelConfig
from padless.errors import UserError
from padless.kernels.opaque_op import call_eagerly
from padless.layout.inputs import ModelInputs
from padless.model.blocks import has_experts
from padless.model.fsdp import ParallelModel
from padless.model.loading import build_meta_model

KEY = "router_aux_loss_coef"


@dataclass(frozen=True)
class RouterSpec:
    """The routers of a mixture of experts, and the weight of their load-balancing loss."""

    logits_at: dict[str, int]  # each router's module name -> the index of the logits in its output
    top_k: int
    coefficient: float

    def __str__(self) -> str:
        return f"load-balancing loss at model.{KEY}={self.coefficient:g}"

    @classmethod
    def from_config(cls, source: ModelConfig, config: Any, use_config_default: bool) -> "RouterSpec | None":
        """Return the run's load-balancing settings, or None if it has no such loss.

        If `model.router_aux_loss_coef` is null and `use_config_default` is true, the coefficient comes from
        the transformers `config`. No weights are loaded.
        """
        text, requested = config.get_text_config(), source.router_aux_loss_coef
        coefficient = getattr(text, KEY, None) if requested is None and use_config_default else requested
        if not coefficient:
            return None
        model = build_meta_model(source, config)
        logits_at = _find_routers(model) if _defines_balancing(text) else {}
        if logits_at:
            return cls(logits_at, text.num_experts_per_tok, coefficient)
        if requested:
            why = "has no such loss in transformers" if has_experts(model) else "is not a mixture of experts"
            raise UserError(
                f"model.{KEY} is the weight of a router's load-balancing loss, but {source.name_or_path} "
                f"{why}. Leave it out."
            )
        return None


def _defines_balancing(text_config: Any) -> bool:
    """Return whether transformers defines this family's load-balancing loss on router logits alone.

    Most other families balance their experts with a bias, so their logits alone do not say which experts are
    picked. Doge has such a loss, but its logits do not determine the experts either.
    """
    return hasattr(type(text_config), KEY) and text_config.model_type != "doge"


def _find_routers(model: Any) -> dict[str, int]:
    """Return each MoE router's module name, with the index of the logits in its output tuple.

    The routers are the modules that transformers records under `output_router_logits`.
    """
    from transformers.utils.output_capturing import OutputRecorder

    declared = (getattr(module, "can_record_outputs", {}).get("router_logits") for module in model.modules())
    recorder = next(filter(None, declared), None)
    modules = dict(model.named_modules())
    if recorder is None and model.config.model_type.startswith("granitemoe"):  # transformers 5.17 has none
        return {name: 2 for name, module in modules.items() if type(module).__name__.endswith("TopKRouter")}
    if isinstance(recorder, type):
        recorder = OutputRecorder(recorder, index=1)
    if not isinstance(recorder, OutputRecorder):
        return {}
    return {
        name: recorder.index
        for name, module in modules.items()
        if isinstance(module, recorder.target_class) and name.endswith(recorder.layer_name or "")
    }


class RouterLoss:
    """Computes an MoE's load-balancing loss through hooks on its routers.

    The hooks count how often each expert is chosen, and add the loss's gradient in each backward pass.
    """

    def __init__(self, routers: RouterSpec, weights: ParallelModel[Any]) -> None:
        self.routers, self.ranks, self.loss_scale = routers, weights.ranks, weights.loss_scale
        self.value = 0.0  # the latest update's loss, without the coefficient
        # [tokens, 1]: how many sequences share each token of the current forward pass. Padding has 0.
        self._seq_counts: Tensor | None = None
        self._counting = False
        self._sums = torch.zeros(0)  # [2, experts]: choices and probabilities, over tokens and layers
        self._grad_probs = torch.zeros(())  # [experts]: the gradient at one token's probabilities

        weights.module.register_forward_pre_hook(self._before_pass)
        weights.module.register_forward_hook(self._after_pass, always_call=True)
        for name, index in routers.logits_at.items():
            router = weights.module.model.get_submodule(name)
            # A hook inside a compiled block can get at its state only through the router module, so store it
            # there.
            vars(router).update(padless_loss=self, padless_logits_at=index)
            router.register_forward_hook(_after_router)

    def start_counting(self) -> None:
        """Begin counting how often each expert is chosen, for the next optimizer step.

        Run every microbatch forward once without gradients, and then call `finish_counting`. With a single
        microbatch, its training forward pass can do the counting, and then calls `finish_counting` itself.
        """
        self.value, self._counting, self._sums = 0.0, True, torch.zeros(0)

    def finish_counting(self) -> None:
        """Sum the expert counts over all ranks, and compute the load-balancing loss and its gradient.

        All ranks must call it.
        """
        self._counting = False
        rank_sums = [sums for sums in self.ranks.gather(self._sums.cpu()) if len(sums)]
        choices, probabilities = torch.stack(rank_sums).sum(0)
        routed = choices.sum() / self.routers.top_k  # tokens x layers
        grad_probs = len(choices) * choices / routed**2
        self.value = float(grad_probs @ probabilities)
        scaled = grad_probs * self.routers.coefficient * self.loss_scale
        self._grad_probs = scaled.float().to(self.ranks.device)

    def gradient(self, logits: Tensor, seq_counts: Tensor) -> Tensor:
        """Return the load-balancing loss's gradient for one router's `[tokens, experts]` logits."""
        probabilities = logits.float().softmax(-1)
        mean_grad = (probabilities * self._grad_probs).sum(-1, keepdim=True)
        return (seq_counts * probabilities * (self._grad_probs - mean_grad)).to(logits.dtype)

    def _before_pass(self, _: Any, arguments: tuple[ModelInputs, ...]) -> None:
        self._seq_counts = arguments[0].seq_counts.reshape(-1, 1).float()

    def _after_pass(self, _: Any, __: Any, outputs: Tensor | None) -> None:
        self._seq_counts = None
        if self._counting and outputs is not None and outputs.requires_grad:
            self.finish_counting()

    def balance(self, logits: Tensor, outputs: list[Tensor]) -> list[Tensor]:
        """Count one router's choices, and attach the load-balancing gradient to its `outputs`.

        Activation checkpointing calls this again during the backward pass. Nothing is counted then, but the
        same tensors must be saved, or torch raises an error.
        """
        logits = logits.flatten(0, -2)
        if self._counting and self._seq_counts is not None:
            self._count(logits.detach().float(), self._seq_counts)
        if not logits.requires_grad:
            return outputs
        return list(_AddRouterGradient.apply(self, self._seq_counts, logits, *outputs))

    def _count(self, logits: Tensor, seq_counts: Tensor) -> None:
        chosen = torch.zeros_like(logits).scatter_(1, logits.topk(self.routers.top_k).indices, 1)
        sums = torch.stack([(seq_counts * values).sum(0) for values in (chosen, logits.softmax(-1))]).double()
        self._sums = self._sums + sums if len(self._sums) else sums


def _after_router(router: Any, _: Any, output: Tensor | tuple[Tensor, ...]) -> Any:
    """A router's forward hook, which counts its choices and attaches the load-balancing gradient."""
    outputs = output if isinstance(output, tuple) else (output,)
    scores = [tensor for tensor in outputs if tensor.is_floating_point()]  # not the expert indices
    inputs = [outputs[router.padless_logits_at], *scores]
    compiling = torch.compiler.is_compiling()
    balanced = iter(call_eagerly(_balance, router, inputs, scores) if compiling else _balance(router, inputs))
    outputs = tuple(next(balanced) if tensor.is_floating_point() else tensor for tensor in outputs)
    return outputs if isinstance(output, tuple) else outputs[0]


def _balance(router: Any, inputs: list[Tensor]) -> list[Tensor]:
    return router.padless_loss.balance(inputs[0], inputs[1:])


class _AddRouterGradient(torch.autograd.Function):
    """Returns a router's outputs unchanged, and adds the load-balancing gradient in the backward pass.

    The gradient must reach the router's logits during the block's own backward pass, because FSDP has the
    router's weights unsharded only then.
    """

    @staticmethod
    def forward(
        ctx: Any, loss: RouterLoss, seq_counts: Tensor | None, logits: Tensor, *outputs: Tensor
    ) -> Any:
        ctx.loss, ctx.seq_counts = loss, seq_counts
        ctx.save_for_backward(logits)
        ctx.set_materialize_grads(False)
        return tuple(output.clone() for output in outputs)  # a model may change them in place

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        counts = ctx.seq_counts
        grad_logits = None if counts is None else ctx.loss.gradient(*ctx.saved_tensors, counts)
        return None, None, grad_logits, *grad_outputs
