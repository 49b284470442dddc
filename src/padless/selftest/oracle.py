"""The judge of losses and gradients, in the tests and in `padless selftest`. It shares no code with padless.

One unpadded sequence at a time, the stock model, full logits, and each paper's formula written out.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

Rows = Sequence[Tensor]  # one tensor a sequence, with one number a response token


def logprobs(model: Any, sequence: Any, temperature: float = 1.0) -> Tensor:
    ids = torch.tensor(sequence.tokens.tolist(), device=model.device)
    logits = model(input_ids=ids[None], use_cache=False).logits[0].double() / temperature
    places = range(sequence.prompt_length, len(ids))
    rows = torch.log_softmax(logits, -1).unbind()
    return torch.stack([rows[place - 1][ids[place]] for place in places]).cpu()


def values(model: Any, weight: Tensor, bias: Tensor, sequence: Any) -> Tensor:
    ids = torch.tensor(sequence.tokens.tolist(), device=model.device)
    hidden = model.base_model(input_ids=ids[None], use_cache=False).last_hidden_state[0].cpu().float()
    return hidden[sequence.prompt_length - 1 : -1] @ weight[0] + bias


def supervised(sequence: Any, per_token: Tensor) -> Tensor:
    return per_token if sequence.loss_mask is None else per_token[torch.tensor(sequence.loss_mask)]


def sft(model: Any, sequences: Sequence[Any]) -> Tensor:
    return -torch.cat([supervised(s, logprobs(model, s)) for s in sequences]).mean()


def dpo(
    model: Any,
    reference: Any,
    sequences: Sequence[Any],
    beta: float,
    smoothing: float = 0.0,
    ipo: bool = False,
) -> Tensor:
    losses = []
    for chosen, rejected in zip(sequences[0::2], sequences[1::2]):
        won, lost = (
            supervised(s, logprobs(model, s) - logprobs(reference, s).detach()).sum()
            for s in (chosen, rejected)
        )
        preferred = torch.sigmoid(beta * (won - lost))
        sigmoid = -(1 - smoothing) * preferred.log() - smoothing * (1 - preferred).log()
        losses.append((won - lost - 1 / (2 * beta)) ** 2 if ipo else sigmoid)
    return torch.stack(losses).mean()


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
    """`others` are the prompts with completions that are not their own."""

    def reward(sequence: Any) -> Tensor:
        return supervised(sequence, logprobs(model, sequence) - logprobs(reference, sequence).detach()).sum()

    z = max(0.0, sum(reward(each).item() for each in others) / len(others))
    gains = [
        good * torch.sigmoid(beta * (reward(s) - z)) if label else bad * torch.sigmoid(beta * (z - reward(s)))
        for s, label in zip(sequences, labels)
    ]
    return torch.stack([(good if label else bad) - gain for label, gain in zip(labels, gains)]).mean()


def bradley_terry(
    classifier: Any, dialogues: Sequence[list[int]], margins: Sequence[float], center: float
) -> Tensor:
    scores = [
        classifier(input_ids=torch.tensor([ids]), use_cache=False).logits[0, 0].double() for ids in dialogues
    ]
    losses = [
        -(won.exp() / (won.exp() + (lost + margin).exp())).log() + center * (won + lost) ** 2
        for won, lost, margin in zip(scores[0::2], scores[1::2], margins)
    ]
    return torch.stack(losses).mean()


def divergences(
    student: Any, teacher: Any, sequence: Any, name: str, beta: float = 0.5, temperature: float = 1.0
) -> Tensor:
    """At each token after the prompt."""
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
    return torch.minimum(ratio * advantage, torch.clamp(ratio, 1 - low, 1 + high) * advantage)


def grpo(
    new: Rows, old: Rows, reference: Rows, advantages: Any, low: float, high: float, beta: float
) -> Tensor:
    gains = []
    for p, q, r, advantage in zip(new, old, reference, advantages):
        kl = torch.exp(r) / torch.exp(p) - (r - p) - 1
        gains.append((surrogate(torch.exp(p - q), advantage, low, high) - beta * kl).mean())
    return -torch.stack(gains).mean()


def gspo(new: Rows, old: Rows, advantages: Any, low: float, high: float) -> Tensor:
    ratios = [torch.exp(p.sum() - q.sum()) ** (1 / len(p)) for p, q in zip(new, old)]
    return -torch.stack([surrogate(ratio, a, low, high) for ratio, a in zip(ratios, advantages)]).mean()


def token_sum(new: Rows, old: Rows, advantages: Any, low: float, high: float) -> Tensor:
    """What Dr. GRPO divides by a constant, and DAPO and PPO by the number of tokens."""
    gains = [surrogate(torch.exp(p - q), a, low, high) for p, q, a in zip(new, old, advantages)]
    return -torch.cat(gains).sum()


def cispo(new: Rows, sampled: Rows, advantages: Any, cap: float) -> Tensor:
    weights = [torch.clamp(torch.exp(p) / torch.exp(q), max=cap).detach() for p, q in zip(new, sampled)]
    return -torch.cat([w * a * p for w, a, p in zip(weights, advantages, new)]).mean()


def value_error(new: Rows, old: Rows, returns: Rows, clip: float) -> Tensor:
    value, before, target = (torch.cat(list(rows)) for rows in (new, old, returns))
    clipped = before + torch.clamp(value - before, -clip, clip)
    return 0.5 * torch.maximum((value - target) ** 2, (clipped - target) ** 2).mean()


def load_balancing(model: Any, sequences: Sequence[Any]) -> Tensor:
    """Each router's logits are computed again from its input and weights."""
    logits = []

    def record(router: Any, inputs: tuple[Tensor], _: Any) -> None:
        logits.append(inputs[0].flatten(0, -2) @ router.weight.T + getattr(router, "bias", 0))

    with ExitStack() as hooks:
        for part in model.modules():
            if type(part).__name__.endswith("Router"):
                hooks.enter_context(part.register_forward_hook(record))
        for sequence in sequences:
            model(input_ids=torch.tensor([sequence.tokens.tolist()], device=model.device), use_cache=False)
    probabilities = torch.cat(logits).double().softmax(-1)  # [tokens x layers, experts]
    rank = probabilities.argsort(-1, descending=True).argsort(-1)
    shares = (rank < model.config.num_experts_per_tok).double().mean(0)
    return len(shares) * (shares * probabilities.mean(0)).sum().cpu()


def gae(rewards: list[float], values: list[float], gamma: float, lam: float) -> list[float]:
    """By the sum that defines it."""
    following = [*values[1:], 0.0]
    deltas = [r + gamma * after - v for r, v, after in zip(rewards, values, following)]
    return [sum((gamma * lam) ** k * delta for k, delta in enumerate(deltas[t:])) for t in range(len(deltas))]
