"""Scores a student against a teacher's full next-token distribution, for distillation.

Each divergence function takes the student's and the teacher's log-probs as `[positions, vocabulary]`, and may
overwrite both. It returns each position's divergence, and a function that gives its gradient with respect to
the student's logits. That is the `Formula` interface of `kernels/fused_head.py`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from padless.config import DistillLossConfig
from padless.errors import UserError
from padless.kernels.cpu import matmul
from padless.kernels.fused_head import Formula, FormulaResult, FusedHead, LogitsFn
from padless.kernels.pass_runner import OutputFnFactory
from padless.layout.inputs import ModelInputs
from padless.layout.microbatch import Microbatch
from padless.layout.plan import Plan
from padless.learner import Learner

if TYPE_CHECKING:  # recipes import this module before their first output, and this one is slow to import
    from padless.model.heads import OutputFn, Policy


@dataclass(frozen=True)
class Divergence:
    """A divergence from a teacher over the entire vocabulary, for `against=` in `score` and `update`.

    The student's `[N, R]` outputs are then each response token's divergence, in place of its log-prob.

    The teacher runs first, and its last hidden states wait on the CPU. Both models' logits are computed from
    hidden states a chunk at a time, so neither is ever held in full.
    """

    teacher: Learner
    formula: Formula

    @classmethod
    def of(cls, teacher: Learner, cfg: DistillLossConfig) -> Divergence:
        """Return the divergence from `teacher` that `cfg.name` selects: forward_kl, reverse_kl or jsd."""
        if not teacher.weights.module.head:
            raise UserError(
                f"loss={cfg.name} computes the teacher's logits from its last hidden states and LM head, but "
                "this teacher alters its logits in a way that padless cannot reproduce. Use loss=sampled_kl."
            )
        formulas: dict[str, Formula] = {
            "forward_kl": forward_kl,
            "reverse_kl": reverse_kl,
            "jsd": partial(jensen_shannon, beta=cfg.beta),
        }
        return cls(teacher, formulas[cfg.name])

    def output_fns(self, plan: Plan) -> OutputFnFactory:
        """Run the teacher, and return a factory of functions that give a microbatch's divergences.

        Every rank must call this.
        """
        from padless.model.lora.token_rows import active_rows  # slow to import

        teacher = self.teacher.weights
        if {seq.temperature for seq in plan.batch.sequences} - {None, teacher.module.temperature}:
            raise UserError(
                "A divergence is computed at `rollout.temperature`, but this batch has replies from the "
                "data, whose temperature is 1. Set rollout.temperature=1."
            )
        linear = teacher.module.model.get_output_embeddings()
        with self.teacher.scoring():  # under LoRA, a reference is the policy's own model with other adapters
            if active_rows(linear):
                raise UserError(
                    "A divergence cannot be taken from a model that trains rows of its LM head. Set "
                    "lora.tokens=[]."
                )
            states = self._compute_teacher_states(plan)
        bias = None if linear.bias is None else teacher.unshard(linear.bias)
        weight = teacher.unshard(linear.weight)
        formula = TeacherFormula(self.formula, teacher.module.head, teacher.module.temperature)

        def make_output_fn(microbatch: Microbatch, inputs: ModelInputs) -> OutputFn:
            hidden = _select_states(states, microbatch, inputs, weight)
            logits_fn = LogitsFn(formula, lambda chunk: matmul.linear(hidden[chunk], weight, bias))
            return lambda policy, kwargs, inputs: policy.reduce_logits(kwargs, inputs, logits_fn)

        return make_output_fn

    @torch.no_grad()
    def _compute_teacher_states(self, plan: Plan) -> dict[int, Tensor]:
        """Return the teacher's `[response tokens, hidden]` states for this rank's sequences, by id.

        The teacher uses its own microbatches and padding layout, which may differ from the student's.
        """

        def hidden_states(policy: Policy, kwargs: dict[str, Any], inputs: ModelInputs) -> Tensor:
            return policy.hidden_states(kwargs, inputs.logit_positions)

        states: dict[int, Tensor] = {}
        passes = plan.for_planner(self.teacher.planner).scoring_passes
        for seq_ids, hidden in self.teacher.run_passes(passes, lambda *_: hidden_states):
            lengths = [plan.batch.sequences[seq_id].response_length for seq_id in seq_ids]
            states |= zip(seq_ids, hidden.cpu().split(lengths))
        return states


def _select_states(
    states: dict[int, Tensor], microbatch: Microbatch, inputs: ModelInputs, like: Tensor
) -> Tensor:
    """Return the teacher's hidden states at the positions where the student's microbatch needs logits.

    The result is `[positions, hidden]`, with the device and dtype of `like`.
    """
    if not microbatch.slices:
        return like.new_zeros(len(inputs.logit_positions), like.shape[1])
    sequences = microbatch.batch.sequences
    by_sequence = [
        states[seq_id][np.searchsorted(sequences[seq_id].response_positions, positions)]
        for seq_id, positions in microbatch.target_positions.items()
    ]
    _, first_occurrences = np.unique(inputs.output_index.numpy(), return_index=True)
    return torch.cat(by_sequence)[first_occurrences].to(like, non_blocking=True)


def forward_kl(student: Tensor, teacher: Tensor) -> FormulaResult:
    """Return KL(teacher || student) at each position, and the function for its gradient."""
    probabilities = teacher.exp()
    return teacher.sub_(student).mul_(probabilities).sum(-1), lambda: student.exp_().sub_(probabilities)


def reverse_kl(student: Tensor, teacher: Tensor) -> FormulaResult:
    """Return KL(student || teacher) at each position, and the function for its gradient."""
    probabilities = student.exp()
    terms = student.sub_(teacher).mul_(probabilities)
    total = terms.sum(-1)
    return total, lambda: terms.sub_(probabilities.mul_(total[:, None]))


def jensen_shannon(student: Tensor, teacher: Tensor, beta: float) -> FormulaResult:
    """Return the generalised Jensen-Shannon divergence, in which the teacher has weight `beta`.

    The gradient treats the mixture as constant, which is exact: the terms through it sum to zero.
    """
    mixture = torch.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
    teacher_kl = (teacher - mixture).mul_(teacher.exp_()).sum(-1)
    student_kl, grad_fn = reverse_kl(student, mixture)
    return beta * teacher_kl + (1 - beta) * student_kl, lambda: grad_fn().mul_(1 - beta)


@dataclass(frozen=True)
class TeacherFormula:
    """Computes a divergence from the student's log-probs and the raw output of the teacher's LM head."""

    divergence: Formula
    head: FusedHead  # the teacher's
    temperature: float

    def __call__(self, student: Tensor, raw_logits: Tensor) -> FormulaResult:
        return self.divergence(student, self.head.logits(raw_logits, self.temperature).log_softmax(-1))
