"""Estimates the kernel launches, memory traffic and FLOPs of one eager operator on a GPU."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload

from padless.selftest.cost.timing import Collective, Kernel

Arguments = dict[str, Any]
ValueLookup = Callable[[Tensor], Tensor | None]  # a meta tensor's values, where they are known

# fmt: off
# Operators that launch no GPU kernel.
NO_KERNEL = {
    "empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided", "resize_",
    "resize_storage_bytes_", "set_", "_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift_fresh",
    "record_stream", "wait_tensor", "_wrap_tensor_autograd",
}
# These operators do not read their first argument: they take only its shape, or overwrite it.
FIRST_NOT_READ = {
    "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "new_zeros", "new_ones", "new_full",
    "fill_", "zero_", "copy_", "normal_", "uniform_", "exponential_", "_foreach_copy_", "_foreach_zero_",
}
GATHERS = {"index_select", "gather", "embedding", "index", "_unsafe_index", "take"}
SCATTERS = {"index_copy", "index_add", "index_put", "_index_put_impl", "index_fill", "scatter", "scatter_add",
            "scatter_reduce"}
# fmt: on
# The argument names of each matmul's two factors.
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
# FlashAttention 2's tiles on an H100, as (queries, keys), by the largest head size that gets each. With a
# `block_table` it runs its split-KV kernel. Both are from its `flash_fwd_launch_template.h`.
FLASH_TILES = {64: (128, 128), 192: (128, 64), 256: (64, 64)}
PAGED_FLASH_TILES = {64: (64, 256), 128: (64, 128), 256: (64, 64)}


def find_tensors(*values: Any) -> list[Tensor]:
    """Return the tensors in nested lists, tuples and dicts. torch's `tree_leaves` is far slower."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple | dict):
            tensors += find_tensors(*(value.values() if isinstance(value, dict) else value))
    return tensors


def named_arguments(op: OpOverload, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    return {argument.name: value for argument, value in zip(op._schema.arguments, args)} | kwargs


def size_in_bytes(*values: Any) -> int:
    """Return the total bytes of the meta tensors among `values`, not counting repeats made by `expand`."""
    total = 0
    for tensor in find_tensors(values):
        if tensor.is_meta:
            sizes = (size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride()))
            total += tensor.element_size() * math.prod(sizes)
    return total


def describe_kernel(op: OpOverload, arguments: Arguments, result: Any, lookup: ValueLookup) -> Kernel | None:
    """Return one operator call's launches, memory traffic and FLOPs, or None if it launches no kernel."""
    name = op._opname
    if op.is_view or name in NO_KERNEL or torch.Tag.inplace_view in op.tags:
        return None
    read, written = _read_and_written(op, arguments, result)
    if not size_in_bytes(written):
        return None
    bytes_moved, stem = size_in_bytes(read, written), name.removesuffix("_")

    if stem in MATMULS:
        left, right = (arguments[factor] for factor in MATMULS[stem])
        if arguments.get("beta") == 0:
            bytes_moved -= size_in_bytes(arguments["self"])
        return Kernel("matmul", stem, bytes_moved, _matmul_flops(left, right))
    if name in ("convolution", "convolution_backward"):
        return Kernel("matmul", name, bytes_moved, _convolution_flops(arguments, result))
    if name in ("linalg_solve_triangular", "triangular_solve"):
        triangle = arguments["A" if "A" in arguments else "self"]
        return Kernel("matmul", name, bytes_moved, written[0].numel() * triangle.shape[-1])
    if name in ("_flash_attention_forward", "_flash_attention_backward"):
        return _attention(name, arguments, bytes_moved, lookup)
    if name.startswith(("_foreach_", "_fused_adam")):
        return _multi_tensor(name, arguments, bytes_moved)
    if name in GATHERS:
        _, *indices = (value for key, value in arguments.items() if key != "out")
        bytes_moved = 2 * size_in_bytes(written) + size_in_bytes(indices)
    elif stem in SCATTERS:
        return _scatter(name, arguments)
    elif name in ("_embedding_bag", "_embedding_bag_forward_only"):
        table, *others = arguments.values()
        bytes_moved = arguments["indices"].numel() * table.shape[1] * table.element_size()
        bytes_moved += size_in_bytes(others, written[0])
    elif name == "all_gather_copy_in":  # returns the whole buffer, and fills only this rank's part
        bytes_moved = 2 * size_in_bytes(arguments["all_gather_inputs"])
    return Kernel("eager", name, bytes_moved)


