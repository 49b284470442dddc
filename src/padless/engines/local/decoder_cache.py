"""Decides how much memory generation gets, and whether it keeps that memory between rollouts."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from padless.engines.interface import Workload
from padless.engines.local.decoder import Decoder, PlainDecoder
from padless.engines.local.fast_decoder import FastDecoder
from padless.engines.local.select_decoder import DecoderChoice
from padless.model.fsdp import ParallelModel
from padless.model.heads import Policy
from padless.parallel.device import free_gpu_memory, lap_peak_memory

CPU_CACHE_GIB = 2  # without `rollout.cache_gib`
WORKING_BYTES = 6 * 2**30  # what the KV cache leaves free on a GPU, for a prefill pass, logits and graphs
CACHE_SHARES = 1.0, 0.75, 0.5, 0.25  # of the rest that the KV cache takes: the next after each out-of-memory
SAFE_SHARE = 0.8  # of the GPU's memory: later updates may be larger than those so far, and fragment it


class DecoderCache:
    """Builds the `Decoder` of each rollout, or reuses the previous one with its CUDA graphs.

    A CUDA graph records the addresses of the KV cache and of the weights, so those must stay allocated for it
    to be reused. Under FSDP that includes the gathered weights. They stay only if they fit in GPU memory on
    top of the peak that training needs.
    """

    def __init__(self, weights: ParallelModel[Policy]) -> None:
        self._weights, self._device = weights, weights.ranks.device
        self.decoder: Decoder | None = None
        self._built_for: object = None
        self._addresses: list[int] = []  # of the weights that the decoder was built on
        self._gathered: dict[str, Tensor] = {}  # FSDP's unsharded weights, while a decoder is kept
        self._kept_bytes = self._training_bytes = self._num_shrinks = 0
        self._first_refresh_count: int | None = None

    @contextmanager
    def rollout(self) -> Iterator[Policy]:
        """Provide the unsharded policy for one rollout. All ranks must call it."""
        if self._device.type == "cuda":
            self._training_bytes = max(self._training_bytes, lap_peak_memory(self._device) - self._kept_bytes)
            if not self.decoder:
                # Or copies of the weights would split torch's cached memory, which then cannot be given back.
                torch.cuda.empty_cache()
        keeps = False
        try:
            with self._weights.for_generation(self._gathered) as policy:
                yield policy
                keeps = self._keep(policy)
            if not self._weights.sharded:  # experts with merged adapters were a copy for this rollout alone
                keeps = keeps and _addresses(policy) == self._addresses
        finally:
            if not keeps:
                self._gathered, self._kept_bytes = {}, 0
                self.free()
            if self._device.type == "cuda":
                lap_peak_memory(self._device)

    def prepare(
        self, choice: DecoderChoice, policy: Policy, workload: Workload, cache_gib: float | None
    ) -> None:
        """Make `self.decoder` ready for a rollout. One that was kept is reused, if it suits the rollout."""
        built_for, addresses = (choice, cache_gib), _addresses(policy)
        is_large_enough = isinstance(self.decoder, FastDecoder) and all(
            needed <= given for needed, given in zip(workload, self.decoder.workload)
        )
        if not (is_large_enough and built_for == self._built_for and addresses == self._addresses):
            self.free()
            self.decoder = choice.make(policy, workload, self._budget(cache_gib))
            self._built_for, self._addresses = built_for, addresses

    def shrink(self) -> bool:
        """Give later KV caches less of the GPU's free memory. Return whether that is possible.

        It is not if they already get the least, or with a `PlainDecoder`, whose cache has no budget.
        """
        if self._num_shrinks + 1 == len(CACHE_SHARES) or isinstance(self.decoder, PlainDecoder):
            return False
        self._num_shrinks += 1
        return True

    def free(self) -> None:
        """Drop the decoder, and give torch's cached GPU memory back to the driver."""
        self.decoder = None
        if self._device.type == "cuda":
            # A long-lived tensor in the KV cache's allocation would keep all of it from the next KV cache.
            torch.cuda.empty_cache()

    def _budget(self, cache_gib: float | None) -> float:
        """Return the bytes for a new decoder's KV cache and recurrent states."""
        if cache_gib or self._device.type == "cpu":
            return (cache_gib or CPU_CACHE_GIB) * 2**30
        free, _ = torch.cuda.mem_get_info(self._device)
        return max(free - WORKING_BYTES, free / 2) * CACHE_SHARES[self._num_shrinks]

    def _keep(self, policy: Policy) -> bool:
        """Keep the decoder for the next rollout if it has CUDA graphs and fits. Return whether it is kept."""
        decoder, weights = self.decoder, self._weights
        if not (isinstance(decoder, FastDecoder) and decoder.graphs and self._device.type == "cuda"):
            return False
        if self._first_refresh_count is None:
            self._first_refresh_count = weights.refresh_count
        if weights.masters and weights.refresh_count == self._first_refresh_count:
            return False  # no update has shown yet how much memory training needs
        self._gathered = dict(policy.named_parameters()) if weights.sharded else {}
        self._kept_bytes = decoder.nbytes + sum(weight.nbytes for weight in self._gathered.values())
        # This leaves out what other processes have taken.
        usable = free_gpu_memory(self._device) + torch.cuda.memory_allocated(self._device)
        decoder.reset()
        return self._training_bytes + self._kept_bytes + decoder.graph_bytes <= SAFE_SHARE * usable


def _addresses(policy: Policy) -> list[int]:
    return [tensor.data_ptr() for tensor in (*policy.parameters(), *policy.buffers())]
