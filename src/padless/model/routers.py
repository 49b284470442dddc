"""Whether a run has a balancing loss, and where its model's routers are. The config alone says both."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from padless.config import ModelConfig
from padless.errors import UserError
from padless.kernels.opaque_op import call_eagerly
from padless.layout.inputs import ModelInputs
from padless.model.blocks import has_experts
from padless.model.loading import build_meta_model
from padless.parallel.fsdp import ParallelModel

KEY = "router_aux_loss_coef"


@dataclass(frozen=True)
class RouterSpec:
    logits_at: dict[str, int]  # each router's name, and where its output has the logits
    top_k: int
    coefficient: float

    def __str__(self) -> str:
        return f"load-balancing loss at model.{KEY}={self.coefficient:g}"

    @classmethod
    def from_config(cls, source: ModelConfig, config: Any, use_config_default: bool) -> "RouterSpec | None":
        """A coefficient of null stands for the config's if `use_config_default`, and else for none."""
        text, given = config.get_text_config(), source.router_aux_loss_coef
        coefficient = getattr(text, KEY, None) if given is None and use_config_default else given
        if not coefficient:
            return None
        model = build_meta_model(source, config)
        if logits_at := _find_routers(model) if _defines_balancing(text) else {}:
            return cls(logits_at, text.num_experts_per_tok, coefficient)
        if given:
            why = "has no such loss in transformers" if has_experts(model) else "is not a mixture of experts"
            raise UserError(
                f"model.{KEY} weighs a load-balancing loss, but {source.name_or_path} {why}. Leave it out."
            )
        return None


def _defines_balancing(text_config: Any) -> bool:
    """Others mostly balance by a bias, so their logits do not say who is picked. Nor do Doge's."""
    return hasattr(type(text_config), KEY) and text_config.model_type != "doge"


def _find_routers(model: Any) -> dict[str, int]:
    """The modules that transformers itself records under `output_router_logits`."""
    from transformers.utils.output_capturing import OutputRecorder

    declared = (getattr(part, "can_record_outputs", {}).get("router_logits") for part in model.modules())
    recorder = next(filter(None, declared), None)
    if recorder is None and model.config.model_type.startswith("granitemoe"):  # 5.17 records nothing there
        return {name: 2 for name, part in model.named_modules() if type(part).__name__.endswith("TopKRouter")}
    if isinstance(recorder, type):
        recorder = OutputRecorder(recorder, index=1)
    if not isinstance(recorder, OutputRecorder):
        return {}
    return {
        name: recorder.index
        for name, part in model.named_modules()
        if isinstance(part, recorder.target_class) and name.endswith(recorder.layer_name or "")
    }


# MERGED: The load-balancing loss of a mixture of experts (Fedus et al. 2021, arXiv 2101.03961), over a whole update.
# MERGED:     loss = experts * sum over experts of f * P
# MERGED: f is how often an expert is among a token's top k, and P its probability. As in transformers, both are means
# MERGED: over tokens and layers together. Only P has a gradient, so once f is counted, each pass takes its own part.


class RouterLoss:
    """Hooks on the model. They count its routing, and add the loss's gradient to every backward pass."""

    def __init__(self, routers: RouterSpec, weights: ParallelModel[Any]) -> None:
        self.routers, self.ranks, self.loss_scale = routers, weights.ranks, weights.loss_scale
        self.value = 0.0  # of the latest update, without the coefficient
        self._readers: Tensor | None = None  # [positions, 1] of the pass that runs forward now
        self._counting = False
        self._sums = torch.zeros(0)  # [2, experts]: choices and probabilities, over tokens and layers
        self._slope = torch.zeros(())  # [experts]: the gradient at one token's probabilities

        weights.module.register_forward_pre_hook(self._before_pass)
        weights.module.register_forward_hook(self._after_pass, always_call=True)
        for name, index in routers.logits_at.items():
            router = weights.module.model.get_submodule(name)
            vars(router).update(padless_loss=self, padless_logits_at=index)
            router.register_forward_hook(_after_router)

    def start_counting(self) -> None:
        """Then run each token forward once and call `finish_counting`. A pass with gradients calls it at its end."""
        self.value, self._counting, self._sums = 0.0, True, torch.zeros(0)

    def finish_counting(self) -> None:
        """Collective."""
        self._counting = False
        parts = [each for each in self.ranks.gather(self._sums.cpu()) if len(each)]
        choices, probabilities = torch.stack(parts).sum(0)
        routed = choices.sum() / self.routers.top_k  # tokens x layers
        slope = len(choices) * choices / routed**2
        self.value = float(slope @ probabilities)
        self._slope = (slope * self.routers.coefficient * self.loss_scale).float().to(self.ranks.device)

    def gradient(self, logits: Tensor, readers: Tensor) -> Tensor:  # [positions, experts]
        probabilities = logits.float().softmax(-1)
        mean_slope = (probabilities * self._slope).sum(-1, keepdim=True)
        return (readers * probabilities * (self._slope - mean_slope)).to(logits.dtype)

    def _before_pass(self, _: Any, arguments: tuple[ModelInputs, ...]) -> None:
        self._readers = arguments[0].seq_counts.reshape(-1, 1).float()

    def _after_pass(self, _: Any, __: Any, outputs: Tensor | None) -> None:
        self._readers = None
        if self._counting and outputs is not None and outputs.requires_grad:
            self.finish_counting()

    def balance(self, logits: Tensor, outputs: list[Tensor]) -> list[Tensor]:
        """Gradient checkpointing calls this again outside a pass, and must see the same tensors saved."""
        logits = logits.flatten(0, -2)
        if self._counting and self._readers is not None:
            self._count(logits.detach().float(), self._readers)
        if not logits.requires_grad:
            return outputs
        return list(_Balanced.apply(self, self._readers, logits, *outputs))

    def _count(self, logits: Tensor, readers: Tensor) -> None:
        chosen = torch.zeros_like(logits).scatter_(1, logits.topk(self.routers.top_k).indices, 1)
        sums = torch.stack([(readers * each).sum(0) for each in (chosen, logits.softmax(-1))]).double()
        self._sums = self._sums + sums if len(self._sums) else sums


def _after_router(router: Any, _: Any, output: Tensor | tuple[Tensor, ...]) -> Any:
    outputs = output if isinstance(output, tuple) else (output,)
    scores = [each for each in outputs if each.is_floating_point()]  # and not the experts' numbers
    inputs = [outputs[router.padless_logits_at], *scores]
    compiling = torch.compiler.is_compiling()
    balanced = iter(call_eagerly(_balance, router, inputs, scores) if compiling else _balance(router, inputs))
    outputs = tuple(next(balanced) if each.is_floating_point() else each for each in outputs)
    return outputs if isinstance(output, tuple) else outputs[0]


def _balance(router: Any, inputs: list[Tensor]) -> list[Tensor]:
    return router.padless_loss.balance(inputs[0], inputs[1:])


class _Balanced(torch.autograd.Function):
    """Adds the loss's gradient in the router's own backward pass, when FSDP has its weights at hand."""

    @staticmethod
    def forward(ctx: Any, loss: RouterLoss, readers: Tensor | None, logits: Tensor, *outputs: Tensor) -> Any:
        ctx.loss, ctx.readers = loss, readers
        ctx.save_for_backward(logits)
        ctx.set_materialize_grads(False)
        return tuple(each.clone() for each in outputs)  # a model may change them in place

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        of_logits = None if ctx.readers is None else ctx.loss.gradient(*ctx.saved_tensors, ctx.readers)
        return None, None, of_logits, *gradients
