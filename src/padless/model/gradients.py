"""Where a weight's gradient adds up over the microbatches of an update: on its fp32 master."""

from functools import partial

from torch import Tensor, nn


def accumulate_on(master: Tensor, parameter: nn.Parameter) -> None:
    """For a parameter in bf16. One in fp32 is its own master."""
    vars(parameter)["master"] = master
    parameter.register_post_accumulate_grad_hook(partial(_move_gradient, master))


def gradient_so_far(weight: Tensor) -> Tensor | None:
    """The fp32 sum of the update's earlier microbatches, which a backward pass may add to in place.

    None in an update's first microbatch, and under FSDP, which takes each gradient away to reduce it.
    """
    return getattr(weight, "master", weight).grad


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    if parameter.grad is None:  # the layer has added it to the master's itself
        return
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None
