"""The pretend GPU catches the bugs that a real one would."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from accelerate.state import AcceleratorState, PartialState

from padless.engines.local.cuda_graphs import capture_graph
from padless.parallel.ranks import Ranks


def ones(*shape):
    return torch.ones(*shape, device="cuda")


def test_the_device_has_its_tensors_index_although_accelerate_gives_none_without_a_launcher(gpu):
    with (
        mock.patch.dict(PartialState._shared_state, clear=True),
        mock.patch.dict(AcceleratorState._shared_state, clear=True),
    ):
        ranks = Ranks()
        assert ranks.accelerator.device == torch.device("cuda") != ranks.device == ones(1).device


def test_mixing_cpu_and_simulated_gpu_tensors_raises_in_forward_and_in_backward(gpu):
    class Forgetful(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 2)
        backward = staticmethod(lambda _, gradient: gradient * torch.full((3,), 2.0))

    assert (ones(3) * torch.tensor(2.0)).is_cuda and ones(3).cpu().is_cpu
    for mistake in (
        lambda: ones(3) + torch.ones(3),
        lambda: torch.ones(3)[ones(1).long()],
        lambda: Forgetful.apply(ones(3).requires_grad_()).sum().backward(),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            mistake()
    with pytest.raises(TypeError, match="numpy"):
        ones(3).numpy()


@pytest.mark.parametrize(
    "wait",
    [lambda x: x * float(x[0]), lambda x: x[x > 0], lambda x: x[[0]], lambda x: x + torch.ones(3).cuda()],
)
def test_a_gpu_sync_is_counted_and_raises_during_cuda_graph_capture(wait, gpu):
    wait(ones(3))
    assert gpu.syncs.total() == 1
    with pytest.raises(RuntimeError, match="synchronizing"):
        capture_graph(wait, ones(3))


def test_a_cuda_graph_replay_keeps_the_python_constants_of_its_capture(gpu):
    factor = [2]
    replay = capture_graph(lambda x: x * factor[0], ones(2))
    factor[0] = 100
    assert replay(3 * ones(2)).tolist() == [6, 6]


@pytest.mark.parametrize("gpu", [{"gib": 2**-20}], indirect=True)
def test_the_simulated_gpu_raises_out_of_memory_and_recovers_when_tensors_are_freed(gpu):
    held = ones(200)
    with pytest.raises(torch.OutOfMemoryError):
        held * 2
    del held
    assert (gpu.used, len(ones(256))) == (0, 256)


def test_simulated_cudnn_attention_builds_one_execution_plan_per_input_shape(gpu):
    for length in (3, 4, 3):
        F.scaled_dot_product_attention(*ones(3, 1, 1, length, 8).bfloat16())
    assert len(gpu.cudnn_plans) == 2
