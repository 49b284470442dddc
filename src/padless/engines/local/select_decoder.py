"""Picks the fastest decoding implementation whose logits match the unmodified transformers model's."""

import gc
import inspect
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.attention import current_flash_attention_impl, varlen

from padless.engines.local.attention_metadata import why_not_flash
from padless.engines.local.checks import (
    capture_without_syncs,
    check_compiled_decoder,
    check_cuda_graphs,
    check_decode_attention,
    check_decode_recurrences,
    check_decoder,
    check_image_decoding,
)
from padless.engines.local.cuda_graphs import capture_graph
from padless.engines.local.decoder import Decoder, PlainDecoder
from padless.engines.local.fast_decoder import FastDecoder
from padless.engines.local.images import PromptImages
from padless.errors import UserError
from padless.kernels.attention import Unsupported
from padless.layout.inputs import Layout
from padless.model.fsdp import ParallelModel
from padless.model.heads import Policy
from padless.model.limits import depends_on_row_position
from padless.model.select_kernels import PACKING, FastPathChecks
from padless.model.self_check import Probe

FAST, FLASH, GRAPHS, COMPILED = "fast decoder", "flash decoding", "CUDA graphs", "compiled decoding"
SPLIT_KV, IMAGE_DECODING = "split-KV kernel", "generating from images"
PROBE_BLOCK_SIZE = 4  # so that the probe's short sequences span several blocks


class DecoderChoice(NamedTuple):
    """The selected decoding implementation: a function that builds it, and names for the start-up summary."""

    name: str
    make: Callable[..., Decoder]  # takes the policy, the workload and the cache's budget in bytes
    kernels: tuple[str, ...] = ()

    def using(self, kernel: str, **option: object) -> "DecoderChoice":
        """Return a copy of this choice that passes the keyword arguments `option` to the decoder it builds.

        `kernel` is the name of the optimisation that they turn on, for the start-up summary.
        """
        return DecoderChoice(self.name, partial(self.make, **option), (*self.kernels, kernel))

    def with_images(self, images: PromptImages) -> "DecoderChoice":
        """Return a copy of this choice whose decoder takes prompts with images."""
        return self._replace(make=partial(self.make, images=images))


def _plain_choice(name: str, cached: bool, padded: bool) -> DecoderChoice:
    return DecoderChoice(name, lambda policy, *_, **images: PlainDecoder(policy, cached, padded, **images))


PLAIN_DECODERS = [
    _plain_choice("plain decoder", cached=True, padded=True),
    _plain_choice("plain decoder, a prompt at a time", cached=True, padded=False),
    _plain_choice("plain decoder, without a cache", cached=False, padded=False),
]


def select_decoder(probe: Probe, checks: FastPathChecks, layout: Layout, dtype: torch.dtype) -> DecoderChoice:
    """Return the fastest decoding implementation that reproduces the model's logits on test sequences.

    The reasons for rejecting faster ones are recorded in `checks`. Call `select_kernels` first, because
    prefill uses the same attention kernel that it selects for training.
    """
    fast = DecoderChoice(
        FAST, partial(FastDecoder, attention_layers=probe.layers, recurrent_layers=probe.recurrent_layers)
    )
    if checks.passes(FAST, _check_fast, probe, checks, fast, dtype):
        _check_possible_images(probe, checks, fast)
        if probe.device.type == "cuda" and checks.passes(FLASH, _check_flash, probe, dtype):
            fast = fast.using(FLASH, flash=True)
            if has_split_kv_kernel() and checks.passes(SPLIT_KV, _check_flash, probe, dtype, True):
                fast = fast.using(SPLIT_KV, split_kv=True)
        return fast

    can_pad = layout.pad_left and not depends_on_row_position(probe.policy.model.config)
    candidates = PLAIN_DECODERS if can_pad else PLAIN_DECODERS[1:]
    for candidate in candidates:
        if checks.passes(candidate.name, check_decoder, probe, candidate.make):
            _check_possible_images(probe, checks, candidate)
            return candidate
    raise UserError(f"Cannot generate with this model: {checks.refused[candidate.name]}.")


def has_split_kv_kernel() -> bool:
    """Return whether FlashAttention 2 is in use, in a version of torch that can give it a block table."""
    takes_block_table = "block_table" in inspect.signature(varlen.varlen_attn).parameters
    return takes_block_table and not current_flash_attention_impl()


def accelerate_decoder(
    decoder: DecoderChoice, probe: Probe, checks: FastPathChecks, weights: ParallelModel[Policy]
) -> DecoderChoice:
    """Return `decoder` with CUDA graphs and a compiled step turned on, if each matches eager decoding.

    The step is compiled only if the policy is. A graph holds tensor addresses, so the checks need the weights
    as they will run: on the GPU, and with any adapters.
    """
    on_gpu, compiles = probe.device.type == "cuda", weights.module.is_compiled
    if decoder.name != FAST or not (on_gpu or compiles):
        return decoder
    with weights.for_generation() as policy, torch.no_grad():
        make = partial(decoder.make, block_size=PROBE_BLOCK_SIZE)
        if on_gpu and checks.passes(GRAPHS, check_cuda_graphs, probe, policy, make):
            decoder = decoder.using(GRAPHS, capture=capture_graph)
            make = partial(make, capture=capture_without_syncs)
        if compiles and checks.passes(COMPILED, check_compiled_decoder, probe, policy, make, weights.dtype):
            decoder = decoder.using(COMPILED, compiled=True)
    # Free any of the checks' CUDA graphs that are in reference cycles. If the garbage collector freed one
    # later, it would break a capture in progress, and take the cuBLAS workspace from newer graphs.
    gc.collect()
    return decoder


def _check_fast(probe: Probe, checks: FastPathChecks, fast: DecoderChoice, dtype: torch.dtype) -> None:
    if reason := checks.refused.get(PACKING):
        raise Unsupported(reason)
    check_decoder(probe, partial(fast.make, block_size=PROBE_BLOCK_SIZE))
    check_decode_attention(False, probe.layers, probe.device, dtype)
    check_decode_recurrences(probe.policy.recurrence, probe.recurrent_layers.values(), probe.device, dtype)


def _check_possible_images(probe: Probe, checks: FastPathChecks, decoder: DecoderChoice) -> None:
    """Make a run whose data has no images refuse an environment's, if its decoder would get them wrong."""
    if not probe.images or probe.requires_images:
        return
    if not checks.passes(IMAGE_DECODING, check_image_decoding, probe, decoder.make):
        probe.images.refuse(f"in the {decoder.name}, {checks.refused[IMAGE_DECODING]}")


def _check_flash(probe: Probe, dtype: torch.dtype, split_kv: bool = False) -> None:
    if dtype != torch.bfloat16:
        raise Unsupported("it needs bf16")
    reasons = [why_not_flash(layer) for layer in probe.layers]
    if all(reasons):
        raise Unsupported(reasons[0] if reasons else "the model has no attention layer")
    check_decode_attention(True, probe.layers, probe.device, dtype, split_kv)
