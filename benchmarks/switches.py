"""Each function turns one fast path off in this process. Call it before the model is built."""

import platform
import sys
from typing import Any

from padless.engines.local import reordered_weights
from padless.kernels.cpu import flash_attention, linear, matmul


def separate_linear_gradients() -> None:
    backward = linear._AccumulatingLinear.backward

    def with_no_sum_to_add_to(ctx: Any, gradient: Any) -> Any:
        ctx.weight = ctx.weight.detach()
        return backward(ctx, gradient)

    linear._AccumulatingLinear.backward = staticmethod(with_no_sum_to_add_to)


def plain_products() -> None:
    linear.FEW_ROWS = 0


def blas_products() -> None:
    matmul.onednn_is_chosen = lambda: False


def flash_rectangles() -> None:
    flash_attention.MIN_ONEDNN_SCORES = sys.maxsize


def whole_triangles() -> None:
    flash_attention.LARGEST_TRIANGLE = sys.maxsize


def plain_weights() -> None:
    reordered_weights.STEPS_TO_REPAY = sys.maxsize


def return_freed_pages() -> None:
    platform.libc_ver = lambda: ("", "")


SWITCHES = {
    "nothing": lambda: None,
    "linear_gradients": separate_linear_gradients,
    "thin_products": plain_products,
    "onednn": blas_products,
    "rectangles": flash_rectangles,
    "triangles": whole_triangles,
    "reordered": plain_weights,
    "mallopt": return_freed_pages,
}
