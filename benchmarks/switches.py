"""Each function turns one fast path off in this process. Call it before the model is built."""

import platform
import sys

import torch.nn.functional as F

from padless.model import cpu_attention, cpu_layers, cpu_rectangles, products


def separate_linear_gradients() -> None:
    cpu_layers._Product.apply = F.linear


def plain_products() -> None:
    cpu_layers.FEW_ROWS = 0


def blas_products() -> None:
    products.onednn_is_chosen = lambda: False


def flash_rectangles() -> None:
    cpu_rectangles.FEWEST_PAIRS = sys.maxsize


def whole_triangles() -> None:
    cpu_attention.LARGEST_TRIANGLE = sys.maxsize


def return_freed_pages() -> None:
    platform.libc_ver = lambda: ("", "")


SWITCHES = {
    "nothing": lambda: None,
    "linear_gradients": separate_linear_gradients,
    "thin_products": plain_products,
    "onednn": blas_products,
    "rectangles": flash_rectangles,
    "triangles": whole_triangles,
    "mallopt": return_freed_pages,
}
