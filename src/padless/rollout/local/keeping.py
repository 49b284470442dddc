"""Keeps a decoder's CUDA graphs, and the cache that they read, from one rollout to the next."""

import torch

from padless.machine import free_gpu_memory
from padless.model.scorers import Policy
from padless.rollout.engine import Load
from padless.rollout.local.decoder import Decoder
from padless.rollout.local.fast import FastDecoder

SAFE_SHARE = 0.8  # of the GPU's memory. Later updates may be larger than those so far, and leave gaps


class Keeper:
    """Holds a decoder only where it fits on top of the most memory that the run had used before it.

    That peak says nothing until an update has run, so nothing is held until the weights have changed.
    """

    def __init__(self) -> None:
        self._decoder: FastDecoder | None = None
        self._made_for: object = None
        self._peak = 0
        self._first_weights: float | None = None
        self._updated = False

    def take(self, policy: Policy, load: Load, settings: object) -> FastDecoder | None:
        """The decoder that was kept, if it serves. Otherwise its memory is free on return."""
        decoder, self._decoder = self._decoder, None
        weight = policy.model.get_input_embeddings().weight
        if not weight.is_cuda:
            return None
        made_for = settings, [tensor.data_ptr() for tensor in (*policy.parameters(), *policy.buffers())]
        fits = decoder and all(needed <= given for needed, given in zip(load, decoder.load))
        if fits and made_for == self._made_for:
            return decoder
        self._made_for, self._peak = made_for, torch.cuda.max_memory_allocated(weight.device)
        return None

    def offer(self, decoder: Decoder | None) -> None:
        if not (isinstance(decoder, FastDecoder) and decoder.graphs):
            return
        if (device := decoder.cache.device).type != "cuda" or not self._was_updated(decoder.policy):
            return
        ours = free_gpu_memory(device) + torch.cuda.memory_allocated(device)  # not other processes'
        expected = self._peak + decoder.nbytes + decoder.graphs.nbytes
        if max(expected, torch.cuda.max_memory_allocated(device)) <= SAFE_SHARE * ours:
            decoder.forget()
            self._decoder = decoder

    def _was_updated(self, policy: Policy) -> bool:
        if not self._updated and (trained := [p.detach() for p in policy.parameters() if p.requires_grad]):
            weights = float(
                torch.stack([weight.sum(dtype=torch.float32) for weight in trained]).double().sum()
            )
            self._updated = self._first_weights not in (None, weights)
            self._first_weights = weights
        return self._updated
