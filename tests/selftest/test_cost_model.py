"""The GPU cost model, against numbers worked out by hand."""

import os
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._device import _device_constructors

from padless.selftest.cost.counter import WorkCounter
from padless.selftest.cost.distributed import meta_ranks
from padless.selftest.cost.inductor import CountingBackend
from padless.selftest.cost.timing import (
    H100,
    Collective,
    Hardware,
    Kernel,
    Lap,
    Record,
    Sync,
    Wait,
    replay,
    slowest_rank_seconds,
)

aten = torch.ops.aten
# A byte takes a second, in memory and (with two ranks, which each receive half) on the link.
SLOW = Hardware(memory_bytes_per_s=1, nvlink_bytes_per_s=0.5, launch_seconds=0)


def half(*shape, **options):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta", **options)


def ids(*shape, dtype=torch.long):
    return torch.empty(shape, dtype=dtype, device="meta")


def counted(work):
    with WorkCounter() as counter:
        work()
    total = counter.cost().compute
    return total.launches, total.bytes, total.flops


# Launches, bytes and FLOPs.
OPERATORS = {
    "views": (lambda: half(4, 8).T[1:].unsqueeze(0).detach(), (0, 0, 0)),
    "on the host": (lambda: (torch.ones(8) + 1).to("meta"), (0, 0, 0)),
    "expanded": (lambda: half(4, 8) + half(8).expand(4, 8), (1, 64 + 16 + 64, 0)),
    "in place": (lambda: half(32).add_(half(32)), (1, 3 * 64, 0)),
    "out": (lambda: torch.add(half(32), half(32), out=half(32)), (1, 3 * 64, 0)),
    "copy": (lambda: half(32).copy_(ids(32)), (1, 256 + 64, 0)),
    "zeros": (lambda: torch.zeros_like(half(32)), (1, 64, 0)),
    "mm": (lambda: half(4, 8) @ half(8, 2), (1, 64 + 32 + 16, 128)),
    "mm to fp32": (lambda: torch.mm(half(4, 8), half(8, 2), out_dtype=torch.float32), (1, 96 + 32, 128)),
    "addmm_": (lambda: half(4, 2).addmm_(half(4, 8), half(8, 2)), (1, 96 + 2 * 16, 128)),
    "baddbmm": (lambda: half(3, 4, 2).baddbmm(half(3, 4, 8), half(3, 8, 2)), (1, 3 * 128, 3 * 128)),
    "experts": (
        lambda: torch._grouped_mm(half(32, 16), half(4, 16, 8), ids(4, dtype=torch.int32)),
        (1, 1024 + 1024 + 16 + 512, 2 * 32 * 16 * 8),
    ),
    "depthwise": (lambda: F.conv1d(half(1, 6, 10), half(6, 1, 3), groups=6), (1, 120 + 36 + 96, 2 * 48 * 3)),
    "solve": (
        lambda: torch.linalg.solve_triangular(half(4, 4), half(4, 2), upper=False),
        (1, 32 + 16 + 16, 32),
    ),
    "embedding": (lambda: F.embedding(ids(3), half(1000, 8)), (1, 24 + 2 * 48, 0)),
    "bag": (lambda: F.embedding_bag(ids(6), half(1000, 8), ids(2), mode="sum"), (1, 96 + 48 + 16 + 32, 0)),
    "index_add_": (lambda: half(1000, 8).index_add_(0, ids(3), half(3, 8)), (1, 24 + 3 * 48, 0)),
    "index_put_": (lambda: half(1000, 8).index_put_((ids(3),), half(3, 8)), (1, 24 + 2 * 48, 0)),
    "scatter": (lambda: half(4, 100).scatter(1, ids(4, 1), half(4, 1)), (2, 1600 + 32 + 2 * 8, 0)),
    "many tensors": (lambda: torch._foreach_mul_([half(1) for _ in range(111)], 2), (2, 111 * 4, 0)),
    "many blocks": (lambda: torch._foreach_mul_([half(641, 65536)], 2), (3, 641 * 65536 * 4, 0)),
}


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_eager_operators_launches_bytes_and_flops_are_counted(name, mode):
    work, expected = OPERATORS[name]
    with mode():
        assert counted(work) == expected


def test_a_kernel_takes_the_longer_of_its_memory_time_and_its_compute_time():
    assert H100.kernel_seconds(Kernel("matmul", "mm", 28 * 10**8, 65 * 10**9)) == pytest.approx(1.002e-3)
    assert H100.kernel_seconds(Kernel("matmul", "mm", 1, 65 * 10**10)) == pytest.approx(1.002e-3)
    backward = Kernel("attention", "_flash_attention_backward", 1, 21 * 10**10)
    assert H100.kernel_seconds(backward) == pytest.approx(1.002e-3)
    assert replace(H100, flash_attention=3).kernel_seconds(backward) == pytest.approx(0.602e-3)


