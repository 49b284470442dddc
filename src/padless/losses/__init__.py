"""The losses, token weights and advantages that recipes are written with.

Nothing here depends on ranks, microbatches or padding layouts. In shapes, N is the number of rows in a batch,
n the number of rows in one call of a loss, and R the length to which responses are left-padded.
"""

from padless.losses.advantages import (
    equal_groups,
    gae,
    group_advantages,
    overlong_penalty,
    token_rewards,
    turn_advantages,
    whiten,
)
from padless.losses.objectives import (
    bradley_terry_loss,
    divergence_loss,
    dpo_loss,
    kto_loss,
    mismatched,
    policy_loss,
    sampled_kl_loss,
    sft_loss,
    value_loss,
)
from padless.losses.reduction import Loss, Mean, chosen_weights, pair_weights, token_weights, top_quantile
from padless.losses.term import LossTerm

__all__ = [
    "Loss",
    "LossTerm",
    "Mean",
    "bradley_terry_loss",
    "chosen_weights",
    "divergence_loss",
    "dpo_loss",
    "equal_groups",
    "gae",
    "group_advantages",
    "kto_loss",
    "mismatched",
    "overlong_penalty",
    "pair_weights",
    "policy_loss",
    "sampled_kl_loss",
    "sft_loss",
    "token_rewards",
    "token_weights",
    "top_quantile",
    "turn_advantages",
    "value_loss",
    "whiten",
]
