"""Which GPUs a server has, and how it spreads over them."""

import math
import os
from dataclasses import dataclass
from typing import Any

import torch

from padless.errors import UserError
from padless.machine import wants_gpu
from padless.serving.flags import UserFlags
from padless.terminal import warn

# What tensor parallelism cuts into equal parts, by its name in a model's config.
CUT = (
    *("num_attention_heads", "intermediate_size", "moe_intermediate_size"),
    *("linear_num_key_heads", "linear_num_value_heads", "mamba_n_heads", "mamba_num_heads"),
)
OTHER_SIZES = ("--pipeline-parallel-size", "--prefill-context-parallel-size")


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them."""
    count = torch.cuda.device_count() if wants_gpu() else 0
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in listed.split(",")][:count] if listed else list(map(str, range(count)))


@dataclass(frozen=True)
class Parallelism:
    tensor: int
    data: int

    @classmethod
    def of(cls, gpus: int, model_config: Any, user: UserFlags) -> "Parallelism":
        """Tensor parallelism first. It has one prefix cache, fits the largest model and opens no port."""
        tensor, data = user.number("--tensor-parallel-size"), user.number("--data-parallel-size")
        taken = (tensor or 1) * (data or 1) * math.prod(user.number(flag) or 1 for flag in OTHER_SIZES)
        if not gpus or spans_machines(user):
            return cls(tensor or 1, data or 1)
        if gpus % taken and not (tensor and data and taken < gpus):
            raise UserError(
                f"The server's parallel sizes make {taken}, which does not divide its {gpus} GPUs."
            )
        left = gpus // taken
        if not tensor:
            sizes = (2**power for power in range(left.bit_length()))  # vLLM pads the vocabulary to 64s
            tensor = max(size for size in sizes if left % size == 0 and _can_cut(model_config, size))
            left //= tensor
        if data and left > 1:
            warn(f"With these parallel sizes, vLLM uses only {gpus // left} of its {gpus} GPUs.")
        return cls(tensor, data or left)


def one_share_a_server(gpus: list[str], model_config: Any, user: UserFlags) -> list[list[str]]:
    """Replicas are servers of their own: vLLM's would scatter a group over caches, and open a port to all."""
    if "--data-parallel-size" in user:
        return [gpus]
    count = Parallelism.of(len(gpus), model_config, user).data
    size = len(gpus) // count
    return [gpus[number * size :][:size] for number in range(count)]


def spans_machines(user: UserFlags) -> bool:
    backends = user.get("--distributed-executor-backend"), user.get("--data-parallel-backend")
    return (user.number("--nnodes") or 1) > 1 or "--data-parallel-address" in user or "ray" in backends


def _can_cut(model_config: Any, parts: int) -> bool:
    text = model_config.get_text_config()
    sizes = (getattr(text, name, None) for name in CUT)
    kv_heads = getattr(text, "num_key_value_heads", None) or parts  # too few are repeated
    divide = all(size % parts == 0 for size in sizes if isinstance(size, int))
    return divide and (kv_heads % parts == 0 or parts % kv_heads == 0)
