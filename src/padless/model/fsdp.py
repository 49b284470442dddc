"""Places a model on the ranks of a run: replicated on each, or sharded by FSDP2.

Either way the optimizer updates fp32 master weights, the model computes in `dtype`, and gradients accumulate
in fp32.
"""

import copy
import math
import operator
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, Generic, TypeVar, cast

import torch
from accelerate import FullyShardedDataParallelPlugin, ParallelismConfig
from accelerate.utils import fsdp2_prepare_model
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor, distribute_tensor

from padless.kernels.cpu.linear import install_cpu_linear
from padless.model.blocks import (
    cast_multiplied_buffers,
    move_buffers,
    move_quantized_layers,
    pin_experts_kernel,
    replace_parameters,
    transformer_blocks,
)
from padless.model.heads import WITH_WEIGHTS, Policy, Scorer
from padless.model.lora.apply import merge_expert_adapters
from padless.model.lora.dora import cache_dora_norms
from padless.parallel.device import free_gpu_memory
from padless.parallel.ranks import Ranks

if TYPE_CHECKING:
    from padless.model.vision.training import TrainedTower

S = TypeVar("S", bound=Scorer)

MERGED_EXPERTS_CPU_BYTES = 2**31  # on a GPU, the merged copies may take half of the free memory


class ParallelModel(ABC, Generic[S]):
    """A model on the ranks of a run, with its master weights: a `ReplicatedModel` or a `ShardedModel`."""

    sharded: bool

    def __init__(self, module: S, ranks: Ranks, dtype: torch.dtype) -> None:
        self.module, self.ranks, self.dtype = module, ranks, dtype
        self.masters: dict[str, Tensor] = {}  # the trained parameters in fp32, by name
        self.loss_scale = 1  # a loss is multiplied by this, so that its gradient is summed over ranks
        self.refresh_count = 0  # an engine compares this to tell whether its copy of the weights is stale
        self.tower: TrainedTower | None = None  # a vision tower whose weights are among the `masters`

    @property
    def modules(self) -> list[nn.Module]:
        """The model, followed by any vision tower that is trained with it."""
        return [self.module, self.tower.tower] if self.tower else [self.module]

    def add_tower(self, tower: "TrainedTower") -> None:
        """Train a vision tower along with the model. Call it before the optimizer is built."""
        self.tower = tower
        self.masters |= tower.masters

    def place(self, tensor: Tensor) -> Tensor:
        """Return a copy of a tensor that all ranks have, on the masters' device and sharded as they are."""
        return tensor.to(self.ranks.device, copy=True)

    def place_gradient(self, gradient: Tensor) -> Tensor:
        """Turn this rank's gradient of a whole weight outside the module into a `grad` for its master."""
        return gradient

    def before_backward(self, is_last: bool) -> None:
        """Prepare for a microbatch's backward pass. `is_last` marks the last before the optimizer step."""

    def sum_gradients(self, gradients: list[Tensor]) -> None:
        """Sum the master weights' gradients over all ranks in place.

        Under FSDP this does nothing, since every backward pass has already reduced its gradients.
        """

    def refresh(self) -> None:
        """Make the model compute with the current master weights. Call this whenever they have changed."""
        self.refresh_count += 1
        if self.tower:
            self.tower.refresh()

    def release(self) -> None:
        """Free any weights that FSDP still has gathered, which an optimizer step would leave stale."""

    def unshard(self, tensor: Tensor) -> Tensor:
        """Return one of the model's tensors in full, in the compute dtype.

        If the tensor is sharded, all ranks must call this.
        """
        return unshard_tensor(tensor, self.ranks.device, self.dtype)

    @abstractmethod
    def unsharded(self, into: Mapping[str, Tensor] | None = None) -> AbstractContextManager[S]:
        """Provide the model with all its weights on this rank, so that it can run without collectives.

        `into` may have the parameters that an earlier call provided. The weights then keep their addresses.
        """

    @contextmanager
    def for_generation(self, into: Mapping[str, Tensor] | None = None) -> Iterator[S]:
        """Provide the model as `unsharded` does, with any adapters of experts merged if there is room."""
        device = self.ranks.device
        room = free_gpu_memory(device) / 2 if device.type == "cuda" else MERGED_EXPERTS_CPU_BYTES
        with (
            self.unsharded(into) as model,
            merge_expert_adapters(model, self.sharded, room),
            cache_dora_norms(model),
        ):
            yield model

    @abstractmethod
    def for_memory_trial(self, ballast: int) -> AbstractContextManager[S]:
        """Provide a model for the dummy microbatch that measures peak memory before training.

        `ballast` extra bytes are allocated meanwhile, in place of memory that real training will hold. The
        model runs without collectives, and its gradients are discarded.
        """