def test_fused_adamw_reads_four_tensors_and_writes_three():
    weight = torch.empty(1000, device="meta")
    weight.grad = torch.empty_like(weight)
    with WorkCounter() as counter:
        torch.optim.AdamW([weight], fused=True).step()
    assert counter.cost().kernels["optimizer", "_fused_adamw_"].bytes == 7 * 4000 + 4  # and the step's number


# Three queries on their own keys, then two queries at the end of five keys.
@pytest.mark.parametrize(("behind", "pairs"), [(None, 1 + 2 + 3 + 4 + 5), (1, 1 + 2 + 2 + 2 + 2)])
def test_attention_flops_count_only_unmasked_query_key_pairs(behind, pairs):
    q, k, v = half(5, 4, 8), half(8, 2, 8), half(8, 2, 8)
    with WorkCounter() as counter:
        offsets = torch.tensor([[0, 3, 2], [0, 3, 5]], device="meta").cumsum(1).int()
        sizes, window = (*offsets, 3, 5, 0.0, True), {"window_size_left": behind}
        out, lse, *state, _ = aten._flash_attention_forward(q, k, v, *sizes, False, **window)
        counter.lap()
        aten._flash_attention_backward(half(5, 4, 8), q, k, v, out, lse, *sizes, *state, **window)
    forward, backward = (lap.by_kind["attention"] for lap in counter.laps())
    assert (forward.flops, backward.flops) == (4 * pairs * 32, 10 * pairs * 32)
    assert forward.bytes >= 2 * 320 + 2 * 256


@pytest.mark.parametrize(("paged", "pairs"), [(False, 128 * (3 + 1) * 64), (True, 64 * (2 + 1) * 128)])
def test_decode_attention_reads_only_the_keys_in_use_but_computes_whole_tiles(paged, pairs):
    q, cache = half(16, 2, 128), half(8, 256, 2, 128) if paged else half(2048, 2, 128)
    with WorkCounter() as counter:  # the third sequence is padding, with no queries
        offsets, used = torch.tensor([[0, 2, 4, 4], [130, 5, 77, 0]], dtype=torch.int32, device="meta")
        options = {"seqused_k": used[:3]} | ({"block_table": offsets[:3, None]} if paged else {})
        aten._flash_attention_forward(
            q, cache, cache, offsets, offsets, 32, 256, 0.0, False, False, **options
        )
    total = counter.cost().by_kind["attention"]
    assert (total.bytes, total.flops) == (135 * 1024 + 4 * 2 * (512 + 4), 4 * pairs * 2 * 128)


def test_counting_attention_raises_if_its_cu_seqlens_were_overwritten_with_unknown_values():
    with WorkCounter(), pytest.raises(ValueError, match="cum_seq_q"):
        offsets = torch.tensor([0, 5], dtype=torch.int32).to("meta").add_(ids(2, dtype=torch.int32))
        aten._flash_attention_forward(*[half(5, 4, 8)] * 3, offsets, offsets, 5, 5, 0.0, True, False)


def test_reading_a_meta_tensor_gives_its_tracked_values_or_all_ones_if_unknown():
    with WorkCounter() as counter:
        assert torch.tensor([4, 5, 6]).to("meta")[1:].tolist() == [5, 6]
        assert (float(half(3).sum()), half(2).cpu().tolist()) == (1, [1, 1])
    assert counter.cost().syncs == 3


@torch.library.custom_op("padless::test_two_kernels", mutates_args=())
def two_kernels(x: Tensor) -> Tensor:
    return x.sin().cos()


two_kernels.register_fake(torch.empty_like)


def test_a_custom_operator_costs_as_much_as_the_operators_that_it_calls():
    assert counted(lambda: two_kernels(half(32))) == (2, 4 * 64, 0)


def test_fused_pointwise_operators_count_as_one_launch_at_any_sequence_length():
    def block(x, weight):
        return two_kernels(torch.cat([x.sin() * 2, x.cos()], 1).exp() @ weight)

    backend = CountingBackend()
    compiled = torch.compile(block, dynamic=True, backend=backend, options={"inplace_buffers": False})
    for tokens in (100, 300):
        with WorkCounter() as counter:
            assert compiled(half(tokens, 64), half(128, 16)).shape == (tokens, 16)
        kinds = {kind: (total.launches, total.bytes) for kind, total in counter.cost().by_kind.items()}
        # Only a GPU's rules fuse the concatenation.
        assert kinds["fused"] == (1, tokens * (64 + 128) * 2)
        assert (kinds["matmul"][0], kinds["eager"]) == (1, (2, 4 * tokens * 32))
    assert len(backend.schedules) == 1
    assert any("2147483647" in guard for guard in backend.schedules[0].guards)