def describe_collective(op: OpOverload, arguments: Arguments, result: Any) -> Collective | None:
    """Return the collective that a c10d operator performs, or None if it is not one."""
    op_name = op._opname.replace("_", "")
    name = next((name for part, name in COLLECTIVES.items() if part in op_name), None)
    if name is None:
        return None
    if "process_group" in arguments:
        ranks = torch.distributed.ProcessGroup.unbox(arguments["process_group"]).size()
    else:
        group = arguments["group_name"]
        resolve = torch.distributed.distributed_c10d._resolve_process_group
        ranks = (resolve(group) if isinstance(group, str) else group).size()  # type: ignore[arg-type]
    return Collective(name, max(map(size_in_bytes, [*arguments.values(), result])), ranks)


def _read_and_written(op: OpOverload, arguments: Arguments, result: Any) -> tuple[list[Tensor], list[Tensor]]:
    """Return the tensors that an operator reads, and those that it writes."""
    read, written = [], find_tensors(result)
    for position, argument in enumerate(op._schema.arguments):
        tensors = find_tensors(arguments.get(argument.name))
        if argument.is_write:
            written += tensors
        is_output = argument.is_write and argument.kwarg_only
        if not is_output and (position or op._opname not in FIRST_NOT_READ):
            read += tensors
    # `x * x` reads x once, and an in-place operator's result is its argument.
    return _unique(read), _unique(written)


def _unique(tensors: list[Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors}.values())


def _matmul_flops(left: Tensor, right: Tensor) -> int:
    if left.ndim == 3 and right.ndim == 2:  # grouped, with each column of `right` in one group
        return 2 * left.shape[1] * right.numel()
    return 2 * left.numel() * right.shape[-1]


def _convolution_flops(arguments: Arguments, result: Any) -> int:
    output = arguments.get("grad_output", result)
    positions = arguments["input"] if arguments["transposed"] else output
    num_matmuls = sum(arguments["output_mask"][:2]) if "output_mask" in arguments else 1
    return num_matmuls * 2 * positions.numel() * math.prod(arguments["weight"].shape[1:])


