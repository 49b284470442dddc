"""The `padding/*` figures, of real and dry runs alike."""

from dataclasses import dataclass

from padless.layout.plan import DENSE_LAYOUTS, Plan


@dataclass(frozen=True)
class Padding:
    """Counts that add up over updates: computed - pad + shared + skipped = real."""

    real: int = 0
    computed: int = 0
    pad: int = 0
    skipped: int = 0
    computed_by_global: int = 0
    busiest_rank: float = 0.0
    mean_rank: float = 0.0

    @classmethod
    def of(cls, plan: Plan) -> "Padding":
        planned = sum(plan.lengths[number] for number in plan.numbers)
        computed = _positions(plan)
        dummies = sum(plan.positions(each) for share in plan.microbatches for each in share if not each)
        loads = [sum(map(plan.cost, share)) for share in plan.microbatches]
        return cls(
            real=sum(plan.lengths),
            computed=computed,
            pad=computed - planned if plan.planner.layout in DENSE_LAYOUTS else dummies,
            skipped=sum(plan.lengths) - planned,
            computed_by_global=_positions_under_global(plan),
            busiest_rank=max(loads),
            mean_rank=sum(loads) / len(loads),
        )

    def __add__(self, other: "Padding") -> "Padding":
        return Padding(*(a + b for a, b in zip(vars(self).values(), vars(other).values())))

    def metrics(self) -> dict[str, float]:
        planned = self.real - self.skipped
        return {
            "padding/real_tokens": self.real,
            "padding/computed_tokens": self.computed,
            "padding/pad_tokens": self.pad,
            "padding/shared_tokens": planned - (self.computed - self.pad),
            "padding/skipped_tokens": self.skipped,
            "padding/global_tokens": self.computed_by_global,
            "padding/ratio": self.pad / max(self.computed, 1),
            "padding/global_ratio": (self.computed_by_global - planned) / max(self.computed_by_global, 1),
            "padding/imbalance": self.busiest_rank / self.mean_rank if self.mean_rank else 1.0,
        }


def _positions(plan: Plan) -> int:
    return sum(plan.positions(each) for share in plan.microbatches for each in share)


def _positions_under_global(plan: Plan) -> int:
    if plan.planner.ranks == 1:  # no dummies, so the cut does not matter
        return len(plan.numbers) * plan.batch.longest
    return _positions(plan.planner.with_layout("global").plan(plan.batch, plan.rows))
