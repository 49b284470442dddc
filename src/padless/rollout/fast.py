"""The fast decoder: a shared prefill, one preallocated cache, and waiting rows in finished rows' places."""

from collections import deque
from functools import partial

import numpy as np
import torch
from torch import Tensor

from padless.batch import Batch, Sequence
from padless.layout.plan import Planner
from padless.layout.rows import Layout
from padless.model.attention import NAME, Options
from padless.model.scorers import Policy
from padless.rollout.cache import DecodeAttention, Layer, LayerShape
from padless.rollout.decoder import Row
from padless.rollout.graphs import Graphs

MOST_ROWS = 1024  # bounds the [rows, vocabulary] logits
PREFILL_TOKENS = 8192


def layer_shapes(policy: Policy, device: torch.device) -> list[LayerShape]:
    """What each attention call needs cached, seen by running one token."""
    shapes = []

    def note(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        shapes.append(LayerShape(key.shape[1], key.shape[-1], value.shape[-1]))
        return query.new_zeros(1, 1, query.shape[1], value.shape[-1])

    zero = torch.zeros(1, 1, dtype=torch.long, device=device)
    policy.model.base_model(**policy.arguments(zero, zero, note))
    return shapes


class FastDecoder:
    """A prompt's last token is not prefilled: it is the first input of each of its rows.

    With `static`, shapes change only when the rows halve and tokens are looked at in bursts, which is what
    a CUDA graph needs.
    """

    def __init__(
        self,
        policy: Policy,
        shapes: list[LayerShape],
        work: list[Row],
        max_new_tokens: int,
        budget: float,  # bytes
        static: bool,
    ) -> None:
        self.policy, self.rows = policy, list[Row]()
        self.burst = 16 if static else 1
        like = policy.model.get_input_embeddings().weight
        self._device = like.device
        self._graphs = Graphs() if static else None

        samples = 1 + max(row.sample for row in work)
        longest = max(len(row.prompt) for row in work)
        per_token = sum(shape.heads * (shape.key_dim + shape.value_dim) for shape in shapes) * like.itemsize
        # Twice the prompts that full groups need, because a group's last rows keep its prompt's slot.
        prompts_per_row = min(1, 2 / samples)
        fitting = int(budget / per_token / (max_new_tokens + longest * prompts_per_row))
        self._capacity = max(1, min(fitting, len(work), MOST_ROWS))
        slots = min(len({row.group for row in work}), max(1, int(self._capacity * prompts_per_row)))
        self._free_slots = list(reversed(range(slots)))
        self._slot_of: dict[int, int] = {}
        self._spare_slot = slots  # where the rows that only fill a static shape sit
        self._extent = (slots + static, samples, longest, max_new_tokens)
        sizes = (slots + static, longest), (self._capacity, max_new_tokens)
        self._layers = [Layer.empty(shape, *sizes, like) for shape in shapes]
        self._seats = torch.empty(0)

    def admit(self, waiting: deque[Row]) -> None:
        # A prefill is a pass of its own, so wait until it is worth one.
        if not waiting or self._capacity - len(self.rows) < min(len(waiting), self._capacity / 4):
            return
        in_use = {row.group for row in (*self.rows, waiting[0])}
        self._free_slots += [self._slot_of.pop(group) for group in set(self._slot_of) - in_use]
        fresh = []
        while waiting and len(self.rows) < self._capacity:
            if waiting[0].group not in self._slot_of:
                if not self._free_slots:
                    break
                self._slot_of[waiting[0].group] = self._free_slots.pop()
                fresh.append(waiting[0])
            self.rows.append(waiting.popleft())
        self._prefill([row for row in fresh if len(row.prompt) > 1])
        self._seat()

    def keep(self, places: list[int]) -> None:
        if moves := [(new, old) for new, old in enumerate(places) if new != old]:
            new, old = torch.tensor(moves, device=self._device).T
            used = max(len(self.rows[place].ids) for _, place in moves)
            for layer in self._layers:
                for states in (layer.keys, layer.values):
                    states[new, :, :used] = states[old, :, :used]
        self.rows = [self.rows[place] for place in places]
        if self.rows:
            self._seat()

    def logits(self, tokens: Tensor, ages: Tensor, oldest: int) -> Tensor:
        state = torch.cat([self._seats, tokens[None], ages[None]])  # [5, n]
        if not self._graphs:
            return self._step((*self._extent[:3], oldest + 1), state)
        size = min(self._capacity, 1 << (len(tokens) - 1).bit_length())
        filler = state.new_zeros(5, size - len(tokens))
        filler[0] = self._spare_slot
        return self._graphs(partial(self._step, self._extent), torch.cat([state, filler], 1))[: len(tokens)]

    def _step(self, extent: tuple[int, int, int, int], state: Tensor) -> Tensor:
        seats, tokens, ages = state[:3], state[3], state[4]
        attend = DecodeAttention(self._layers, seats, ages, extent)
        arguments = self.policy.arguments(tokens[:, None], (seats[2] + ages)[:, None], attend)
        return self.policy.logits(arguments, torch.arange(len(tokens), device=self._device))

    def _seat(self) -> None:
        seats = np.array([(self._slot_of[row.group], row.sample, len(row.prompt) - 1) for row in self.rows])
        self._seats = torch.from_numpy(seats.T).to(self._device)
        if not self._graphs:
            slots, samples, longest = (seats.max(0) + 1).tolist()
            self._extent = (slots, samples, longest, self._extent[3])

    def _prefill(self, rows: list[Row]) -> None:
        batch = Batch.of([Sequence(row.prompt[:-1], len(row.prompt) - 1)] for row in rows)
        for members in Planner("shared_prefix", PREFILL_TOKENS).plan(batch).microbatches[0]:
            self._prefill_together(batch.select(members), [self._slot_of[rows[i].group] for i in members])

    def _prefill_together(self, batch: Batch, slots: list[int]) -> None:
        inputs = Layout("shared_prefix")(batch).to(self._device)
        paths = [segment.path for segment in inputs.segments or ()]
        source = torch.from_numpy(np.concatenate(paths)).to(self._device)
        slot = torch.from_numpy(np.repeat(slots, [len(path) for path in paths])).to(self._device)
        place = inputs.position_ids[0, source]
        arguments = self.policy.arguments_for(inputs)
        attend, layers = arguments[NAME], iter(self._layers)

        def storing(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
            layer = next(layers)
            layer.prompt_keys[slot, :, place] = key[0].transpose(0, 1)[source]
            layer.prompt_values[slot, :, place] = value[0].transpose(0, 1)[source]
            return attend(query, key, value, options)

        self.policy.hidden(arguments | {NAME: storing}, source[:0])  # no output is wanted
