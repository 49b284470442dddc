"""Where a model's weights live: whole on every rank, or sharded by FSDP2.

Either way the optimizer holds fp32 masters, the model computes in `dtype`, and gradients add up in fp32.
"""

import copy
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Generic, TypeVar, cast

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
from torch.distributed.tensor import DTensor

from padless.kernels.cpu.linear import install_cpu_linear
from padless.model.blocks import (
    cast_multiplied_buffers,
    move_buffers,
    move_quantized_layers,
    replace_parameters,
    transformer_blocks,
)
from padless.model.heads import WITH_WEIGHTS, Policy, Scorer
from padless.parallel.ranks import Ranks

S = TypeVar("S", bound=Scorer)


def local_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class ReplicatedModel(Generic[S]):
    """One process, or data parallelism with one all-reduce an update."""

    sharded = False
    loss_scale = 1
    refresh_count = 0  # calls of `refresh`, by which an engine knows that its copy is old

    def __init__(self, module: S, ranks: Ranks, dtype: torch.dtype) -> None:
        self.module, self.ranks, self.dtype = module, ranks, dtype
        self.masters: dict[str, Tensor] = {}

        def place(name: str, stored: nn.Parameter) -> Tensor:
            if stored.requires_grad and dtype != torch.float32:
                self.masters[name] = stored.detach().to(ranks.device, torch.float32, copy=True)
            return stored.detach().to(ranks.device, dtype, copy=True)

        replace_parameters(module, place)
        _place_all_but_parameters(module, ranks.device, dtype)
        for name, parameter in module.named_parameters():
            if name in self.masters:
                parameter.register_post_accumulate_grad_hook(partial(_move_gradient, self.masters[name]))
            elif parameter.requires_grad:
                self.masters[name] = parameter

    def before_backward(self, is_last: bool) -> None:
        """No backward pass talks to other ranks."""

    def sum_gradients(self, gradients: list[Tensor]) -> None:
        for gradient in gradients:
            self.ranks.sum(gradient)

    @torch.no_grad()
    def refresh(self) -> None:
        """Call when the masters have changed: the one cast of an update."""
        self.refresh_count += 1
        if self.dtype != torch.float32:
            parameters = dict(self.module.named_parameters())
            if self.masters:
                torch._foreach_copy_([parameters[name] for name in self.masters], [*self.masters.values()])

    def release(self) -> None:
        """Nothing is gathered."""

    @contextmanager
    def unsharded(self) -> Iterator[S]:
        yield self.module

    @contextmanager
    def for_memory_trial(self, ballast: int) -> Iterator[S]:
        """The model, with `ballast` bytes held beside it. Its gradients are dropped afterwards."""
        try:
            held = torch.empty(ballast, dtype=torch.uint8, device=self.ranks.device)
            yield self.module
            del held
        finally:
            for tensor in (*self.module.parameters(), *self.masters.values()):
                tensor.grad = None


def _place_all_but_parameters(module: Scorer, device: torch.device, dtype: torch.dtype) -> None:
    move_buffers(module, device, dtype)
    cast_multiplied_buffers(module.model, dtype)
    move_quantized_layers(module, device, dtype)
    if device.type == "cpu":
        install_cpu_linear(module)


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None


