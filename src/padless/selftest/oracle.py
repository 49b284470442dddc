"""The reference implementation of every loss, against which the tests and `padless selftest` compare.

It runs one unpadded sequence at a time through the unmodified transformers model, computes full logits, and
writes out each paper's formula. It imports nothing from padless, so that the two cannot share a bug.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

Rows = Sequence[Tensor]  # one tensor for each sequence, of shape [response tokens]


def logprobs(model: Any, sequence: Any, temperature: float = 1.0) -> Tensor:
    """Return the log-probability of each response token, as float64 of shape [response tokens]."""
    ids = torch.tensor(sequence.tokens.tolist(), device=model.device)
    logits = model(input_ids=ids[None], use_cache=False).logits[0].double() / temperature
    positions = range(sequence.prompt_length, len(ids))
    rows = torch.log_softmax(logits, -1).unbind()
    return torch.stack([rows[position - 1][ids[position]] for position in positions]).cpu()


def entropies(model: Any, sequence: Any, temperature: float = 1.0) -> Tensor:
    """Return the entropy of each response token's distribution, as float64 of shape [response tokens]."""
    ids = torch.tensor([sequence.tokens.tolist()], device=model.device)
    logits = model(input_ids=ids, use_cache=False).logits[0, sequence.prompt_length - 1 : -1].double()
    return torch.distributions.Categorical(logits=logits / temperature).entropy().cpu()


def values(model: Any, weight: Tensor, bias: Tensor, sequence: Any) -> Tensor:
    """Return the value head's prediction before each response token, with shape [response tokens]."""
    ids = torch.tensor(sequence.tokens.tolist(), device=model.device)
    hidden = model.base_model(input_ids=ids[None], use_cache=False).last_hidden_state[0].cpu().float()
    return hidden[sequence.prompt_length - 1 : -1] @ weight[0] + bias


def supervised(sequence: Any, per_token: Tensor) -> Tensor:
    """Return the entries of `per_token` for the response tokens that are in the sequence's loss mask."""
    return per_token if sequence.loss_mask is None else per_token[torch.tensor(sequence.loss_mask)]


def sft(model: Any, sequences: Sequence[Any]) -> Tensor:
    """Return the cross-entropy, averaged over all supervised tokens."""
    return -torch.cat([supervised(s, logprobs(model, s)) for s in sequences]).mean()


def dpo(
    model: Any,
    reference: Any,
    sequences: Sequence[Any],
    beta: float,
    name: str = "sigmoid",
    label_smoothing: float = 0.0,
    simpo_gamma: float = 0.0,
    sft_weight: float = 0.0,
) -> Tensor:
    """Return the preference loss `name`. `sequences` alternates between chosen and rejected."""
    new = [supervised(s, logprobs(model, s)) for s in sequences]
    if name in ("simpo", "orpo"):
        scores = [row.sum() / max(len(row), 1) for row in new]
    else:
        scores = [
            (row - supervised(s, logprobs(reference, s)).detach()).sum() for row, s in zip(new, sequences)
        ]
    chosen, rejected = torch.stack(scores[0::2]), torch.stack(scores[1::2])
    margin, nll, e = beta * chosen - beta * rejected, -torch.cat(new[0::2]).mean(), label_smoothing
    as_labelled, as_flipped = -margin.sigmoid().log(), -(1 - margin.sigmoid()).log()
    odds_chosen, odds_rejected = (score.exp() / (1 - score.exp()) for score in (chosen, rejected))
    losses = {
        "sigmoid": (1 - e) * as_labelled + e * as_flipped,
        "robust": ((1 - e) * as_labelled - e * as_flipped) / (1 - 2 * e),
        "ipo": (chosen - rejected - 1 / (2 * beta)) ** 2,
        "hinge": (1 - margin).clamp(min=0),
        "apo_zero": 1 - (beta * chosen).sigmoid() + (beta * rejected).sigmoid(),
        "apo_down": (beta * chosen).sigmoid() + 1 - margin.sigmoid(),
        "simpo": -(margin - simpo_gamma).sigmoid().log(),
        "orpo": nll - beta * (odds_chosen / (odds_chosen + odds_rejected)).log(),
    }[name]
    return losses.mean() + sft_weight * nll


def kto(
    model: Any,
    reference: Any,
    sequences: Sequence[Any],
    labels: Sequence[bool],
    others: Sequence[Any],
    beta: float,
    good: float,
    bad: float,
) -> Tensor:
    """Return the KTO loss. `good` and `bad` are the weights of desirable and undesirable examples.

    `others` pairs each prompt with another example's completion, to estimate the KL baseline.
    """

    def reward(sequence: Any) -> Tensor:
        return supervised(sequence, logprobs(model, sequence) - logprobs(reference, sequence).detach()).sum()

    z = max(0.0, sum(reward(other).item() for other in others) / len(others))
    objectives = [
        good * torch.sigmoid(beta * (reward(s) - z)) if label else bad * torch.sigmoid(beta * (z - reward(s)))
        for s, label in zip(sequences, labels)
    ]
    losses = [(good if label else bad) - objective for label, objective in zip(labels, objectives)]
    return torch.stack(losses).mean()


