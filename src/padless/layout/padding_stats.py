"""The `padding/*` figures, of real and dry runs alike."""

from dataclasses import dataclass

from padless.layout.limits import FORWARD_COST
from padless.layout.microbatch import count_new_tokens
from padless.layout.plan import Plan
from padless.layout.trie import PrefixTrie


@dataclass(frozen=True)
class PaddingStats:
    """Counts that add up over updates: computed - pad + shared + skipped = real."""

    real: int = 0
    distinct: int = 0  # the size of the trie, which is the least that `computed` can be
    computed: int = 0  # positions that ran backward
    repeated: int = 0  # and their other forward passes
    pad: int = 0
    skipped: int = 0
    computed_by_global: int = 0
    busiest_rank: float = 0.0
    mean_rank: float = 0.0

    @classmethod
    def from_plan(cls, plan: Plan, counts_routing: bool = False) -> "PaddingStats":
        """With `counts_routing`, an update of several passes starts with a forward pass over everything."""
        planner, lengths = plan.planner, [len(sequence.tokens) for sequence in plan.batch.sequences]
        planned, computed = sum(lengths[number] for number in plan.seq_ids), _computed(plan)
        passes = [each for share in plan.passes for each in share if each.microbatch.slices]
        if counts_routing and not plan.is_one_pass:
            passes += [each for share in plan.scoring for each in share if each.microbatch.slices]
        loads = [
            sum(
                planner.cost(each.microbatch.spans) * (1 if each.backward else FORWARD_COST) for each in share
            )
            for share in plan.passes
        ]
        return cls(
            real=sum(lengths),
            distinct=planned
            - sum(common for _, common in PrefixTrie.for_batch(plan.batch).walk(plan.seq_ids, least=0)),
            computed=computed,
            repeated=sum(each.microbatch.num_tokens for each in passes if not each.backward),
            pad=computed - sum(count_new_tokens(each.microbatch.slices) for each in passes if each.backward),
            skipped=sum(lengths) - planned,
            computed_by_global=_computed_by_global(plan),
            busiest_rank=max(loads),
            mean_rank=sum(loads) / len(loads),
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
    """The distance from the limit, which is 1."""
    return (computed + FORWARD_COST * repeated) / distinct if distinct else 1.0


def _computed(plan: Plan) -> int:
    return sum(each.microbatch.num_tokens for share in plan.passes for each in share if each.backward)


def _computed_by_global(plan: Plan) -> int:
    if plan.planner.ranks == 1:  # no dummies, so the cut does not matter
        return len(plan.seq_ids) * plan.batch.longest
    return _computed(plan.planner.with_layout("global").plan(plan.batch, plan.rows))