class ReplicatedModel(ParallelModel[S]):
    """A full copy of the model on every rank. Gradients are all-reduced once in each update."""

    sharded = False

    def __init__(self, module: S, ranks: Ranks, dtype: torch.dtype) -> None:
        super().__init__(module, ranks, dtype)

        def move_to_device(name: str, loaded: nn.Parameter) -> Tensor:
            if loaded.requires_grad and dtype != torch.float32:
                self.masters[name] = loaded.detach().to(ranks.device, torch.float32, copy=True)
            return loaded.detach().to(ranks.device, dtype, copy=True)

        replace_parameters(module, move_to_device)
        _prepare_for_device(module, ranks.device, dtype)
        for name, parameter in module.named_parameters():
            if name in self.masters:
                parameter.register_post_accumulate_grad_hook(
                    partial(_move_grad_to_master, self.masters[name])
                )
            elif parameter.requires_grad:
                self.masters[name] = parameter

    def sum_gradients(self, gradients: list[Tensor]) -> None:
        for gradient in gradients:
            self.ranks.sum(gradient)

    @torch.no_grad()
    def refresh(self) -> None:
        super().refresh()
        if self.dtype == torch.float32:
            return
        if trained := {name: p for name, p in self.module.named_parameters() if name in self.masters}:
            torch._foreach_copy_([*trained.values()], [self.masters[name] for name in trained])

    @contextmanager
    def unsharded(self, into: Mapping[str, Tensor] | None = None) -> Iterator[S]:
        yield self.module

    @contextmanager
    def for_memory_trial(self, ballast: int) -> Iterator[S]:
        try:
            allocation = torch.empty(ballast, dtype=torch.uint8, device=self.ranks.device)
            yield self.module
            del allocation
        finally:
            for tensor in (*self.module.parameters(), *self.masters.values()):
                tensor.grad = None


