"""Estimates a run's GPU memory from the model's config, before any weights are loaded.

The estimate sets the default of `microbatch.max_tokens`, and suggests what to change when a run does not fit.
"""

from collections.abc import Iterable, Set
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import nn

from padless.config import ModelConfig, RunConfig
from padless.kernels.fused_head import BLOCK_LOGITS, CHUNK_LOGITS
from padless.kernels.recurrent.checks import PACKAGES
from padless.kernels.recurrent.recurrences import DeltaRule
from padless.model.blocks import transformer_blocks
from padless.model.limits import attention_windows
from padless.model.loading import build_meta_model, load_config
from padless.model.lora.apply import adapted_parameters, add_lora
from padless.model.lora.dora import dora_layers
from padless.model.lora.nf4 import BYTES_PER_WEIGHT, layers_to_quantize, stored_nf4_config
from padless.model.multimodal import drop_kept_towers
from padless.model.parameters import freeze
from padless.model.vision.features import GPU_BYTES
from padless.model.vision.tower import build_meta_tower

MAX_TOKEN_BUDGET = 32768  # at this size, a microbatch's fixed overhead is about 2% of its time
TOKEN_BUDGET_STEP = 256
USABLE = 0.93  # the usable fraction of a GPU's memory. The rest goes to CUDA, NCCL and fragmentation
GIB = 2**30
ADAMW_BYTES, ADAMW_8BIT_BYTES = 8.0, 2.05  # of optimizer state, per trained weight
IN_4_BITS = "hold the frozen weights in 4 bits"


class ParameterCount(NamedTuple):
    """The number of parameters in a model or in a part of it."""

    all: int
    trained: int
    linear: int = 0  # the weights that NF4 holds, or would hold

    def unquantized(self, quantized: bool) -> int:
        """Return the number of parameters that are held in the compute dtype, which FSDP shards."""
        return self.all - self.linear if quantized else self.all


NO_PARAMETERS = ParameterCount(0, 0)


class TeacherSize(NamedTuple):
    """The parameter counts of a distillation teacher.

    `packed` counts the weights in NF4. The other fields count unquantised weights: `all` of them, those
    outside the transformer blocks (`root`), and those of the largest `block`.
    """

    packed: int
    all: int
    root: int
    block: int
    tower: int = 0  # the weights of its vision tower, in a run with images

    @classmethod
    def from_source(cls, source: ModelConfig, has_images: bool = False) -> "TeacherSize":
        config = load_config(source)
        model, tower = _build_meta_parts(source, config, has_images)
        counts = _count_parameters(model, _quantizable_weights(model, config))
        quantized = bool(source.quantize or stored_nf4_config(config))
        whole, root, block = (count.unquantized(quantized) for count in counts)
        return cls(counts[0].linear if quantized else 0, whole, root, block, _count(tower.parameters()).all)


