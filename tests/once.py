"""Caches for work that hundreds of tests would repeat with the same result."""

from unittest import mock

import torch

from padless.engines.local import select_decoder as decoder_choice
from padless.kernels.kernel_checks import probe_layers
from padless.model import select_kernels

# Start-up checks that see only the shape of a model's attention, and take longer than a tiny step.
ATTENTION_CHECKS = {select_kernels: "check_attention", decoder_choice: "check_decode_attention"}
passed = set()


def check_key(check, kernel, layers, device, dtype, *options):
    card = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
    return check, kernel, tuple(probe_layers(layers)), card, dtype, options


def attention_checked_once():
    """Return patches that skip an attention check if the same one has already passed in this process."""

    def once(name, check):
        def checking(*arguments):
            if (key := check_key(name, *arguments)) not in passed:
                check(*arguments)
                passed.add(key)

        return checking

    return [
        mock.patch.object(module, name, once(name, getattr(module, name)))
        for module, name in ATTENTION_CHECKS.items()
    ]


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, gradients, *_):
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx, upstream):
        return None, None, *(upstream * gradient for gradient in ctx.gradients)


def differentiated(loss, parameters):
    """Return `loss` with its gradients precomputed, so that tests can call `backward` on it many times."""
    parameters = list(parameters)
    gradients = torch.autograd.grad(loss, parameters, retain_graph=True)
    return _Differentiated.apply(loss.detach(), gradients, *parameters)
