"""A reference model that a recipe moves towards the policy, by a hard copy or as a moving average."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from padless.errors import UserError
from padless.learner import Learner
from padless.model.fsdp import ParallelModel, local_shard
from padless.model.vision.training import TrainedTower


class MovingReference(Learner):
    """A frozen model whose weights `follow` moves towards the policy's. Checkpoints store them.

    It keeps an fp32 copy of each weight that the policy trains, because in bf16 a small move would round to
    nothing. The copy is sharded as the policy is, so a move needs no communication.

    `frozen` is the model that computes the log-probs. Under LoRA it is the policy's own model, into which
    this reference's adapters are swapped while it scores, so that the base weights are held only once.
    `tower` is a copy of the policy's vision tower, if that is trained. It moves too.
    """

    def __init__(
        self, frozen: Learner, policy: ParallelModel[Any], tower: TrainedTower | None = None
    ) -> None:
        features = tower or frozen.image_features
        super().__init__(frozen.weights, frozen.planner, frozen.layout, image_features=features)
        self._policy, self._tower = policy, tower
        self.is_in_step: Callable[[], bool] = lambda: False  # the training loop replaces it
        self.score_caches: list[dict[str, Any]] = []  # of `run.remembered`, which a move outdates

        parameters = dict(self.weights.module.named_parameters())
        self._parameters = {name: parameters[name] for name in policy.masters if name in parameters}
        if self.weights is policy and self._parameters:
            self.scoring = self._swapped_in
        # A separate model that computes in fp32 holds the exact values itself.
        self._needs_refresh = self.weights is not policy and self.weights.dtype != torch.float32
        self.masters: dict[str, Tensor] = {
            name: policy.masters[name].detach().clone()
            if self.weights is policy or self._needs_refresh
            else own
            for name, own in self._parameters.items()
        }
        self._own_masters = list(self.masters.values())  # of `_parameters`
        self.masters |= tower.masters if tower else {}

    @torch.no_grad()
    def follow(self, rate: float = 1.0) -> None:
        """Set `reference = (1 - rate) * reference + rate * policy`. A rate of 1 copies the policy."""
        if not 0 <= rate <= 1:
            raise UserError(f"The rate of reference.follow must be between 0 and 1, not {rate!r}.")
        if not self.is_in_step():
            raise UserError(
                "Call reference.follow inside the loop over run.steps(), and not from an evaluation, so that "
                "a resumed run moves the reference at the same points."
            )
        self.moved_in_step = True
        ours, theirs = _shards(self.masters.values()), _shards(self._policy.masters.values())
        if rate == 1:
            torch._foreach_copy_(ours, theirs)
        else:
            torch._foreach_lerp_(ours, theirs, float(rate))
        self.refresh()
        self.forget_scores()

    @torch.no_grad()
    def refresh(self) -> None:
        """Make the model compute with the current fp32 weights. Call this whenever they have changed."""
        if self._needs_refresh and self._parameters:
            torch._foreach_copy_(_shards(self._parameters.values()), _shards(self._own_masters))
        if self._tower:
            self._tower.refresh()

    def forget_scores(self) -> None:
        for cache in self.score_caches:
            cache.clear()

    @contextmanager
    def _swapped_in(self) -> Iterator[None]:
        with torch.no_grad():
            live = _shards(self._parameters.values())
            kept = [torch.empty_like(shard) for shard in live]
            torch._foreach_copy_(kept, live)
            try:
                torch._foreach_copy_(live, _shards(self._own_masters))
                yield
            finally:
                torch._foreach_copy_(live, kept)


def _shards(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [local_shard(tensor.detach()) for tensor in tensors]
