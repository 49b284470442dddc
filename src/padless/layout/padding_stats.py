"""The `padding/*` metrics: how many tokens an update computes, how many are padding, and how many it saves.

Tokens are saved by computing a shared prefix only once, and by leaving out the samples that a recipe passes
to `update(..., skip=)`.
"""

from dataclasses import dataclass

from padless.images.identity import count_images
from padless.layout.microbatch import FORWARD_COST, count_new_tokens
from padless.layout.plan import Plan
from padless.layout.trie import PrefixTrie


@dataclass(frozen=True)
class PaddingStats:
    """The token counts of one or more updates, summed over all ranks. Add two with `+`.

    `real` is the sum of the sequences' lengths, and `computed` is the number of tokens that ran forward and
    backward. `computed` is `real`, plus the padding (`pad`), minus the tokens saved by computing common
    prefixes once, minus the tokens of the samples that the recipe left out with `update(..., skip=)`
    (`skipped`).
    """

    real: int = 0  # the sum of the sequences' lengths
    distinct: int = 0  # the size of the prefix trie, which is a lower bound on `computed`
    computed: int = 0  # tokens that ran forward and backward, padding included
    repeated: int = 0  # tokens of further, forward-only passes
    pad: int = 0
    skipped: int = 0  # tokens of the rows that the update skipped
    computed_by_global: int = 0  # what `computed` would be under `padding=global`
    busiest_rank: float = 0.0  # the estimated work of the busiest rank, in tokens
    mean_rank: float = 0.0  # that of the average rank
    images: int = 0  # the sum of the sequences' numbers of images

    @classmethod
    def from_plan(cls, plan: Plan, counts_routing: bool = False) -> "PaddingStats":
        """Count the tokens of an update that follows `plan`.

        `counts_routing` says that the model has a mixture-of-experts router loss. An update of several
        microbatches then starts with an extra forward pass over all tokens, to count the tokens routed to
        each expert.
        """
        planner, lengths = plan.planner, [len(sequence.tokens) for sequence in plan.batch.sequences]
        planned, computed = sum(lengths[seq_id] for seq_id in plan.seq_ids), _count_computed(plan)
        by_rank = plan.passes
        if counts_routing and not plan.is_one_pass:
            by_rank = by_rank + plan.scoring_passes
        passes = [pass_ for rank_passes in by_rank for pass_ in rank_passes if pass_.microbatch.slices]
        loads = [sum(pass_.cost(planner) for pass_ in rank_passes) for rank_passes in plan.passes]
        shareable = sum(shared for _, shared in PrefixTrie.for_batch(plan.batch).walk(plan.seq_ids, 0))
        unpadded = sum(count_new_tokens(pass_.microbatch.slices) for pass_ in passes if pass_.backward)
        return cls(
            real=sum(lengths),
            distinct=planned - shareable,
            computed=computed,
            repeated=sum(pass_.microbatch.num_tokens for pass_ in passes if not pass_.backward),
            pad=computed - unpadded,
            skipped=sum(lengths) - planned,
            computed_by_global=_count_computed_by_global(plan),
            busiest_rank=max(loads),
            mean_rank=sum(loads) / len(loads),
            images=sum(count_images(sequence.tokens) for sequence in plan.batch.sequences),
        )

    def __add__(self, other: "PaddingStats") -> "PaddingStats":
        return PaddingStats(*(a + b for a, b in zip(vars(self).values(), vars(other).values())))

    @property
    def work_per_token(self) -> float:
        return work_per_distinct_token(self.computed, self.repeated, self.distinct)

    def metrics(self) -> dict[str, float]:
        planned = self.real - self.skipped
        return {
            "padding/real_tokens": self.real,
            "padding/distinct_tokens": self.distinct,
            "padding/computed_tokens": self.computed,
            "padding/repeated_tokens": self.repeated,
            "padding/pad_tokens": self.pad,
            "padding/shared_tokens": planned - (self.computed - self.pad),
            "padding/skipped_tokens": self.skipped,
            "padding/global_tokens": self.computed_by_global,
            "padding/ratio": self.pad / max(self.computed, 1),
            "padding/global_ratio": (self.computed_by_global - planned) / max(self.computed_by_global, 1),
            "padding/imbalance": self.busiest_rank / self.mean_rank if self.mean_rank else 1.0,
        }


def work_per_distinct_token(computed: float, repeated: float, distinct: float) -> float:
    """Return an update's compute divided by the minimum: each token once, with all prefixes shared.

    `computed` tokens ran forward and backward, and `repeated` tokens ran in extra forward-only passes. The
    best possible is 1.
    """
    return (computed + FORWARD_COST * repeated) / distinct if distinct else 1.0


def _count_computed(plan: Plan) -> int:
    return sum(pass_.microbatch.num_tokens for passes in plan.passes for pass_ in passes if pass_.backward)


def _count_computed_by_global(plan: Plan) -> int:
    if plan.planner.ranks == 1:  # there are no dummy microbatches, so the count needs no plan
        return len(plan.seq_ids) * plan.batch.longest
    return _count_computed(plan.planner.with_layout("global").plan(plan.batch, plan.rows))