class ShardedModel(ParallelModel[S]):
    """A model sharded by FSDP2, block by block. Each rank reads only its shard of the loaded weights.

    Each group of `shard_size` consecutive ranks holds one replica, and by default all ranks form one group.
    NF4 weights are not sharded.
    """

    sharded = True

    def __init__(
        self, module: S, ranks: Ranks, dtype: torch.dtype, cpu_offload: bool, shard_size: int | None = None
    ) -> None:
        super().__init__(module, ranks, dtype)
        self.shard_size = shard_size or ranks.size
        self.replicas = ranks.size // self.shard_size
        self.loss_scale = ranks.size  # FSDP averages gradients over all ranks, and a loss is a sum
        # HSDP can all-reduce over replicas once per update and not per microbatch. But the partial gradients
        # then stay on the GPU, which would defeat CPU offload.
        self._defers_all_reduce = self.replicas > 1 and not cpu_offload
        loaded = dict(module.named_parameters())
        _prepare_for_device(module, ranks.device, dtype)
        replace_parameters(
            module, lambda _, p: p.detach().to("meta", torch.float32 if p.requires_grad else dtype)
        )
        self._skeleton = copy.deepcopy(module)  # without FSDP, and with its parameters on the meta device

        parallelism = ParallelismConfig(dp_replicate_size=self.replicas, dp_shard_size=self.shard_size)
        _shard(module, ranks, dtype, cpu_offload, parallelism)
        buffers = dict(module.named_buffers(remove_duplicate=False))
        module.to_empty(device="cpu" if cpu_offload else ranks.device)
        for path, buffer in buffers.items():
            owner, _, name = path.rpartition(".")
            setattr(module.get_submodule(owner), name, buffer)
        with torch.no_grad():
            for name, parameter in module.named_parameters():
                assert isinstance(parameter, DTensor), f"{name} was not sharded"
                rows = math.ceil(len(parameter) / self.shard_size)
                first = ranks.rank % self.shard_size * rows
                parameter.to_local().copy_(loaded.pop(name)[first : first + rows])
        self.masters = {name: p for name, p in module.named_parameters() if p.requires_grad}

    def place(self, tensor: Tensor) -> Tensor:
        return place_like(next(self.module.parameters()), tensor).clone()  # a view would keep the whole

    def place_gradient(self, gradient: Tensor) -> Tensor:
        return self.place(self.ranks.sum(gradient).div_(self.loss_scale))

    def keep_gathered(self, stays_gathered: bool) -> None:
        """Set whether FSDP keeps the weights gathered from one microbatch to the next.

        That takes more memory, and saves all-gathers.
        """
        cast(FSDPModule, self.module).set_reshard_after_backward(not stays_gathered)
        for block in transformer_blocks(self.module):
            cast(FSDPModule, block).set_reshard_after_forward(not stays_gathered, recurse=False)

    def before_backward(self, is_last: bool) -> None:
        """Tell FSDP whether this is the last backward pass before the optimizer step.

        Only the last backward pass waits for the gradient reductions, so earlier reductions overlap with the
        next microbatch. Under HSDP only the last one all-reduces over replicas, so it must use the same
        parameters as the earlier ones.
        """
        root = cast(FSDPModule, self.module)
        root.set_is_last_backward(is_last)
        if self._defers_all_reduce:
            root.set_requires_all_reduce(is_last)

    def release(self) -> None:
        for submodule in self.module.modules():
            if isinstance(submodule, FSDPModule):
                submodule.reshard()

    @contextmanager
    def unsharded(self, into: Mapping[str, Tensor] | None = None) -> Iterator[S]:
        """Provide a gathered copy without FSDP, on which each rank can generate independently.

        The copy is in the compute dtype. All ranks must call this.
        """
        self.ranks.barrier()  # a shard group's own timeout is too short for a late rank
        shards = dict(self.module.named_parameters())

        def gather(name: str, _: Tensor) -> Tensor:
            weight = self.unshard(shards[name])
            return into[name].detach().copy_(weight) if into else weight

        with self._fill_skeleton(gather) as model:
            yield model

    @contextmanager
    def for_memory_trial(self, ballast: int) -> Iterator[S]:
        """Provide a copy without FSDP for the dummy microbatch that measures peak memory.

        Its activations have the real sizes. Its weights are all views of one tensor of zeros, of at least
        `ballast` bytes, which stands for the memory that real training will hold.
        """
        size = max(ballast // self.dtype.itemsize, *(p.numel() for p in self._skeleton.parameters()))
        zeros = torch.zeros(size, dtype=self.dtype, device=self.ranks.device)
        with self._fill_skeleton(lambda _, p: zeros[: p.numel()].view(p.shape)) as model:
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
            yield model

    @contextmanager
    def _fill_skeleton(self, make_weight: Callable[[str, nn.Parameter], Tensor]) -> Iterator[S]:
        """Provide a copy of the model without FSDP, whose weights are `make_weight(name, parameter)`."""
        replace_parameters(self._skeleton, make_weight)
        if isinstance(self.module, Policy):  # its head's settings may have changed since the copy was made
            cast(Policy, self._skeleton).head = self.module.head
        try:
            yield self._skeleton
        finally:
            replace_parameters(self._skeleton, lambda _, parameter: parameter.detach().to("meta"))


def local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a `DTensor`, or a plain tensor as it is."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def place_like(like: Tensor, tensor: Tensor) -> Tensor:
    """Return a tensor that all ranks have, on the device of `like` and sharded as it is."""
    if isinstance(like, DTensor):
        tensor = distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)
    return tensor.to(local_shard(like).device)


