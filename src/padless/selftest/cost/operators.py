"""The launches, bytes and FLOPs of one eager operator on a GPU."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from padless.selftest.cost.timing import Collective, Kernel

Arguments = dict[str, Any]
ValueLookup = Callable[[Tensor], Tensor | None]  # a meta tensor's values, where they are known

# fmt: off
NO_KERNEL = {
    "empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided", "resize_",
    "resize_storage_bytes_", "set_", "_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift_fresh",
    "record_stream", "wait_tensor", "_wrap_tensor_autograd",
}
# Of their first argument, these take only the shape, or overwrite it.
FIRST_NOT_READ = {
    "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "new_zeros", "new_ones", "new_full",
    "fill_", "zero_", "copy_", "normal_", "uniform_", "exponential_", "_foreach_copy_", "_foreach_zero_",
}
GATHERS = {"index_select", "gather", "embedding", "index", "_unsafe_index", "take"}
SCATTERS = {"index_copy", "index_add", "index_put", "_index_put_impl", "index_fill", "scatter", "scatter_add",
            "scatter_reduce"}
# fmt: on
# The names of each product's two factors.
MATMULS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
    "_grouped_mm": ("self", "mat2"),
}
COLLECTIVES = {
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
}
# CUDA's multi_tensor_apply passes addresses as kernel arguments, which limits what one launch covers.
TENSORS_PER_LAUNCH = (110, 64, 48, 36, 30)  # by the number of lists
BLOCKS_PER_LAUNCH, ELEMENTS_PER_BLOCK = 320, 65536


def find_tensors(*values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def named_arguments(op: OpOverload, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    return {argument.name: value for argument, value in zip(op._schema.arguments, args)} | kwargs


def size_in_bytes(*values: Any) -> int:
    """Of the meta tensors among `values`. An expanded dimension is in memory only once."""
    return sum(
        each.element_size()
        * math.prod(n if step else min(n, 1) for n, step in zip(each.shape, each.stride()))
        for each in find_tensors(values)
        if each.is_meta
    )


def describe_kernel(op: OpOverload, given: Arguments, result: Any, values_of: ValueLookup) -> Kernel | None:
    """None if the operator launches nothing."""
    name = op._opname
    if op.is_view or name in NO_KERNEL or torch.Tag.inplace_view in op.tags:
        return None
    read, written = _read_and_written(op, given, result)
    if not size_in_bytes(written):
        return None
    moved, stem = size_in_bytes(read, written), name.removesuffix("_")

    if stem in MATMULS:
        left, right = (given[factor] for factor in MATMULS[stem])
        if given.get("beta") == 0:
            moved -= size_in_bytes(given["self"])
        return Kernel("matmul", stem, moved, _matmul_flops(left, right))
    if name in ("convolution", "convolution_backward"):
        return Kernel("matmul", name, moved, _convolution_flops(given, result))
    if name in ("linalg_solve_triangular", "triangular_solve"):
        triangle = given["A" if "A" in given else "self"]
        return Kernel("matmul", name, moved, written[0].numel() * triangle.shape[-1])
    if name in ("_flash_attention_forward", "_flash_attention_backward"):
        return _attention(name, given, moved, values_of)
    if name.startswith(("_foreach_", "_fused_adam")):
        return _multi_tensor(name, given, moved)
    if name in GATHERS:
        _, *indices = (value for key, value in given.items() if key != "out")
        moved = 2 * size_in_bytes(written) + size_in_bytes(indices)
    elif stem in SCATTERS:
        return _scatter(name, given)
    elif name in ("_embedding_bag", "_embedding_bag_forward_only"):
        table, *others = given.values()
        moved = given["indices"].numel() * table.shape[1] * table.element_size()
        moved += size_in_bytes(others, written[0])
    elif name == "all_gather_copy_in":  # returns the whole buffer, and fills only this rank's part
        moved = 2 * size_in_bytes(given["all_gather_inputs"])
    return Kernel("eager", name, moved)


def describe_collective(op: OpOverload, given: Arguments, result: Any) -> Collective | None:
    spelt = op._opname.replace("_", "")
    name = next((name for part, name in COLLECTIVES.items() if part in spelt), None)
    if name is None:
        return None
    if "process_group" in given:
        ranks = torch.distributed.ProcessGroup.unbox(given["process_group"]).size()
    else:
        group = given["group_name"]
        resolve = torch.distributed.distributed_c10d._resolve_process_group
        ranks = (resolve(group) if isinstance(group, str) else group).size()  # type: ignore[arg-type]
    return Collective(name, max(map(size_in_bytes, [*given.values(), result])), ranks)


def _read_and_written(op: OpOverload, given: Arguments, result: Any) -> tuple[list[Tensor], list[Tensor]]:
    read, written = [], find_tensors(result)
    for position, argument in enumerate(op._schema.arguments):
        tensors = find_tensors(given.get(argument.name))
        if argument.is_write:
            written += tensors
        is_output = argument.is_write and argument.kwarg_only
        if not is_output and (position or op._opname not in FIRST_NOT_READ):
            read += tensors
    # `x * x` reads x once, and an in-place operator's result is its argument.
    return list({id(each): each for each in read}.values()), list(
        {id(each): each for each in written}.values()
    )


def _matmul_flops(left: Tensor, right: Tensor) -> int:
    if left.ndim == 3 and right.ndim == 2:  # grouped, with each column of `right` in one group
        return 2 * left.shape[1] * right.numel()
    return 2 * left.numel() * right.shape[-1]


def _convolution_flops(given: Arguments, result: Any) -> int:
    output = given.get("grad_output", result)
    positions = given["input"] if given["transposed"] else output
    products = sum(given["output_mask"][:2]) if "output_mask" in given else 1
    return products * 2 * positions.numel() * math.prod(given["weight"].shape[1:])


def _scatter(name: str, given: Arguments) -> Kernel:
    target, *others = given.values()
    if "indices" in given:
        indices = [each for each in given["indices"] if each is not None]
        indexed = [n for n, each in zip(target.shape, given["indices"]) if each is not None]
        places = math.prod(torch.broadcast_shapes(*(each.shape for each in indices)))
        touched = min(places * target.numel() // max(1, math.prod(indexed)), target.numel())
        touched = max(touched, given["values"].numel())
    elif name.startswith("scatter"):
        touched = given["index"].numel()
    else:
        touched = given["index"].numel() * target.numel() // max(1, target.shape[given["dim"]])
    accumulates = "add" in name or given.get("reduce") or given.get("accumulate")
    moved = size_in_bytes(others) + touched * target.element_size() * (2 if accumulates else 1)
    if name.endswith("_"):
        return Kernel("eager", name, moved)
    return Kernel("eager", name, moved + 2 * size_in_bytes(target), launches=2)  # it clones the target first


def _multi_tensor(name: str, given: Arguments, moved: int) -> Kernel:
    lists = [each for key, each in given.items() if isinstance(each, list | tuple) and key != "state_steps"]
    lists = [each for each in lists if find_tensors(each)]
    depth = len(lists) + (not name.endswith("_"))
    if name.startswith("_fused_adam"):  # the gradients are marked as mutable, for a loss scaler's sake
        moved -= size_in_bytes(given["grads"])
    launches = tensors = blocks = 0
    for tensor in lists[0]:
        full, blocks = divmod(blocks + math.ceil(tensor.numel() / ELEMENTS_PER_BLOCK), BLOCKS_PER_LAUNCH)
        launches += full
        tensors = min(blocks, 1) if full else tensors + 1
        if tensors == TENSORS_PER_LAUNCH[min(depth, 5) - 1]:
            launches, tensors, blocks = launches + 1, 0, 0
    kind: Any = "eager" if name == "_foreach_copy_" else "optimizer"  # FSDP casts its shards with that one
    return Kernel(kind, name, moved, launches=launches + bool(blocks))


def _attention(name: str, given: Arguments, moved: int, values_of: ValueLookup) -> Kernel:
    query, key = given["query"], given["key"]

    def known(argument: str) -> Any:
        if (values := values_of(given[argument])) is None:
            raise ValueError(
                f"Attention cannot be counted without the values of {argument}. "
                "Copy that tensor to the meta device while the counter is active."
            )
        return values.numpy().astype(np.int64)

    if given["cum_seq_q"] is None:  # [batch, tokens, heads, dim]
        queries, keys = np.full(len(query), query.shape[1]), np.full(len(query), key.shape[1])
    else:
        queries = np.diff(known("cum_seq_q"))
        keys = np.diff(known("cum_seq_k")) if given.get("seqused_k") is None else known("seqused_k")
    right = 0 if given["is_causal"] else given.get("window_size_right")
    pairs = visible_pairs(queries, keys, given.get("window_size_left"), right)
    flops = 2 * pairs * query.shape[-2] * (query.shape[-1] + given["value"].shape[-1])
    return Kernel("attention", name, moved, flops * 5 // 2 if name.endswith("backward") else flops)


def visible_pairs(queries: Any, keys: Any, left: int | None, right: int | None) -> int:
    """Query-key pairs in sequences of these lengths, whose last query lines up with their last key.

    A query sees `left` keys before its own and `right` after. None or a negative number means all.
    """
    length = np.repeat(keys, queries)
    own = np.arange(queries.sum()) - np.repeat(queries.cumsum(), queries) + length
    first = 0 if left is None or left < 0 else np.maximum(own - left, 0)
    end = length if right is None or right < 0 else np.minimum(own + right + 1, length)
    return int(np.maximum(end - first, 0).sum())