def _scatter(name: str, arguments: Arguments) -> Kernel:
    """Return the memory traffic of a scatter, which touches only the indexed elements of its target."""
    target, *others = arguments.values()
    if "indices" in arguments:
        indices = [index for index in arguments["indices"] if index is not None]
        indexed = [n for n, index in zip(target.shape, arguments["indices"]) if index is not None]
        num_indices = math.prod(torch.broadcast_shapes(*(index.shape for index in indices)))
        touched = min(num_indices * target.numel() // max(1, math.prod(indexed)), target.numel())
        touched = max(touched, arguments["values"].numel())
    elif name.startswith("scatter"):
        touched = arguments["index"].numel()
    else:
        touched = arguments["index"].numel() * target.numel() // max(1, target.shape[arguments["dim"]])
    accumulates = "add" in name or arguments.get("reduce") or arguments.get("accumulate")
    bytes_moved = size_in_bytes(others) + touched * target.element_size() * (2 if accumulates else 1)
    if name.endswith("_"):
        return Kernel("eager", name, bytes_moved)
    return Kernel("eager", name, bytes_moved + 2 * size_in_bytes(target), launches=2)  # with a clone first


def _multi_tensor(name: str, arguments: Arguments, bytes_moved: int) -> Kernel:
    """Return the kernel launches and memory traffic of a `_foreach_` or fused Adam operator.

    Such an operator handles many tensors in one launch, up to a limit on tensors and on thread blocks. The
    launches are counted under the same limits as in torch's CUDA code.
    """
    values = (value for key, value in arguments.items() if key != "state_steps")
    lists = [value for value in values if isinstance(value, list | tuple) and find_tensors(value)]
    depth = len(lists) if name.endswith("_") else len(lists) + 1  # out of place, the outputs are a list too
    if name.startswith("_fused_adam"):  # the gradients are marked mutable for a loss scaler, but only read
        bytes_moved -= size_in_bytes(arguments["grads"])
    launches = tensors = blocks = 0
    for tensor in lists[0]:
        full, blocks = divmod(blocks + math.ceil(tensor.numel() / ELEMENTS_PER_BLOCK), BLOCKS_PER_LAUNCH)
        launches += full
        tensors = min(blocks, 1) if full else tensors + 1
        if tensors == TENSORS_PER_LAUNCH[min(depth, 5) - 1]:
            launches, tensors, blocks = launches + 1, 0, 0
    kind: Any = "eager" if name == "_foreach_copy_" else "optimizer"  # FSDP casts its shards by that copy
    return Kernel(kind, name, bytes_moved, launches=launches + 1 if blocks else launches)


def _attention(name: str, arguments: Arguments, bytes_moved: int, lookup: ValueLookup) -> Kernel:
    """Return the FLOPs and memory traffic of a FlashAttention call.

    A backward call has 2.5 times the FLOPs of a forward call.
    """
    query, key = arguments["query"], arguments["key"]

    def known(argument: str) -> Any:
        if (values := lookup(arguments[argument])) is None:
            raise ValueError(
                f"The cost of attention depends on the values of {argument}, which are unknown on the meta "
                "device. Build that tensor on the CPU, and copy it to the meta device while the "
                "`WorkCounter` is active."
            )
        return values.numpy().astype(np.int64)

    if arguments["cum_seq_q"] is None:  # [batch, tokens, heads, dim]
        queries, keys = np.full(len(query), query.shape[1]), np.full(len(query), key.shape[1])
    else:
        queries = np.diff(known("cum_seq_q"))
        keys = np.diff(known("cum_seq_k")) if arguments.get("seqused_k") is None else known("seqused_k")
    if arguments.get("seqused_k") is not None:
        return _attention_over_cache(name, arguments, queries, keys)
    right = 0 if arguments["is_causal"] else arguments.get("window_size_right")
    pairs = visible_pairs(queries, keys, arguments.get("window_size_left"), right)
    flops = 2 * pairs * query.shape[-2] * (query.shape[-1] + arguments["value"].shape[-1])
    return Kernel("attention", name, bytes_moved, flops * 5 // 2 if name.endswith("backward") else flops)


def _attention_over_cache(name: str, arguments: Arguments, queries: Any, keys: Any) -> Kernel:
    """Return the cost of a FlashAttention call that decodes, given each sequence's queries and keys.

    It reads only the keys in use, but computes whole tiles, although decoding fills few of a tile's rows.
    """
    query, key = arguments["query"], arguments["key"]
    (heads, dim), kv_heads, window = query.shape[-2:], key.shape[-2], arguments.get("window_size_left")
    moved = int(queries.sum()) * heads * (2 * dim * query.itemsize + 4)  # queries, outputs and log-sum-exps
    if window is not None and 0 <= window < arguments["max_k"]:
        keys = np.minimum(keys, window + queries)
    elif arguments["max_q"] == 1:  # the query heads of one KV head then share a tile
        queries, heads = queries * (heads // kv_heads), kv_heads
    moved += int(keys[queries > 0].sum()) * kv_heads * 2 * dim * key.itemsize
    tiles = FLASH_TILES if arguments.get("block_table") is None else PAGED_FLASH_TILES
    rows, columns = next(tile for size, tile in tiles.items() if dim <= size)
    pairs = int((-(-queries // rows) * -(-keys // columns)).sum()) * rows * columns
    return Kernel("attention", name, moved, 4 * pairs * heads * dim)


def visible_pairs(queries: Any, keys: Any, left: int | None, right: int | None) -> int:
    """Count the query-key pairs that attention computes, given each sequence's numbers of queries and keys.

    A sequence's last query lines up with its last key. A query sees `left` keys before its own and `right`
    keys after it. None or a negative number means all of them.
    """
    length = np.repeat(keys, queries)
    diagonal = np.arange(queries.sum()) - np.repeat(queries.cumsum(), queries) + length
    first = 0 if left is None or left < 0 else np.maximum(diagonal - left, 0)
    end = length if right is None or right < 0 else np.minimum(diagonal + right + 1, length)
    return int(np.maximum(end - first, 0).sum())
