"""Selects a run's kernels and its padding or packing layout at start-up.

An optimisation (a "fast path") is used only if it reproduces a reference result on this model and device.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch.nn import attention as torch_attention

from padless.errors import UserError
from padless.kernels.attention import Unsupported, failure_reason
from padless.kernels.fused_head import FusedHead
from padless.kernels.kernel_checks import check_attention, check_head
from padless.kernels.recurrent.checks import check_recurrences, missing_package
from padless.kernels.recurrent.interception import FAST_KERNELS, PLAIN_TORCH
from padless.kernels.segment_attention import CPU_FLASH, PORTABLE, VARLEN
from padless.layout.inputs import Layout
from padless.layout.microbatch import DENSE_LAYOUTS
from padless.model.limits import bidirectional_layers, depends_on_row_position
from padless.model.lora.nf4 import Nf4Weight, nf4_layers
from padless.model.self_check import Probe
from padless.parallel.ranks import Ranks

# The names by which a run's messages refer to optimisations that failed their start-up check.
PACKING, CHUNKED_HEAD, SEQUENCE_SPLITTING = "packing", "chunked head", "cutting a sequence across passes"
KERNEL_PACKAGES = "a package of recurrent kernels"
NF4_KERNEL = "bitsandbytes' NF4 kernel"
IMAGES = "images"


class FlashVersion(NamedTuple):
    """A FlashAttention package that torch can use in place of its built-in version 2."""

    name: str
    module: str
    capabilities: tuple[int, ...]  # the major CUDA compute capabilities that torch allows it on


NEWER_FLASH = {  # by torch's name, the most mature first
    "FA3": FlashVersion("FlashAttention 3", "flash_attn_interface", (9,)),
    "FA4": FlashVersion("FlashAttention 4", "flash_attn.cute", (9, 10)),
}


class FastPathChecks:
    """Checks optimised kernels and layouts on all ranks, and records why each rejected one failed."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.refused: dict[str, str] = {}  # by the path's name, the reason

    def passes(self, path: str, check: Callable[..., object], *args: Any) -> bool:
        """Return whether `check(*args)` succeeds on every rank. All ranks must call it.

        If it does not, the reason is recorded under `path`, the name of the optimisation being checked.
        """
        reasons = [reason for reason in self.ranks.gather(failure_reason(check, *args)) if reason]
        if reasons:
            self.refused[path] = reasons[0]
        return not reasons


def select_nf4_kernel(model: Any, checks: FastPathChecks, dtype: torch.dtype) -> None:
    """Make a model's NF4 layers dequantise with bitsandbytes' kernel, if it gives correct weights.

    Otherwise plain torch dequantises the same weights.
    """
    layers = nf4_layers(model).values()
    matrices = [layer.nf4 for layer in layers]
    if layers and checks.passes(NF4_KERNEL, check_nf4_kernel, matrices, checks.ranks.device, dtype):
        for layer in layers:
            layer.nf4 = replace(layer.nf4, use_kernel=True)


def check_nf4_kernel(matrices: Iterable[Nf4Weight], device: torch.device, dtype: torch.dtype) -> None:
    """Check bitsandbytes' NF4 dequantisation against plain torch, on one matrix of each shape.

    It checks fp32 as well as `dtype`, because the model is also tested in fp32 at start-up.
    """
    for nf4 in {(matrix.shape, matrix.block): matrix for matrix in matrices}.values():
        nf4 = replace(nf4, factors=(), use_kernel=False)
        expected, kernel = nf4.dequantize(torch.float32), replace(nf4.to(device, dtype), use_kernel=True)
        for out_dtype in {torch.float32, dtype}:
            actual = kernel.dequantize(out_dtype).cpu().float()
            if not torch.allclose(actual, expected, rtol=2 * torch.finfo(out_dtype).eps, atol=0):
                raise Unsupported("the kernel's dequantised weights differ from plain torch's")


def select_kernels(probe: Probe, checks: FastPathChecks, dtype: torch.dtype) -> None:
    """Select the LM head, attention and recurrent kernels of `probe.policy`.

    Each fast implementation is used only if it reproduces a reference result. `probe` holds the model and
    some test sequences.
    """
    policy, device = probe.policy, probe.device
    head = FusedHead.from_config(policy.model.config.get_text_config())
    suits_model = checks.passes(CHUNKED_HEAD, probe.check_head, head)
    if suits_model and checks.passes(CHUNKED_HEAD, check_head, head, device, dtype):
        policy.head = head

    if checks.passes(PACKING, probe.check_packing):
        fast = VARLEN if device.type == "cuda" else CPU_FLASH
        if checks.passes(fast, _check_fast_attention, fast, probe, dtype):
            policy.attention = fast
        else:
            checks.passes(PACKING, _check_attention, PORTABLE, probe, dtype)
        if probe.recurrent_layers:
            _select_recurrent_kernels(probe, checks, dtype)


