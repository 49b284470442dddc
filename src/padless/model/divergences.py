"""Divergences between a student's and a teacher's distribution of the next token, with their gradients."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from padless.model import products
from padless.model.head import Head

# Of logits at a time. The temporaries then stay small, and on a CPU in its cache.
BLOCK_LOGITS = {"cpu": 2**19, "cuda": 2**24}

# From the student's and the teacher's log-probs `[p, V]`, which it may overwrite, to the divergence `[p]` and
# its gradient by the student's logits `[p, V]`.
Formula = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def forward_kl(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    probabilities = teacher.exp()
    return teacher.sub_(student).mul_(probabilities).sum(-1), student.exp_().sub_(probabilities)


def reverse_kl(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    probabilities = student.exp()
    terms = student.sub_(teacher).mul_(probabilities)
    total = terms.sum(-1)
    return total, terms.addcmul_(probabilities, total[:, None], value=-1)


def jensen_shannon(student: Tensor, teacher: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """`beta` is the teacher's share of the mixture. What flows through the mixture sums to a constant."""
    mixture = torch.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
    of_teacher = (teacher - mixture).mul_(teacher.exp_()).sum(-1)
    of_student, gradient = reverse_kl(student, mixture)
    return beta * of_teacher + (1 - beta) * of_student, gradient.mul_(1 - beta)


@dataclass(frozen=True)
class TeacherHead:
    weight: Tensor  # [V, the teacher's hidden], whole
    bias: Tensor | None
    head: Head
    temperature: float

    def logits(self, hidden: Tensor) -> Tensor:  # fp32 [p, V]
        logits = self.head.finish_(products.linear(hidden, self.weight, self.bias).float())
        return logits if self.temperature == 1 else logits.div_(self.temperature)


def divergence(
    formula: Formula, teacher: TeacherHead, hidden: Tensor, logits: Tensor, chunk: slice
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """With its first three arguments, a head's `Measure`. `hidden` `[P, H]` is the teacher's."""
    rows = max(1, BLOCK_LOGITS[logits.device.type] // logits.shape[1])
    values = []
    for ours, theirs in zip(logits.split(rows), teacher.logits(hidden[chunk]).split(rows)):
        value, gradient = formula(ours.log_softmax(-1), theirs.log_softmax(-1))
        ours.copy_(gradient)
        values.append(value)
    return torch.cat(values), logits.mul_
