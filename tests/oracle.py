"""The judge of losses and gradients: one unpadded sequence at a time, the stock model, full logits, and each
paper's formula written out. It shares no code with padless."""

import torch


def logprobs(model, sequence, temperature=1.0):
    ids = torch.tensor(sequence.tokens.tolist(), device=model.device)
    logits = model(input_ids=ids[None], use_cache=False).logits[0].double() / temperature
    places = range(sequence.prompt_length, len(ids))
    return torch.stack([torch.log_softmax(logits[place - 1], -1)[ids[place]] for place in places]).cpu()


def values(model, weight, bias, sequence):
    ids = torch.tensor(sequence.tokens.tolist(), device=model.device)
    hidden = model.base_model(input_ids=ids[None], use_cache=False).last_hidden_state[0].cpu()
    return hidden[sequence.prompt_length - 1 : -1] @ weight[0] + bias


def supervised(sequence, per_token):
    return per_token if sequence.loss_mask is None else per_token[torch.tensor(sequence.loss_mask)]


def sft(model, sequences):
    return -torch.cat([supervised(s, logprobs(model, s)) for s in sequences]).mean()


def dpo(model, reference, sequences, beta, smoothing=0.0, ipo=False):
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


def surrogate(ratio, advantage, low, high):
    return torch.minimum(ratio * advantage, torch.clamp(ratio, 1 - low, 1 + high) * advantage)


def grpo(new, old, reference, advantages, low, high, beta):
    """Here and below, the first arguments hold one tensor of log-probs a sequence."""
    total = 0
    for p, q, r, advantage in zip(new, old, reference, advantages):
        kl = torch.exp(r) / torch.exp(p) - (r - p) - 1
        total += (surrogate(torch.exp(p - q), advantage, low, high) - beta * kl).mean()
    return -total / len(new)


def gspo(new, old, advantages, low, high):
    ratios = [torch.exp(p.sum() - q.sum()) ** (1 / len(p)) for p, q in zip(new, old)]
    return -sum(surrogate(ratio, a, low, high) for ratio, a in zip(ratios, advantages)) / len(new)


def token_sum(new, old, advantages, low, high):
    """What Dr. GRPO divides by a constant, and DAPO and PPO by the number of tokens."""
    return -sum(surrogate(torch.exp(p - q), a, low, high).sum() for p, q, a in zip(new, old, advantages))


def value_error(new, old, returns, clip):
    new, old, returns = torch.cat(new), torch.cat(old), torch.cat(returns)
    clipped = old + torch.clamp(new - old, -clip, clip)
    return 0.5 * torch.maximum((new - returns) ** 2, (clipped - returns) ** 2).mean()


def gae(rewards, values, gamma, lam):
    """Lists of floats, by the sum that defines it."""
    following = [*values[1:], 0.0]
    deltas = [r + gamma * after - v for r, v, after in zip(rewards, values, following)]
    return [sum((gamma * lam) ** k * delta for k, delta in enumerate(deltas[t:])) for t in range(len(deltas))]
