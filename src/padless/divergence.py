"""What a student is scored against: a teacher's whole distribution at each response token."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from padless.config import DistillLossConfig
from padless.errors import UserError
from padless.kernels.divergences import TeacherFormula, TeacherHead, forward_kl, jensen_shannon, reverse_kl
from padless.kernels.fused_head import Formula
from padless.kernels.pass_runner import OutputFnFactory
from padless.layout.inputs import ModelInputs
from padless.layout.microbatch import Microbatch
from padless.layout.plan import Plan
from padless.learner import Learner
from padless.model.heads import OutputFn, Policy
from padless.parallel.fsdp import unshard_tensor


@dataclass(frozen=True)
class Divergence:
    """For `score(batch, against=...)` and `update`, whose outputs are then each token's divergence.

    The teacher runs first, and leaves its last hidden states on the host. Both models' logits are made from
    hidden states a chunk at a time.
    """

    teacher: Learner
    formula: Formula

    @classmethod
    def of(cls, teacher: Learner, cfg: DistillLossConfig) -> "Divergence":
        if not teacher.weights.module.head:
            raise UserError(
                f"loss={cfg.name} needs the teacher's logits to follow from its last hidden states, and this "
                "teacher changes them after its head. Use loss=sampled_kl."
            )
        formulas: dict[str, Formula] = {
            "forward_kl": forward_kl,
            "reverse_kl": reverse_kl,
            "jsd": partial(jensen_shannon, beta=cfg.beta),
        }
        return cls(teacher, formulas[cfg.name])

    def output_fns(self, plan: Plan) -> OutputFnFactory:
        """Collective."""
        states, head = self._hidden_states(plan), self._head()

        def readout(microbatch: Microbatch, inputs: ModelInputs) -> OutputFn:
            hidden = _at_predictors(states, microbatch, inputs, head.weight)
            return partial(Policy.reduce_logits, logits_fn=head.divergence(hidden))

        return readout

    @torch.no_grad()
    def _hidden_states(self, plan: Plan) -> dict[int, Tensor]:
        """`[response, H]` for each of this rank's sequences. The teacher has its own layout and passes."""
        states: dict[int, Tensor] = {}
        passes = plan.for_planner(self.teacher.planner).scoring_passes
        for numbers, hidden in self.teacher.run_passes(passes, lambda *_: Policy.hidden_states):
            lengths = [plan.batch.sequences[number].response_length for number in numbers]
            states |= zip(numbers, hidden.cpu().split(lengths))
        return states

    def _head(self) -> TeacherHead:
        weights = self.teacher.weights
        linear = weights.module.model.get_output_embeddings()
        whole = partial(unshard_tensor, device=weights.ranks.device, dtype=weights.dtype)
        bias = None if linear.bias is None else whole(linear.bias)
        formula = TeacherFormula(self.formula, weights.module.head, weights.module.temperature)
        return TeacherHead(whole(linear.weight), bias, formula)


def _at_predictors(
    states: dict[int, Tensor], microbatch: Microbatch, inputs: ModelInputs, like: Tensor
) -> Tensor:
    """`[P, H]`, in the order of the student's `inputs.logit_positions`."""
    if not microbatch.slices:
        return like.new_zeros(len(inputs.logit_positions), like.shape[1])
    sequences = microbatch.batch.sequences
    pieces = [
        states[number][np.searchsorted(sequences[number].response_positions, places)]
        for number, places in microbatch.target_positions.items()
    ]
    _, firsts = np.unique(inputs.output_index.numpy(), return_index=True)
    return torch.cat(pieces)[firsts].to(like, non_blocking=True)
