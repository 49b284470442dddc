"""AdamW, with its two moments in fp32 or in 8 bits."""

import math
from collections import defaultdict
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from padless.errors import UserError
from padless.model.fsdp import local_shard, zeros_sharded_like
from padless.model.patches import import_bitsandbytes
from padless.optim.batching import batches

BLOCK = 256  # the values that share one scale. bitsandbytes' kernels fix it
MIN_ROW = 16  # in a shorter row, the scales would take much of what 8 bits save
# The most values in one call of the kernel. That bounds the padded copies, and the CPU kernel's fp32 moments.
BATCH_VALUES = {"cuda": 2**26, "cpu": 2**20}


class FusedAdamW(torch.optim.AdamW):
    """torch's fused AdamW, whose state can be created before its first step."""

    def __init__(self, groups: list[dict[str, Any]], betas: tuple[float, float], eps: float) -> None:
        super().__init__(groups, betas=betas, eps=eps, fused=True)

    @staticmethod
    def new_state(weight: Tensor) -> dict[str, Tensor]:
        step = torch.zeros((), device=local_shard(weight).device)
        return {"step": step, "exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}


class _Rows(NamedTuple):
    """Some rows of a weight, with their gradient and state. A scale tensor has a column for each block."""

    grad: Tensor
    weight: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    exp_avg_scale: Tensor
    exp_avg_sq_scale: Tensor


class AdamW8bit(torch.optim.Optimizer):
    """AdamW with block-wise 8-bit moments (Dettmers et al. 2021, arXiv 2110.02861), on bitsandbytes' kernel.

    bitsandbytes' own optimizer cuts the flattened tensor into blocks. Here a block never crosses the end of a
    row. So the blocks do not depend on how FSDP divides the rows among ranks, and a rare token's embedding
    never shares a scale with a frequent token's.
    """

    def __init__(self, groups: list[dict[str, Any]], betas: tuple[float, float], eps: float) -> None:
        require_bitsandbytes()
        super().__init__(groups, {"betas": betas, "eps": eps})

    @staticmethod
    def suits(weight: Tensor) -> bool:
        return weight.ndim > 1 and weight.shape[-1] >= MIN_ROW

    @staticmethod
    def new_state(weight: Tensor) -> dict[str, Tensor]:
        state = {"step": torch.zeros((), device="cpu")}
        for moment in ("exp_avg", "exp_avg_sq"):
            state[moment] = torch.zeros_like(weight, dtype=torch.uint8)
            state[f"{moment}_scale"] = zeros_sharded_like(weight, math.ceil(weight.shape[-1] / BLOCK))
        return state

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            limit = BATCH_VALUES["cpu" if local_shard(group["params"][0]).is_cpu else "cuda"]
            by_width = defaultdict[int, list[_Rows]](list)
            for weight in group["params"]:
                state, width = self.state[weight], weight.shape[-1]
                state["step"] += 1
                tensors = [weight.grad, weight, *(state[name] for name in _Rows._fields[2:])]
                if local_shard(weight).numel():
                    num_rows = max(1, limit // _padded(width))
                    pieces = (local_shard(t).view(-1, t.shape[-1]).split(num_rows) for t in tensors)
                    by_width[width] += map(_Rows, *pieces)

            step = int(state["step"])  # every weight is in every update
            for width, parts in by_width.items():
                if width % BLOCK:
                    for batch in batches(parts, lambda p: len(p.grad) * _padded(p.grad.shape[1]), limit):
                        _step_padded(batch, group, step)
                else:
                    for rows in parts:
                        _step_in_place(rows, group, step)


def require_bitsandbytes() -> None:
    if not import_bitsandbytes():
        raise UserError("optimizer=adamw_8bit needs bitsandbytes: pip install 'padless[qlora]'")


def _padded(width: int) -> int:
    return math.ceil(width / BLOCK) * BLOCK


def _step_padded(batch: list[_Rows], group: dict[str, Any], step: int) -> None:
    """Update rows that end inside a block, through a copy in which zeros fill up that block."""
    width, signed_zero = batch[0].grad.shape[1], int(_codebooks(torch.device("cpu"))[0].abs().argmin())
    columns = list(zip(*batch))  # for each field of `_Rows`, its tensors
    fills = (0, 0, signed_zero, 0)
    padded = [F.pad(torch.cat(ts), (0, -width % BLOCK), value=fill) for ts, fill in zip(columns, fills)]
    rows = _Rows(*padded, *map(torch.cat, columns[len(fills) :]))
    _step_in_place(rows, group, step)
    for tensors, updated in zip(columns[1:], rows[1:]):
        updated = updated[:, : tensors[0].shape[1]].contiguous()
        torch._foreach_copy_(tensors, updated.split([len(tensor) for tensor in tensors]))


def _step_in_place(rows: _Rows, group: dict[str, Any], step: int) -> None:
    from bitsandbytes.functional import optimizer_update_8bit_blockwise

    grad, weight, exp_avg, exp_avg_sq, *scales = (tensor.view(-1) for tensor in rows)
    (beta1, beta2), (signed, unsigned) = group["betas"], _codebooks(grad.device)
    settings = {key: group[key] for key in ("eps", "lr", "weight_decay")}
    settings |= {"beta1": beta1, "beta2": beta2, "step": step, "beta3": 0.0, "alpha": 0.0}  # AdEMAMix's are 0
    settings |= {"qmap1": signed, "qmap2": unsigned, "absmax1": scales[0], "absmax2": scales[1]}
    optimizer_update_8bit_blockwise("adam", grad, weight, exp_avg, exp_avg_sq, **settings)


@cache
def _codebooks(device: torch.device) -> list[Tensor]:
    """Return the 256 values that a byte stands for: signed for the first moment, unsigned for the second."""
    from bitsandbytes.functional import create_dynamic_map

    signed, unsigned = create_dynamic_map(signed=True), create_dynamic_map(signed=False)
    # A second moment that rounded to 0 would leave only `eps` to divide the first moment by, in every later
    # step without a gradient. That would make 8 bits unsafe for embeddings, so no value is 0.
    unsigned[0] = unsigned[1] / 2
    return [signed.to(device), unsigned.to(device)]
