"""Divergences between a student's and a teacher's distribution of the next token, with their gradients."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from padless.kernels.cpu import matmul
from padless.kernels.fused_head import Formula, FusedHead, LogitsFn

# Each formula here takes the student's and the teacher's log-probs `[p, V]`, and may overwrite both.
Result = tuple[Tensor, Callable[[], Tensor]]  # the divergence `[p]`, and its gradient by the student's logits


def forward_kl(student: Tensor, teacher: Tensor) -> Result:
    probabilities = teacher.exp()
    return teacher.sub_(student).mul_(probabilities).sum(-1), lambda: student.exp_().sub_(probabilities)


def reverse_kl(student: Tensor, teacher: Tensor) -> Result:
    probabilities = student.exp()
    terms = student.sub_(teacher).mul_(probabilities)
    total = terms.sum(-1)
    return total, lambda: terms.sub_(probabilities.mul_(total[:, None]))


def jensen_shannon(student: Tensor, teacher: Tensor, beta: float) -> Result:
    """`beta` is the teacher's share of the mixture. What flows through the mixture sums to a constant."""
    mixture = torch.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
    of_teacher = (teacher - mixture).mul_(teacher.exp_()).sum(-1)
    of_student, gradient_of = reverse_kl(student, mixture)
    return beta * of_teacher + (1 - beta) * of_student, lambda: gradient_of().mul_(1 - beta)


@dataclass(frozen=True)
class TeacherFormula:
    """A divergence as the head's formula, whose targets are the matrix products of the teacher's head."""

    formula: Formula
    head: FusedHead
    temperature: float

    def __call__(self, student: Tensor, products: Tensor) -> Result:
        return self.formula(student, self.head.logits(products, self.temperature).log_softmax(-1))


@dataclass(frozen=True)
class TeacherHead:
    weight: Tensor  # [V, the teacher's hidden], whole
    bias: Tensor | None
    formula: TeacherFormula

    def make_logits_fn(self, hidden: Tensor) -> LogitsFn:
        """`hidden` `[P, H]` is the teacher's."""
        return LogitsFn(self.formula, lambda chunk: matmul.linear(hidden[chunk], self.weight, self.bias))
