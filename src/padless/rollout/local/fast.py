"""The fast decoder: a shared prefill, one preallocated cache, and waiting rows in finished rows' places."""

from collections import deque
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from padless.batch import Batch, Sequence
from padless.layout.plan import Planner
from padless.layout.rows import Layout
from padless.model.attention import NAME, AttentionLayer, Options
from padless.model.scorers import Policy
from padless.rollout.local.cache import DecodeAttention, Extent, Layer
from padless.rollout.local.decoder import Row, close_gaps
from padless.rollout.local.graphs import Recorder, Step, extent_to_replay

MOST_ROWS = 1024  # bounds the [rows, vocabulary] logits
MOST_HEADS = 2**15 - 1  # over all rows: FlashAttention's launch grid holds two segments for each
PREFILL_TOKENS = 8192
GPU_BURST = 16


class FastDecoder:
    """A prompt's last token is not prefilled: it is the first input of each of its rows.

    With `record`, a step's shapes are padded so that they change seldom, and each is recorded and replayed.
    """

    def __init__(
        self,
        policy: Policy,
        work: list[Row],
        max_new_tokens: int,
        budget: float,  # bytes
        shapes: list[AttentionLayer],
        flash: bool = False,
        record: Recorder | None = None,
    ) -> None:
        self.policy, self.rows = policy, list[Row]()
        like = policy.model.get_input_embeddings().weight
        self.burst = GPU_BURST if like.is_cuda else 1
        self._device, self._flash, self._record = like.device, flash, record

        samples = 1 + max(row.sample for row in work)
        longest = max(len(row.prompt) for row in work)
        per_token = sum(shape.heads * (shape.key_dim + shape.value_dim) for shape in shapes) * like.itemsize
        # Twice the prompts that full groups need, because a group's last rows keep its prompt's slot.
        prompts_per_row = min(1, 2 / samples)
        fitting = int(budget / per_token / (max_new_tokens + longest * prompts_per_row))
        rows = max(1, min(fitting, len(work), MOST_ROWS, MOST_HEADS // max(shape.heads for shape in shapes)))
        slots = min(len({row.group for row in work}), max(1, int(rows * prompts_per_row)))
        # Under `record`, sample 0 is left to the rows that only pad a shape.
        self._whole = self._in_use = Extent(rows, max_new_tokens, slots, longest, samples + bool(record))
        self._layers = [Layer.empty(shape, self._whole, like) for shape in shapes]

        self._prompts: list[Row] = []  # a row of each slot's group
        self._next_group: int | None = None
        self._seats = torch.empty(0)
        self._filled_at_age_0 = 0  # of the oldest row: each token of it adds one for every row
        self._recorded: Extent | None = None
        self._replay: Step | None = None

    def admit(self, waiting: deque[Row]) -> None:
        # A prefill is a pass of its own, so wait until it is worth one.
        if not waiting or self._whole.rows - len(self.rows) < min(len(waiting), self._whole.rows / 4):
            return
        first, cached = len(self._prompts), {row.group for row in self._prompts}
        while waiting and len(self.rows) < self._whole.rows:
            if waiting[0].group not in cached:
                if len(self._prompts) == self._whole.slots:
                    break
                cached.add(waiting[0].group)
                self._prompts.append(waiting[0])
            self.rows.append(waiting.popleft())
        self._next_group = waiting[0].group if waiting else None
        self._prefill([slot for slot in range(first, len(cached)) if len(self._prompts[slot].prompt) > 1])
        self._seat()

    def keep(self, places: list[int]) -> None:
        own = [states for layer in self._layers for states in (layer.keys, layer.values)]
        self._move(own, places, [len(row.ids) for row in self.rows])
        self.rows = [self.rows[place] for place in places]

        wanted = {self._next_group, *(row.group for row in self.rows)}
        slots = close_gaps([row.group in wanted for row in self._prompts])
        prompts = [states for layer in self._layers for states in (layer.prompt_keys, layer.prompt_values)]
        self._move(prompts, slots, [len(row.prompt) for row in self._prompts])
        self._prompts = [self._prompts[slot] for slot in slots]
        if self.rows:
            self._seat()

    def logits(self, tokens: Tensor, ages: Tensor, oldest: int) -> Tensor:
        state = torch.cat([self._seats, tokens[None], ages[None]])  # [5, n]
        needed = self._in_use._replace(own=oldest + 1)
        if not self._record:
            return self._step(needed, state)
        filled = None if self._flash else self._filled_at_age_0 + needed.rows * oldest
        extent = extent_to_replay(self._recorded, needed, self._whole, filled)
        state = F.pad(state, (0, extent.rows - needed.rows))
        if not self._replay or extent != self._recorded:
            self._recorded, self._replay = extent, None  # which frees the graph before another is made
            self._replay = self._record(partial(self._step, extent), state)
        return self._replay(state)[: needed.rows]

    def _step(self, extent: Extent, state: Tensor) -> Tensor:
        seats, tokens, ages = state[:3], state[3], state[4]
        attend = DecodeAttention(self._layers, seats, ages, extent, self._flash)
        arguments = self.policy.arguments(tokens[:, None], (seats[2] + ages)[:, None], attend)
        return self.policy.logits(arguments, torch.arange(len(tokens), device=self._device))

    def _seat(self) -> None:
        slot_of = {row.group: slot for slot, row in enumerate(self._prompts)}
        seats = np.array(
            [(slot_of[row.group], row.sample + bool(self._record), len(row.prompt) - 1) for row in self.rows]
        )
        self._seats = torch.from_numpy(seats.T).to(self._device)
        slots, samples, longest = (seats.max(0) + 1).tolist()
        self._in_use = Extent(len(self.rows), 0, slots, longest, samples)
        ages = [len(row.ids) for row in self.rows]
        prompts = sum({row.group: len(row.prompt) - 1 for row in self.rows}.values())
        self._filled_at_age_0 = prompts + sum(ages) + len(ages) * (1 - max(ages))

    def _move(self, tensors: list[Tensor], places: list[int], lengths: list[int]) -> None:
        if moves := [(new, old) for new, old in enumerate(places) if new != old]:
            new, old = torch.tensor(moves, device=self._device).T
            used = max(lengths[place] for _, place in moves)
            for states in tensors:
                states[new, :, :used] = states[old, :, :used]

    def _prefill(self, slots: list[int]) -> None:
        prompts = [self._prompts[slot].prompt[:-1] for slot in slots]
        batch = Batch.of([Sequence(prompt, len(prompt))] for prompt in prompts)
        for members in Planner("shared_prefix", PREFILL_TOKENS).plan(batch).microbatches[0]:
            self._prefill_together(batch.select(members), [slots[i] for i in members])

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
