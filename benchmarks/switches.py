"""Each function turns one fast path off in this process. Call it before the model is built."""

import os
import platform

import torch.nn.functional as F

from padless.model import choice, cpu_layers, head, lean


def stock_blocks_and_norms() -> None:
    choice.can_be_lean = lambda _: False


def stock_norms() -> None:
    lean._norm = lambda norm, states: type(norm).forward(norm, states)


def stock_blocks() -> None:
    from padless.model.scorers import Scorer

    lean._block = lambda block, _window, _last, states, **given: type(block).forward(block, states, **given)
    Scorer.hidden = lambda self, arguments, places: (
        self.model.base_model(**arguments).last_hidden_state.flatten(0, 1).index_select(0, places)
    )


def separate_linear_gradients() -> None:
    cpu_layers._Product.apply = F.linear


def separate_embedding_gradients() -> None:
    cpu_layers._Lookup.apply = F.embedding


def separate_gradients() -> None:
    separate_linear_gradients()
    separate_embedding_gradients()
    head.gradient_so_far = lambda _: None


def plain_products() -> None:
    cpu_layers.FEW_ROWS = 0


def return_freed_pages() -> None:
    platform.libc_ver = lambda: ("", "")


def small_pages() -> None:
    os.environ["THP_MEM_ALLOC_ENABLE"] = "0"


SWITCHES = {
    "nothing": lambda: None,
    "lean": stock_blocks_and_norms,
    "norms": stock_norms,
    "blocks": stock_blocks,
    "linear_gradients": separate_linear_gradients,
    "embedding_gradients": separate_embedding_gradients,
    "gradients": separate_gradients,
    "thin_products": plain_products,
    "mallopt": return_freed_pages,
    "huge_pages": small_pages,
}
