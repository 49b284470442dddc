"""`torch.compile` on the pretend GPU. It traces nothing, but code branches as if it were traced.

So attention, recurrences and routers go through padless's opaque operator, on the GPU's kernels.
"""

from contextlib import contextmanager
from unittest import mock

import torch

from padless.kernels import opaque_op
from padless.model.compile import FIRST_TOKENS
from tests.pretend_gpu.card import place
from tests.pretend_gpu.placement import Placement


@contextmanager
def installed(card):
    is_compiling = [False]

    @contextmanager
    def compiling(answer):
        is_compiling.append(answer)
        try:
            yield
        finally:
            is_compiling.pop()

    def compile(function, **_):
        def call(*args, **kwargs):
            card.calls["compiled"] += 1
            with compiling(True):
                return function(*args, **kwargs)

        return call

    @contextmanager
    def inside_the_operator(records, autograd=opaque_op._enable_autograd):
        """Re-enter the mode that simulates the GPU, which calling a custom operator leaves."""
        with compiling(False), autograd(records), Placement(card):
            yield

    with (
        mock.patch.object(torch, "compile", compile),
        mock.patch.dict(FIRST_TOKENS, cuda=FIRST_TOKENS["cpu"]),  # no kernel is tuned for this batch's size
        mock.patch.object(torch.compiler, "is_compiling", lambda: is_compiling[-1]),
        mock.patch.object(opaque_op, "_enable_autograd", inside_the_operator),
        mock.patch.object(torch.autograd, "backward", backward),
        mock.patch.object(torch.autograd, "grad", grad),
    ):
        yield


def backward(outputs, gradients):
    """Run backward inside the mode that simulates the GPU, which `torch.autograd.backward` would leave."""
    torch.autograd.graph._engine_run_backward(
        tuple(outputs), tuple(gradients), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def grad(output, inputs, grad_outputs=None, *, materialize_grads=False, real=torch.autograd.grad, **options):
    if not materialize_grads:  # an oracle's
        return real(output, inputs, grad_outputs, **options)
    grad_outputs = torch.ones_like(output) if grad_outputs is None else grad_outputs
    results = torch.autograd.graph._engine_run_backward(
        (output,), (grad_outputs,), False, False, tuple(inputs), allow_unreachable=True, accumulate_grad=False
    )
    return place([torch.zeros_like(x) if each is None else each for x, each in zip(inputs, results)], True)
