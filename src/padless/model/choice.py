"""Picks a run's kernels and layout, once, at start-up. A fast path is taken only if it passes its checks."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from padless.errors import UserError, first_line
from padless.layout.microbatch import DENSE_LAYOUTS
from padless.layout.rows import Layout
from padless.model.attention import Unsupported
from padless.model.head import Head
from padless.model.kernel_checks import check_attention, check_head, check_unpacking
from padless.model.limits import counts_row_places
from padless.model.nf4 import quantised_layers
from padless.model.recurrent.checks import check_recurrences, missing_package
from padless.model.recurrent.interception import FAST_KERNELS, PLAIN_TORCH
from padless.model.segment_attention import CPU_FLASH, PORTABLE, VARLEN
from padless.model.selfcheck import Probe
from padless.parallel.ranks import Ranks

PACKING, CHUNKED_HEAD, CUT = "packing", "chunked head", "cutting a sequence across passes"
KERNEL_PACKAGES = "a package of recurrent kernels"
UNPACKING = "bitsandbytes' NF4 kernel"


class Checks:
    """Runs the checks of fast paths. What one rank refuses all refuse, so they never choose apart."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.refused: dict[str, str] = {}  # each path, and why

    def passes(self, path: str, check: Callable[..., object], *arguments: Any) -> bool:
        if reasons := list(filter(None, self.ranks.gather(failure(check, *arguments)))):
            self.refused[path] = reasons[0]
        return not reasons


def failure(check: Callable[..., object], *arguments: Any) -> str | None:
    """Why the check failed, or None."""
    try:
        check(*arguments)
    except torch.OutOfMemoryError:
        raise
    except Unsupported as error:
        return str(error)
    except Exception as error:  # a model that was never meant for this path may fail in any way
        return f"it raised {type(error).__name__}: {first_line(error)}"
    return None


def choose_unpacking(model: Any, checks: Checks, dtype: torch.dtype) -> None:
    """Call it on a model as it was loaded. Without the kernel, plain torch unpacks the same weights."""
    layers = quantised_layers(model).values()
    matrices = [layer.nf4 for layer in layers]
    if layers and checks.passes(UNPACKING, check_unpacking, matrices, checks.ranks.device, dtype):
        for layer in layers:
            layer.nf4 = replace(layer.nf4, by_kernel=True)


def choose_kernels(probe: Probe, checks: Checks, dtype: torch.dtype) -> None:
    """Leaves the probe's policy with the head, the attention and the recurrent kernels that pass."""
    policy, device = probe.policy, probe.device
    head = Head.of(policy.model.config.get_text_config())
    if checks.passes(CHUNKED_HEAD, probe.check_head, head) and checks.passes(
        CHUNKED_HEAD, check_head, head, device, dtype
    ):
        policy.head = head

    if checks.passes(PACKING, probe.check_packing):
        fast = VARLEN if probe.device.type == "cuda" else CPU_FLASH
        if checks.passes(fast, _check_fast_attention, fast, probe, dtype):
            policy.attention = fast
        else:
            checks.passes(PACKING, check_attention, PORTABLE, probe.layers, device, dtype)
        if probe.states:
            _choose_recurrences(probe, checks, dtype)


def _choose_recurrences(probe: Probe, checks: Checks, dtype: torch.dtype) -> None:
    check = partial(check_recurrences, layers=probe.states.values(), device=probe.device, dtype=dtype)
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
    if package := missing_package(probe.states.values()):
        raise Unsupported(f"{package} is not installed, and plain torch is much slower")


def _check_fast_attention(kernel: str, probe: Probe, dtype: torch.dtype) -> None:
    if kernel == VARLEN and dtype != torch.bfloat16:
        raise Unsupported("it needs bf16")
    check_attention(kernel, probe.layers, probe.device, dtype)


def choose_layout(probe: Probe, checks: Checks, wanted: str, pad_id: int) -> tuple[Layout, str | None]:
    """The layout to use, and why `auto` passed over a faster one. Call `choose_kernels` first."""
    config, reason = probe.policy.model.config, None
    if wanted not in DENSE_LAYOUTS:
        reason = checks.refused.get(PACKING)
        for name in () if reason else ("shared_prefix", "packed") if wanted == "auto" else (wanted,):
            if checks.passes(name, probe.check_layout, Layout(name, pad_id)):
                return Layout(name, pad_id), reason
            reason = checks.refused[name]
        if wanted != "auto":
            raise UserError(f"padding={wanted} is wrong for this model: {reason}. Use padding=auto.")
        wanted = "per_microbatch"

    # Nothing attends to pads on the right, even in a model that ignores its mask.
    for side in ("right",) if counts_row_places(config) else ("left", "right"):
        if checks.passes(
            path := f"{side} padding", probe.check_layout, Layout(wanted, pad_id, side == "left")
        ):
            return Layout(wanted, pad_id, side == "left"), reason
    raise UserError(
        f"This model cannot be trained in padded rows: {checks.refused[path]}. Is it a causal language model?"
    )


def can_cut(probe: Probe, checks: Checks, layout: Layout) -> bool:
    """Whether one pass can go on from what another kept. If not, a sequence is never cut."""
    return layout.name not in DENSE_LAYOUTS and checks.passes(CUT, probe.check_cut, layout)