def test_a_compiled_backward_pass_is_counted_as_recomputing_cheap_activations():
    compiled = torch.compile(lambda x: x.sin().sin(), dynamic=True, backend=CountingBackend())
    x = half(100, requires_grad=True)
    assert counted(lambda: compiled(x).backward(half(100))) == (2, (2 + 3) * 200, 0)


@pytest.mark.parametrize(("width", "reads"), [(4096, 1), (151936, 2)])
def test_softmax_is_counted_as_rereading_a_row_that_does_not_fit_in_the_l2_cache(width, reads):
    compiled = torch.compile(lambda x: x.log_softmax(-1), dynamic=False, backend=CountingBackend())
    assert counted(lambda: compiled(half(2048, width))) == (1, (reads + 1) * 2048 * width * 2, 0)


def test_computation_waits_for_collectives_only_at_stream_waits_and_syncs():
    def work(seconds):
        return 0, Kernel("eager", "", seconds)

    send = Collective("all_gather", 5, 2)
    trace = [(1, send), (1, Record("a")), (2, send), (2, Record("b")), work(3), (0, Wait("a")), (0, Lap())]
    trace += [work(1), (0, Wait("b")), work(2), (0, Sync()), (1, send), (1, Record("c")), (0, Wait("c"))]
    # The second collective queues behind the first, and the third cannot be issued before the sync.
    assert [(lap.seconds, lap.exposed_seconds) for lap in replay(trace, SLOW)] == [(5, 2), (12, 4 + 5)]
    ranks = [replay([work(first), (0, Lap()), work(second)], SLOW) for first, second in [(1, 4), (3, 2)]]
    assert slowest_rank_seconds(ranks) == 3 + 4


def two_passes_under_fsdp(rank, keep_gathered=False, wait_each_pass=True):
    with meta_ranks(rank, 8), torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(4)))
        mesh = init_device_mesh("meta", (8,))
        for unit in (*model, model):
            fully_shard(unit, mesh=mesh, reshard_after_forward=not keep_gathered)
        with WorkCounter() as counter:
            for last in (False, True):
                model.set_reshard_after_backward(last or not keep_gathered)
                model.set_is_last_backward(last or wait_each_pass)
                model(torch.empty(65536, 1024, requires_grad=True)).sum().backward()
    return counter


def test_fsdp_overlaps_all_communication_with_compute_except_at_the_start_and_end_of_a_pass():
    one = H100.collective_seconds(Collective("all_gather", 4 * 2**20, 8))
    counter = two_passes_under_fsdp(rank=3)
    cost = counter.cost()
    sent = {name: (total.launches, total.bytes / 2**22) for name, total in cost.collectives.items()}
    assert sent == {"all_gather": (16, 16), "reduce_scatter": (8, 8)}
    assert 4 * one <= cost.exposed_seconds + 1e-5 <= 7 * one  # of 24 collectives
    slow = counter.cost(replace(H100, link="pcie", pcie_bytes_per_s=1e8))
    assert slow.seconds == pytest.approx(sum(total.seconds for total in slow.collectives.values()), rel=0.01)

    assert two_passes_under_fsdp(0, keep_gathered=True).cost().collectives["all_gather"].launches == 4
    assert two_passes_under_fsdp(7, wait_each_pass=False).cost().exposed_seconds < cost.exposed_seconds


def test_a_device_context_still_applies_to_torch_tensor_after_counting():
    """`from_pretrained` relies on it, and would otherwise leave the rotary frequencies uninitialised."""
    _device_constructors.cache_clear()
    with WorkCounter(), torch.device("meta"):
        torch.empty(1)
    with torch.device("meta"):
        assert torch.tensor([]).is_meta


def test_every_torch_patch_of_the_cost_model_is_undone_after_an_error():
    def state():
        return torch.tensor, torch.accelerator.current_stream, hasattr(torch, "meta"), dict(os.environ)

    before = state()
    with pytest.raises(ZeroDivisionError), meta_ranks(1, 2) as ranks, WorkCounter() as counter:
        ranks.sum(half(100))
        raise ZeroDivisionError
    assert counter.cost().collectives["all_reduce"].bytes == 200
    assert state() == before and not dist.is_initialized()