class ShardedModel(Generic[S]):
    """FSDP2, block by block. A rank reads only its own rows of each stored tensor.

    Each run of `shard_size` ranks holds one replica. By default all ranks share one. Weights in 4 bits stay
    whole on every rank.
    """

    sharded = True
    refresh_count = 0

    def __init__(
        self, module: S, ranks: Ranks, dtype: torch.dtype, cpu_offload: bool, shard_size: int | None = None
    ) -> None:
        self.module, self.ranks, self.dtype = module, ranks, dtype
        self.shard_size = shard_size or ranks.size
        self.replicas = ranks.size // self.shard_size
        self.loss_scale = ranks.size  # FSDP averages gradients over all ranks, and a loss is a sum
        # FSDP keeps a sum that waits for other replicas on the device, which offload has to leave free.
        self._reduces_once = self.replicas > 1 and not cpu_offload
        stored = dict(module.named_parameters())
        _place_all_but_parameters(module, ranks.device, dtype)
        replace_parameters(
            module, lambda _, p: p.detach().to("meta", torch.float32 if p.requires_grad else dtype)
        )
        self._skeleton = copy.deepcopy(module)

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
                rows = -(-len(parameter) // self.shard_size)
                first = ranks.rank % self.shard_size * rows
                parameter.to_local().copy_(stored.pop(name)[first : first + rows])
        self.masters: dict[str, Tensor] = {n: p for n, p in module.named_parameters() if p.requires_grad}

    def keep_gathered(self, stays_gathered: bool) -> None:
        """Whether weights are gathered once for all the passes of an update or a scoring, or in each pass."""
        cast(FSDPModule, self.module).set_reshard_after_backward(not stays_gathered)
        for block in transformer_blocks(self.module):
            cast(FSDPModule, block).set_reshard_after_forward(not stays_gathered, recurse=False)

    def before_backward(self, is_last: bool) -> None:
        """Only an update's last pass waits for its reductions, so the others' overlap with the next pass.

        Only that one sums over replicas, too, and with that hands the masters their gradients. It must reach
        the same parameters as the earlier ones, as FSDP already asks of every rank's passes.
        """
        root = cast(FSDPModule, self.module)
        root.set_is_last_backward(is_last)
        if self._reduces_once:
            root.set_requires_all_reduce(is_last)

    def sum_gradients(self, gradients: list[Tensor]) -> None:
        """The backward passes have reduced them already, which keeps them sharded while they add up."""

    def refresh(self) -> None:
        """The next forward pass gathers and casts the masters anew."""
        self.refresh_count += 1

    def release(self) -> None:
        """Drop the weights that are still gathered, which the optimizer's step would leave stale."""
        for part in self.module.modules():
            if isinstance(part, FSDPModule):
                part.reshard()

    @contextmanager
    def unsharded(self) -> Iterator[S]:
        """A plain copy in the compute precision, so that ranks can generate without waiting on each other."""
        self.ranks.barrier()  # a shard group would not wait as long for a late rank
        shards = dict(self.module.named_parameters())
        with self._filled(
            lambda name, _: unshard_tensor(shards[name], self.ranks.device, self.dtype)
        ) as model:
            yield model

    @contextmanager
    def for_memory_trial(self, ballast: int) -> Iterator[S]:
        """A stand-in with the same activations and no collectives. All its weights overlap in the ballast."""
        size = max(ballast // self.dtype.itemsize, *(p.numel() for p in self._skeleton.parameters()))
        zeros = torch.zeros(size, dtype=self.dtype, device=self.ranks.device)
        with self._filled(lambda _, parameter: zeros[: parameter.numel()].view(parameter.shape)) as model:
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))
            yield model

    @contextmanager
    def _filled(self, weight: Callable[[str, nn.Parameter], Tensor]) -> Iterator[S]:
        replace_parameters(self._skeleton, weight)
        if isinstance(self.module, Policy):  # whose settings may have changed since the copy was made
            cast(Policy, self._skeleton).head = self.module.head
        try:
            yield self._skeleton
        finally:
            replace_parameters(self._skeleton, lambda _, parameter: parameter.detach().to("meta"))


ParallelModel = ReplicatedModel[S] | ShardedModel[S]


def unshard_tensor(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Collective, if the tensor is sharded."""
    tensor = tensor.detach().to(device, dtype)
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _shard(
    module: nn.Module, ranks: Ranks, dtype: torch.dtype, cpu_offload: bool, parallelism: ParallelismConfig
) -> None:
    # Accelerate would not shard on a CPU. Handed the plugin and a mesh, its FSDP2 path runs on any device.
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
    names = tuple(parallelism.fsdp_dim_names)  # without the replicas' if there is one
    shape = (parallelism.dp_replicate_size, parallelism.dp_shard_size)[-len(names) :]
    state.parallelism_config, state.device_mesh = parallelism, _mesh(ranks.device.type, shape, names)
    if head := _separate_head(module):
        # In FSDP's root it would be gathered before the first block and reduced after it, with nothing to
        # overlap. It stays gathered, since its backward pass follows at once.
        offload = state.fsdp_plugin.cpu_offload or OffloadPolicy()
        policies = {"mp_policy": state.fsdp_plugin.mixed_precision_policy, "offload_policy": offload}
        fully_shard(head, mesh=state.device_mesh, reshard_after_forward=False, **policies)
        setattr(head, WITH_WEIGHTS, operator.call)
        register_fsdp_forward_method(head, WITH_WEIGHTS)
    fsdp2_prepare_model(ranks.accelerator, module)


def _separate_head(module: nn.Module) -> nn.Module | None:
    """The layer of the chunked head, unless it shares a weight with the embedding."""
    if not (isinstance(module, Policy) and module.head):
        return None
    head = module.model.get_output_embeddings()
    uses = Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
    return head if all(uses[parameter] == 1 for parameter in head.parameters()) else None


@cache  # each mesh opens process groups of its own, and NCCL's take GPU memory
def _mesh(device_type: str, shape: tuple[int, ...], names: tuple[str, ...]) -> DeviceMesh:
    """`ParallelismConfig.build_device_mesh` leaves out a dimension of one rank, which offload needs."""
    return init_device_mesh(device_type, shape, mesh_dim_names=names)