def bradley_terry(
    classifier: Any, dialogues: Sequence[list[int]], margins: Sequence[float], center: float
) -> Tensor:
    """Return a reward model's loss. `dialogues` alternates between chosen and rejected token ids."""
    scores = [
        classifier(input_ids=torch.tensor([ids]), use_cache=False).logits[0, 0].double() for ids in dialogues
    ]
    losses = [
        -(chosen_score.exp() / (chosen_score.exp() + (rejected_score + margin).exp())).log()
        + center * (chosen_score + rejected_score) ** 2
        for chosen_score, rejected_score, margin in zip(scores[0::2], scores[1::2], margins)
    ]
    return torch.stack(losses).mean()


def divergences(
    student: Any, teacher: Any, sequence: Any, name: str, beta: float = 0.5, temperature: float = 1.0
) -> Tensor:
    """Return the divergence `name` between student and teacher at each response token."""
    ids, start = torch.tensor([sequence.tokens.tolist()]), sequence.prompt_length
    p, q = (
        (model(input_ids=ids, use_cache=False).logits[0, start - 1 : -1].double() / temperature).softmax(-1)
        for model in (student, teacher)
    )

    def kl(first: Tensor, second: Tensor) -> Tensor:
        return (first * (first / second).log()).sum(-1)

    mixture = beta * (q := q.detach()) + (1 - beta) * p
    return {
        "forward_kl": kl(q, p),
        "reverse_kl": kl(p, q),
        "jsd": beta * kl(q, mixture) + (1 - beta) * kl(p, mixture),
    }[name]


def surrogate(ratio: Tensor, advantage: Any, low: float, high: float) -> Tensor:
    """Return PPO's clipped objective, with the ratio clipped to [1 - low, 1 + high]."""
    return torch.minimum(ratio * advantage, torch.clamp(ratio, 1 - low, 1 + high) * advantage)


def grpo(
    new: Rows, old: Rows, reference: Rows, advantages: Any, low: float, high: float, beta: float
) -> Tensor:
    """Return the GRPO loss from per-token log-probs: a mean over each sequence, and then over sequences."""
    objectives = []
    for p, q, r, advantage in zip(new, old, reference, advantages):
        kl = torch.exp(r) / torch.exp(p) - (r - p) - 1
        objectives.append((surrogate(torch.exp(p - q), advantage, low, high) - beta * kl).mean())
    return -torch.stack(objectives).mean()


def gspo(new: Rows, old: Rows, advantages: Any, low: float, high: float) -> Tensor:
    """Return the GSPO loss, whose ratio is the geometric mean of the token ratios in a sequence."""
    ratios = [torch.exp(p.sum() - q.sum()) ** (1 / len(p)) for p, q in zip(new, old)]
    return -torch.stack([surrogate(ratio, a, low, high) for ratio, a in zip(ratios, advantages)]).mean()


def token_sum(new: Rows, old: Rows, advantages: Any, low: float, high: float) -> Tensor:
    """Return the clipped policy loss, summed over tokens.

    Dr. GRPO divides it by a constant, and DAPO and PPO by the number of tokens.
    """
    objectives = [surrogate(torch.exp(p - q), a, low, high) for p, q, a in zip(new, old, advantages)]
    return -torch.cat(objectives).sum()


def cispo(new: Rows, sampled: Rows, advantages: Any, cap: float) -> Tensor:
    """Return the CISPO loss: REINFORCE with detached importance weights that are capped at `cap`."""
    weights = [torch.clamp(torch.exp(p) / torch.exp(q), max=cap).detach() for p, q in zip(new, sampled)]
    return -torch.cat([w * a * p for w, a, p in zip(weights, advantages, new)]).mean()


def value_error(new: Rows, old: Rows, returns: Rows, clip: float) -> Tensor:
    """Return PPO's clipped value loss."""
    value, before, target = (torch.cat(list(rows)) for rows in (new, old, returns))
    clipped = before + torch.clamp(value - before, -clip, clip)
    return 0.5 * torch.maximum((value - target) ** 2, (clipped - target) ** 2).mean()


def load_balancing(model: Any, sequences: Sequence[Any]) -> Tensor:
    """Return the MoE load-balancing loss, recomputing each router's logits from its input and weights."""
    logits = []

    def record(router: Any, inputs: tuple[Tensor], _: Any) -> None:
        logits.append(inputs[0].flatten(0, -2) @ router.weight.T + getattr(router, "bias", 0))

    with ExitStack() as hooks:
        for module in model.modules():
            if type(module).__name__.endswith("Router"):
                hooks.enter_context(module.register_forward_hook(record))
        for sequence in sequences:
            model(input_ids=torch.tensor([sequence.tokens.tolist()], device=model.device), use_cache=False)
    probabilities = torch.cat(logits).double().softmax(-1)  # [tokens x layers, experts]
    rank = probabilities.argsort(-1, descending=True).argsort(-1)
    shares = (rank < model.config.num_experts_per_tok).double().mean(0)
    return len(shares) * (shares * probabilities.mean(0)).sum().cpu()


def gae(rewards: list[float], values: list[float], gamma: float, lam: float) -> list[float]:
    """Return the generalized advantage estimates, by the sum that defines them and not by the recurrence."""
    following = [*values[1:], 0.0]
    deltas = [r + gamma * after - v for r, v, after in zip(rewards, values, following)]
    return [sum((gamma * lam) ** k * delta for k, delta in enumerate(deltas[t:])) for t in range(len(deltas))]