def zeros_sharded_like(tensor: Tensor, columns: int) -> Tensor:
    """Return zeros that are sharded as `tensor` is, and have its shape except for the last dimension."""
    local = local_shard(tensor)
    zeros = local.new_zeros(*local.shape[:-1], columns)
    if not isinstance(tensor, DTensor):
        return zeros
    full = torch.empty(*tensor.shape[:-1], columns, device="meta")
    mesh, placements = tensor.device_mesh, tensor.placements
    sharded = DTensor.from_local(zeros, mesh, placements, shape=full.shape, stride=full.stride())
    return sharded.to(local.device)  # under CPU offload, `from_local` has moved it to the GPU


def unshard_tensor(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return the full tensor, detached, with this device and dtype.

    If it is a `DTensor`, all ranks must call this.
    """
    tensor = tensor.detach().to(device, dtype)
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _prepare_for_device(module: Scorer, device: torch.device, dtype: torch.dtype) -> None:
    """Move the model's buffers and NF4 weights to the device, and select the kernels that suit it."""
    move_buffers(module, device, dtype)
    cast_multiplied_buffers(module.model, dtype)
    move_quantized_layers(module, device, dtype)
    pin_experts_kernel(module.model, device, dtype)
    if device.type == "cpu":
        install_cpu_linear(module)


def _move_grad_to_master(master: Tensor, parameter: Tensor) -> None:
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None


def _shard(
    module: nn.Module, ranks: Ranks, dtype: torch.dtype, cpu_offload: bool, parallelism: ParallelismConfig
) -> None:
    """Apply FSDP2 in place to each transformer block, to an untied LM head, and to the whole model."""
    # Accelerate's `prepare` does not shard on a CPU. Calling its FSDP2 function directly, with a plugin and a
    # mesh, works on any device.
    state = ranks.accelerator.state
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=sorted({type(block).__name__ for block in transformer_blocks(module)}),
        reshard_after_forward=True,
        mixed_precision_policy=MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
        cpu_offload=CPUOffloadPolicy(pin_memory=ranks.device.type == "cuda") if cpu_offload else False,
        cpu_ram_efficient_loading=False,
    )
    names = tuple(parallelism.fsdp_dim_names)  # has no replica dimension if there is only one replica
    shape = (parallelism.dp_replicate_size, parallelism.dp_shard_size)[-len(names) :]
    state.parallelism_config, state.device_mesh = parallelism, _mesh(ranks.device.type, shape, names)
    if head := _find_untied_head(module):
        # Shard the LM head separately. As a part of the root module it would be gathered before the first
        # block and reduced after it, with no compute to overlap. It is not resharded after forward, since its
        # backward pass follows at once.
        offload = state.fsdp_plugin.cpu_offload or OffloadPolicy()
        policies = {"mp_policy": state.fsdp_plugin.mixed_precision_policy, "offload_policy": offload}
        fully_shard(head, mesh=state.device_mesh, reshard_after_forward=False, **policies)
        setattr(head, WITH_WEIGHTS, operator.call)
        register_fsdp_forward_method(head, WITH_WEIGHTS)
    fsdp2_prepare_model(ranks.accelerator, module)


def _find_untied_head(module: nn.Module) -> nn.Module | None:
    """Return a policy's LM head if it computes logits in chunks and is not tied to the embedding."""
    if not (isinstance(module, Policy) and module.head):
        return None
    head = module.model.get_output_embeddings()
    uses = Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
    return head if all(uses[parameter] == 1 for parameter in head.parameters()) else None


@cache  # each mesh opens process groups of its own, and NCCL's take GPU memory
def _mesh(device_type: str, shape: tuple[int, ...], names: tuple[str, ...]) -> DeviceMesh:
    """Build the device mesh. Accelerate's builder drops a dimension of size 1, which CPU offload needs."""
    return init_device_mesh(device_type, shape, mesh_dim_names=names)