def select_flash_version(probe: Probe, checks: FastPathChecks, dtype: torch.dtype) -> None:
    """Activate FlashAttention 3 or 4, if one is installed and gives correct results on test inputs.

    This affects the entire process, so call it only for the policy, after `select_kernels`.
    """

    def check(key: str) -> None:
        torch_attention.activate_flash_attention_impl(key)
        _check_attention(VARLEN, probe, dtype)

    if probe.policy.attention != VARLEN:
        return
    major, _ = torch.cuda.get_device_capability(probe.device)
    for key, flash in NEWER_FLASH.items():
        is_offered = all(checks.ranks.gather(major in flash.capabilities and _is_installed(flash.module)))
        if is_offered and checks.passes(flash.name, check, key):
            return
        use_built_in_flash()


def use_built_in_flash() -> None:
    """Switch the process back to torch's built-in FlashAttention 2."""
    if torch_attention.current_flash_attention_impl():
        torch_attention.restore_flash_attention_impl()


def _is_installed(module: str) -> bool:
    """Return whether a module exists, without importing its package, which a torch upgrade can break."""
    package, _, inner = module.partition(".")
    spec = find_spec(package)
    return bool(spec and (not inner or PathFinder.find_spec(inner, spec.submodule_search_locations or [])))


def _select_recurrent_kernels(probe: Probe, checks: FastPathChecks, dtype: torch.dtype) -> None:
    check = partial(
        check_recurrences, layers=probe.recurrent_layers.values(), device=probe.device, dtype=dtype
    )
    if not (
        checks.passes(KERNEL_PACKAGES, _require_packages, probe, dtype)
        and checks.passes(FAST_KERNELS, check, FAST_KERNELS)
    ):
        probe.policy.recurrence = PLAIN_TORCH
        checks.passes(PACKING, check, PLAIN_TORCH)


def _require_packages(probe: Probe, dtype: torch.dtype) -> None:
    if probe.device.type != "cuda":
        return
    if dtype != torch.bfloat16:
        raise Unsupported("it needs bf16")
    if package := missing_package(probe.recurrent_layers.values()):
        raise Unsupported(f"{package} is not installed, and plain torch is much slower")


def _check_fast_attention(kernel: str, probe: Probe, dtype: torch.dtype) -> None:
    if kernel == VARLEN and dtype != torch.bfloat16:
        raise Unsupported("it needs bf16")
    _check_attention(kernel, probe, dtype)


def _check_attention(kernel: str, probe: Probe, dtype: torch.dtype) -> None:
    check_attention(kernel, probe.layers, probe.device, dtype)
    if probe.requires_images:
        _check_image_attention(kernel, probe, dtype)


def _check_image_attention(kernel: str, probe: Probe, dtype: torch.dtype) -> None:
    """Check a kernel's attention both ways inside an image, if the model has any."""
    if bidirectional_layers(probe.policy.model.config):
        check_attention(kernel, probe.layers, probe.device, dtype, True)


def select_layout(
    probe: Probe, checks: FastPathChecks, wanted: str, pad_id: int
) -> tuple[Layout, str | None]:
    """Return the padding or packing layout to use, and why a faster one was rejected, if one was.

    `wanted` is the run's `padding` setting. Raises `UserError` if that layout changes the model's log-probs
    on the test sequences in `probe`. Call `select_kernels` first.
    """
    config, reason = probe.policy.model.config, None
    if wanted not in DENSE_LAYOUTS:
        reason = checks.refused.get(PACKING)
        candidates = ["shared_prefix", "packed"] if wanted == "auto" else [wanted]
        if not reason:
            for name in candidates:
                layout = Layout(name, pad_id)
                if checks.passes(name, probe.check_layout, layout):
                    return layout, reason
                reason = checks.refused[name]
        if wanted != "auto":
            raise UserError(f"padding={wanted} is wrong for this model: {reason}. Use padding=auto.")
        wanted = "per_microbatch"

    # Left padding is tried first. Right padding is the fallback, since a causal model never attends to later
    # pads, even if it ignores its attention mask.
    sides = ["right"] if depends_on_row_position(config) else ["left", "right"]
    for side in sides:
        path, layout = f"{side} padding", Layout(wanted, pad_id, pad_left=side == "left")
        if checks.passes(path, probe.check_layout, layout):
            return layout, reason
    if probe.requires_images:
        raise UserError(
            f"padless cannot train this {config.model_type} model on images, even in padded rows: "
            f"{checks.refused[path]}."
        )
    raise UserError(
        f"padless cannot train this {config.model_type} model, because batching changes its outputs even "
        f"with padding, an attention mask and position ids: {checks.refused[path]}."
    )


def can_split_sequences(probe: Probe, checks: FastPathChecks, layout: Layout) -> bool:
    """Return whether a sequence can be split over microbatches by caching its earlier keys and values."""
    is_packed = layout.name not in DENSE_LAYOUTS
    return is_packed and checks.passes(SEQUENCE_SPLITTING, probe.check_splitting, layout)


def check_optional_images(
    probe: Probe, checks: FastPathChecks, layout: Layout, splits_sequences: bool, dtype: torch.dtype
) -> None:
    """Check that the kernels and the layout which were selected for text are right for images too."""
    if PACKING not in checks.refused:  # generation's prefill is packed under any layout
        _check_image_attention(probe.policy.attention, probe, dtype)
    try:
        probe.check_images(layout)
        if splits_sequences:
            probe.check_images(layout, split=True)
    except Unsupported as error:
        hint = "" if layout.name in DENSE_LAYOUTS else " when packed (try padding=per_microbatch)"
        raise Unsupported(f"{error}{hint}") from error
