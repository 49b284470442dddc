"""Divergences between a student's and a teacher's next-token distributions, as formulas for the fused head.

Each takes the student's and the teacher's `[p, V]` log-probs, and may overwrite both. It returns the `[p]`
divergences, and a function that gives their gradient with respect to the student's logits.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from padless.kernels.cpu import matmul
from padless.kernels.fused_head import Formula, FormulaResult, FusedHead, LogitsFn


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
    """Wraps a divergence as a `Formula` whose targets are the raw `[p, V]` outputs of the teacher's head."""

    divergence: Formula
    head: FusedHead  # the teacher's
    temperature: float

    def __call__(self, student: Tensor, raw_logits: Tensor) -> FormulaResult:
        return self.divergence(student, self.head.logits(raw_logits, self.temperature).log_softmax(-1))


@dataclass(frozen=True)
class TeacherHead:
    """A teacher's unsharded LM head, from which its logits are computed a chunk at a time."""

    weight: Tensor  # [V, the teacher's hidden size]
    bias: Tensor | None
    formula: TeacherFormula

    def make_logits_fn(self, hidden: Tensor) -> LogitsFn:
        """Return the `LogitsFn` for the divergence from the teacher, given its `[P, hidden]` states."""
        return LogitsFn(self.formula, lambda chunk: matmul.linear(hidden[chunk], self.weight, self.bias))