@dataclass(frozen=True)
class MemoryEstimate:
    """The bytes that a run needs on one GPU.

    Activation memory is approximate. A dummy microbatch measures it before training starts.
    """

    cfg: RunConfig
    text_config: Any
    model: ParameterCount
    root: ParameterCount  # what lies outside the blocks: the embeddings and the head
    block: ParameterCount  # the largest block
    dtype: torch.dtype
    ranks: int
    generates: bool
    teachers: tuple[TeacherSize, ...] = ()
    # For each trained model, the policy first and then any critics: its optimizer's bytes per trained weight.
    optimizer_bytes: tuple[float, ...] = (ADAMW_BYTES,)
    references: int = 0  # the frozen copies of the starting model that the recipe asks for
    moving_references: int = (
        0  # those of them that follow the policy, and so have its trained weights in fp32
    )
    tower: ParameterCount = NO_PARAMETERS  # the vision tower, in a run with images
    quantized: bool = False
    adapted_experts: int = 0  # the weights of one block's experts, if they have adapters
    dora_outputs: int = 0  # the summed widths of one block's DoRA layers, whose outputs are saved
    chunked_head: bool = True  # whether the LM head computes logits in chunks
    compiled: bool = False  # whether the blocks run under torch.compile
    stays_gathered: bool = False  # FSDP keeps the weights unsharded through an update's microbatches
    largest_example: int = 0  # in distinct tokens. A smaller budget splits it across microbatches
    prefix_tokens: int = 0  # the most tokens whose KV is kept between microbatches, under a smaller budget

    @classmethod
    def from_config(
        cls,
        cfg: RunConfig,
        model_config: Any,
        dtype: torch.dtype,
        ranks: int,
        generates: bool,
        has_images: bool = False,
    ) -> "MemoryEstimate":
        """Build the estimate from a copy of the model on the meta device. `ranks` is the world size.

        It assumes AdamW, and the critic or reference that the config's `loss` names.
        """
        model, tower = _build_meta_parts(cfg.model, model_config, has_images)
        model.requires_grad_(not cfg.eval_only)
        tower.requires_grad_(cfg.model.train_vision and not cfg.eval_only)
        linear = _quantizable_weights(model, model_config)
        quantized = bool(cfg.model.quantize or stored_nf4_config(model_config))
        if cfg.lora.rank:
            add_lora(model, cfg.lora, cfg.seed)
        freeze([model, tower], cfg.model.freeze)
        teachers = tuple(TeacherSize.from_source(source, has_images) for source in cfg.teachers.values())
        text, counts = model_config.get_text_config(), _count_parameters(model, linear)
        experts = [sum(map(torch.numel, adapted_parameters(block))) for block in transformer_blocks(model)]
        options: dict[str, Any] = {"quantized": quantized, "adapted_experts": max(experts, default=0)}
        widths = [sum(len(dora.weight) for _, dora in dora_layers(b)) for b in transformer_blocks(model)]
        options["dora_outputs"] = max(widths, default=0)
        others = () if cfg.eval_only else getattr(getattr(cfg, "loss", None), "models", ())
        options["optimizer_bytes"] = (ADAMW_BYTES,) * (2 if "critic" in others else 1)
        options["references"] = int("reference" in others)
        options["tower"] = _count(tower.parameters())
        return cls(cfg, text, *counts, dtype, ranks, generates, teachers, **options)

    @property
    def state_bytes(self) -> int:
        """The peak bytes of weights, gradients and optimizer state, which do not depend on the microbatch."""
        copied = self.model.unquantized(self.quantized) if self.generates and self._sharded else 0
        generation_copy = copied * self.dtype.itemsize
        return self._resident_bytes + max(self.update_bytes, generation_copy)

    @property
    def update_bytes(self) -> int:
        """The extra bytes during an update: gradients, and the weights that FSDP has gathered.

        A critic adds nothing here, because it and the policy are not updated at the same time.
        """
        gradients = self._per_rank(4 * self.model.trained)
        gradients += (4 + self.dtype.itemsize) * self.tower.trained  # whole: their sum, and one image's
        if not self._sharded:
            return gradients + self.teacher_bytes
        # FSDP has the root module and one block gathered at a time. Each counts twice, because of its
        # all-gather buffer, and also has fp32 gradients.
        plain = self.root.unquantized(self.quantized) + self.block.unquantized(self.quantized)
        others = self.model.unquantized(self.quantized) - plain if self.stays_gathered else 0
        gathered = (2 * plain + others) * self.dtype.itemsize
        return gradients + gathered + 4 * (self.root.trained + 2 * self.block.trained) + self.teacher_bytes

    @property
    def teacher_bytes(self) -> int:
        """The extra bytes during a teacher's forward pass: a chunk of logits, and its gathered weights."""
        if not self.teachers:
            return 0
        gathered = 2 * max(teacher.root + teacher.block for teacher in self.teachers) if self._sharded else 0
        return (gathered + CHUNK_LOGITS["cuda"]) * self.dtype.itemsize + 16 * BLOCK_LOGITS["cuda"]

    @property
    def feature_bytes(self) -> int:
        """The most bytes of images' features that the vision towers keep, with their fp32 gradients."""
        towers = self._num_towers + sum(bool(teacher.tower) for teacher in self.teachers)
        gradients = 4 // self.dtype.itemsize if self.tower.trained else 0
        return (towers + gradients) * GPU_BYTES

    def activation_bytes(self, tokens: int) -> int:
        """Return the peak activation memory of a forward and backward pass over `tokens` tokens."""
        text, size = self.text_config, self.dtype.itemsize
        block = block_bytes(text, size, self.compiled) + self.dora_outputs * size
        saved_per_layer = text.hidden_size * size if self.cfg.train.gradient_checkpointing else block
        layers = 0 if self.cfg.eval_only else text.num_hidden_layers
        experts = 2 * self.adapted_experts * size  # the experts plus their adapters, and that sum's gradient
        per_token = layers * saved_per_layer + 2 * block
        return tokens * per_token + self._head_bytes(tokens) + self._dequantized_bytes + experts

    def _head_bytes(self, tokens: int) -> int:
        """Return the peak bytes of the LM head's logits and gradient for a microbatch of `tokens`."""
        text, size = self.text_config, self.dtype.itemsize
        logits, weights = tokens * text.vocab_size, text.vocab_size * text.hidden_size
        is_trained = self.root.trained >= weights
        gradient = size * weights if is_trained else 0  # unsharded, until it is accumulated
        if not self.chunked_head:
            return 16 * logits + gradient
        chunk = min(logits, CHUNK_LOGITS["cuda"])
        if is_trained and size < 4 and logits > chunk:  # the chunks' gradients add up in fp32 first
            gradient += 4 * weights
        saved = logits if is_trained and not self.cfg.train.gradient_checkpointing else 0
        working = chunk * size if self.compiled else (8 + size) * min(logits, BLOCK_LOGITS["cuda"])
        return max(saved, chunk) * size + working + gradient

    def prefix_cache_bytes(self, budget: int, exclude_tokens: int = 0) -> int:
        """Return the bytes of attention keys and values, and their gradients, kept between microbatches.

        An example that does not fit in one microbatch of `budget` tokens is split, and its later microbatches
        attend to the keys and values of its earlier ones. `exclude_tokens` is a number of cached tokens that
        the caller has already accounted for.
        """
        if self.largest_example <= budget:
            return 0
        text = self.text_config
        windows = attention_windows(text)
        if not self.compiled:  # in eager mode, layers that share keys cache them once
            windows = windows[: len(windows) - (getattr(text, "num_kv_shared_layers", None) or 0)]
        # A sliding-window layer caches only the last `window` tokens of each microbatch.
        layers = sum(min(1, (window or budget) / budget) for window in windows)
        per_layer = 2 * attention_width(text, "num_key_value_heads") * (self.dtype.itemsize + 4)
        return int((self.prefix_tokens - exclude_tokens) * layers * per_layer)

    def token_budget(self, memory: int) -> int:
        """Return the largest `microbatch.max_tokens` that is estimated to fit in `memory` bytes."""
        room = USABLE * memory - self._resident_bytes - self.update_bytes - self.feature_bytes

        def fits(tokens: int) -> bool:
            # The estimate for cached prefixes is a worst case, so it counts for at most half of the free
            # memory. A dummy microbatch measures the real peak later.
            return self.activation_bytes(tokens) + min(self.prefix_cache_bytes(tokens), room / 2) <= room

        return next(filter(fits, range(MAX_TOKEN_BUDGET, 0, -TOKEN_BUDGET_STEP)), TOKEN_BUDGET_STEP)

    def keep_gathered_if_possible(self, memory: int) -> "MemoryEstimate":
        """Return the estimate with FSDP keeping weights gathered across microbatches, if that fits.

        It fits if `memory` still holds the user's `microbatch.max_tokens`, or by default half the tokens that
        it would hold otherwise. Each microbatch then moves half the bytes between ranks, which makes up for
        that.
        """
        microbatch, gathered = self.cfg.microbatch, replace(self, stays_gathered=True)
        needed = microbatch.max_tokens or max(self.token_budget(memory) // 2, 2 * TOKEN_BUDGET_STEP)
        if self._sharded and gathered.token_budget(memory) >= min(needed, MAX_TOKEN_BUDGET):
            return gathered
        return self

    def __str__(self) -> str:
        what = "weights" if self.cfg.eval_only else "weights, gradients and optimizer state"
        return f"{self.state_bytes / GIB:,.1f} GiB of {what}{' on each GPU' if self.ranks > 1 else ''}"

    def advice(self, memory: int) -> str:
        """Return the sentences that tell the user how to make the run fit in `memory` bytes."""
        ways = self.ways_to_fit(memory)
        fix = f"You can {', or '.join(ways)}." if ways else "Use a smaller model or a larger GPU."
        if not all(way.startswith(IN_4_BITS) for way in ways):
            return fix
        reason = ", since generation needs the whole model on each" if self.generates else ""
        if self.quantized:
            reason = ", since weights in 4 bits stay whole on each GPU"
        return f"LoRA, more GPUs and offload are not enough{reason}. {fix}"

    def ways_to_fit(self, memory: int) -> list[str]:
        """List the config changes that would fit the weights and optimizer state in `memory` bytes."""
        cfg, room, ways = self.cfg, USABLE * memory, []
        adapted, needs_lora = self, not (cfg.lora.rank or cfg.eval_only)
        if needs_lora and self.optimizer_bytes[0] == ADAMW_BYTES:
            in_8_bits = replace(self, optimizer_bytes=(ADAMW_8BIT_BYTES,) * len(self.optimizer_bytes))
            if (size := in_8_bits.state_bytes) <= room:
                ways.append(f"keep AdamW in 8 bits (optimizer=adamw_8bit needs about {size / GIB:,.1f} GiB)")
        if needs_lora:
            frozen = {name: getattr(self, name)._replace(trained=0) for name in ("model", "root", "block")}
            adapted = replace(self, cfg=replace(cfg, lora=replace(cfg.lora, rank=1)), **frozen)
            if (size := adapted.state_bytes) <= room:
                ways.append(f"train LoRA adapters (lora=default needs about {size / GIB:,.1f} GiB)")
        if not (ways or self.quantized) and (size := replace(adapted, quantized=True).state_bytes) <= room:
            how = "model.quantize=nf4 lora=default" if needs_lora else "model.quantize=nf4"
            ways.append(f"{IN_4_BITS} ({how} needs about {size / GIB:,.1f} GiB)")
        if cfg.distributed.name == "hsdp":
            for size in range(self._shard_size + 1, self.ranks):
                if self.ranks % size == 0 and self._with_distributed(shard_size=size).state_bytes <= room:
                    ways.append(f"shard over larger groups (distributed.shard_size={size})")
                    break
        fsdp = self._with_distributed(name="fsdp", shard_size=None)
        counts = sorted({self.ranks, *(2**power for power in range(11) if 2**power > self.ranks)})
        ranks = next((count for count in counts if replace(fsdp, ranks=count).state_bytes <= room), None)
        if ranks and (ranks > self.ranks or cfg.distributed.name != "fsdp"):
            how = "./launch.sh" if cfg.distributed.name == "fsdp" else "distributed=fsdp"
            gpus = "more GPUs" if ranks > self.ranks else "the GPUs"
            ways.append(f"shard over {gpus} ({ranks}, with {how})")
        if not cfg.distributed.cpu_offload and fsdp._with_distributed(cpu_offload=True).state_bytes <= room:
            ways.append("offload to the host's memory (distributed.cpu_offload=true, with ./launch.sh)")
        return ways

    def _with_distributed(self, **distributed: Any) -> "MemoryEstimate":
        return replace(self, cfg=replace(self.cfg, distributed=replace(self.cfg.distributed, **distributed)))

    @property
    def _shard_size(self) -> int:
        return self.cfg.distributed.shard_size or self.ranks

    @property
    def _sharded(self) -> bool:
        return self.cfg.distributed.shards(self.ranks)

    @property
    def _dequantized_bytes(self) -> int:
        """An upper bound on the bytes of NF4 weights that are dequantised at once: those of one block."""
        return self.block.linear * self.dtype.itemsize if self.quantized else 0

    @property
    def _resident_bytes(self) -> int:
        """The bytes held between updates: every model's weights, and the optimizer state."""
        size, frozen = self.dtype.itemsize, self.model.unquantized(self.quantized) - self.model.trained
        # A trained weight has an fp32 master copy. Without FSDP, a copy in the compute dtype is kept too.
        per_trained, copies = 4 + (size if size < 4 and not self._sharded else 0), len(self.optimizer_bytes)
        learners = copies * (per_trained * self.model.trained + size * frozen)
        learners += int(sum(self.optimizer_bytes) * self.model.trained)
        reference = 0 if self.cfg.lora.rank else self.references * size * self.model.all
        if self.cfg.lora.rank or size < 4:
            reference += self.moving_references * 4 * self.model.trained
        sharded = self._per_rank(learners + reference + size * sum(teacher.all for teacher in self.teachers))
        packed = sum(teacher.packed for teacher in self.teachers)
        if self.quantized:
            packed += copies * self.model.linear
        return sharded + self._tower_bytes + int(BYTES_PER_WEIGHT * packed)  # NF4 is whole on each GPU

    @property
    def _num_towers(self) -> int:
        """The copies of the policy's vision tower. While it is frozen, one serves all models."""
        if not self.tower.trained:
            return int(bool(self.tower.all))
        needs_starting_tower = self.references or len(self.optimizer_bytes) > 1
        return 1 + bool(needs_starting_tower) + self.moving_references

    @property
    def _tower_bytes(self) -> int:
        """The bytes of the vision towers, which are whole on each GPU, and of a trained one's fp32 state."""
        weights = self._num_towers * self.tower.all + sum(teacher.tower for teacher in self.teachers)
        per_trained = 4 * (1 + self.moving_references) + sum(self.optimizer_bytes[:1])
        return weights * self.dtype.itemsize + self._per_rank(int(per_trained * self.tower.trained))

    def _per_rank(self, size: int) -> int:
        """Return one GPU's share of `size` bytes that FSDP may shard or offload."""
        if not self._sharded:
            return size
        return 0 if self.cfg.distributed.cpu_offload else size // self._shard_size


def _build_meta_parts(source: ModelConfig, config: Any, has_images: bool) -> tuple[Any, nn.Module]:
    """Build the language model and the vision tower on the meta device. Without images it is empty."""
    model = build_meta_model(source, config)
    return (drop_kept_towers(model), build_meta_tower(source)) if has_images else (model, nn.Module())


def _count(parameters: Iterable[nn.Parameter], linear: Set[nn.Parameter] = frozenset()) -> ParameterCount:
    distinct = set(parameters)
    groups = distinct, {p for p in distinct if p.requires_grad}, distinct & linear
    return ParameterCount(*(sum(p.numel() for p in group) for group in groups))


def _quantizable_weights(model: nn.Module, config: Any) -> set[nn.Parameter]:
    """Return the weights that are stored in NF4, or that `model.quantize=nf4` would quantise."""
    return {layer.weight for layer in layers_to_quantize(model, stored_nf4_config(config)).values()}


def _count_parameters(
    model: nn.Module, linear: set[nn.Parameter]
) -> tuple[ParameterCount, ParameterCount, ParameterCount]:
    """Count the parameters of the whole model, of its root (outside the blocks), and of its largest block."""
    count = partial(_count, linear=linear)
    everything = set(model.parameters())
    by_block = [set(block.parameters()) for block in transformer_blocks(model)]
    largest_block = max(map(count, by_block), default=NO_PARAMETERS)
    return count(everything), count(everything.difference(*by_block)), largest_block


def block_bytes(text: Any, itemsize: int, compiled: bool) -> int:
    """Estimate the bytes per token that one block saves for its backward pass.

    `text` is the text config. The factors come from tracing blocks on the meta device. A compiled block saves
    little more than the inputs and outputs of its matmuls. In eager mode its norms, including those of
    queries and keys, also save fp32 copies.
    """
    hidden, inner = text.hidden_size, _mlp_width(text)
    queries = attention_width(text, "num_attention_heads") or hidden
    if compiled:
        values = 4 * hidden + 3 * (queries + attention_width(text, "num_key_value_heads") + inner)
    else:
        values = 12 * hidden + 6 * queries + 4 * inner
    return itemsize * values + _plain_delta_rule_bytes(text)


def _mlp_width(text: Any) -> int:
    """Return the MLP width to use in estimating a token's activation memory.

    For an MoE it covers all of the token's active experts, including the inputs and outputs that they save.
    """
    sizes = (getattr(text, name, None) for name in ("moe_intermediate_size", "intermediate_size"))
    inner = next((size for size in sizes if isinstance(size, int)), 4 * text.hidden_size)
    experts = getattr(text, "num_experts", None) or getattr(text, "num_local_experts", None)
    top_k = getattr(text, "num_experts_per_tok", None) if experts else None
    return top_k * (inner + 2 * text.hidden_size // 3) if isinstance(top_k, int) else inner


def _plain_delta_rule_bytes(text: Any) -> int:
    """Return the activation bytes per token of gated DeltaNet in pure PyTorch, averaged over layers.

    The result is 0 for other models, or if the package with DeltaNet's fast kernels is installed.
    """
    if not hasattr(text, "linear_num_value_heads") or find_spec(PACKAGES[DeltaRule][0]):
        return 0
    width = text.linear_num_value_heads * text.linear_value_head_dim
    return 80 * width * text.layer_types.count("linear_attention") // len(text.layer_types)


def attention_width(text: Any, heads_key: str) -> int:
    """Return heads x head_dim, averaged over the layers, since Gemma 4's layers differ.

    `text` is the text config, and `heads_key` is "num_attention_heads" or "num_key_value_heads".
    """
    widths = []
    for layer in text.per_layer_config if getattr(text, "is_heterogeneous", False) else [text]:
        heads = getattr(layer, "num_attention_heads", 0)
        dim = getattr(layer, "head_dim", None) or text.hidden_size // max(heads, 1)
        widths.append((getattr(layer, heads_key, None) or heads) * dim)
    return sum(widths) // len(widths)
