"""What a run keeps on each GPU, worked out from the model's config before any weights load."""

from dataclasses import dataclass, replace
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
from padless.model.lora.apply import add_lora
from padless.model.lora.experts import adapted_parameters
from padless.model.lora.nf4 import BYTES_A_WEIGHT
from padless.model.lora.quantize import layers_to_quantize, stored_nf4_config

MAX_TOKEN_BUDGET = 32768  # a pass's fixed work, such as adding up its gradients, is then about 2% of it
TOKEN_BUDGET_STEP = 256
USABLE = 0.93  # of a GPU's memory. The rest goes to CUDA itself, to NCCL and to the gaps between tensors
GIB = 2**30
IN_4_BITS = "hold the frozen weights in 4 bits"


class ParameterCount(NamedTuple):
    """Of parameters."""

    all: int
    trained: int
    linear: int = 0  # that NF4 holds, or would hold

    @classmethod
    def of(cls, parameters: set[nn.Parameter], linear: set[nn.Parameter]) -> "ParameterCount":
        kinds = parameters, {p for p in parameters if p.requires_grad}, parameters & linear
        return cls(*(sum(p.numel() for p in kind) for kind in kinds))

    def plain(self, quantised: bool) -> int:
        """Those that are held in the compute precision, and that FSDP shards."""
        return self.all - self.linear * quantised


class TeacherSize(NamedTuple):
    """Its parameters: those in 4 bits, and the others."""

    packed: int
    all: int
    root: int
    block: int

    @classmethod
    def of(cls, source: ModelConfig) -> "TeacherSize":
        model = build_meta_model(source, config := load_config(source))
        counts = _counts(model, _linear(model, config))
        quantised = bool(source.quantize or stored_nf4_config(config))
        return cls(counts[0].linear * quantised, *(count.plain(quantised) for count in counts))


@dataclass(frozen=True)
class MemoryEstimate:
    """Figures are bytes on one GPU. The trial microbatch has the last word on those of activations."""

    cfg: RunConfig
    text_config: Any
    model: ParameterCount
    root: ParameterCount  # what lies outside the blocks: the embeddings and the head
    block: ParameterCount  # the largest
    dtype: torch.dtype
    ranks: int
    generates: bool
    teachers: tuple[TeacherSize, ...] = ()
    quantised: bool = False
    adapted_experts: int = 0  # the weights of one block's experts, if they have adapters
    chunked_head: bool = True  # until the self-check says otherwise
    compiled: bool = False  # likewise
    stays_gathered: bool = False  # under FSDP, through all of an update's passes
    largest_example: int = 0  # its distinct tokens. A budget that holds it leaves little to keep
    prefix_tokens: int = 0  # at most, under a smaller budget

    @classmethod
    def from_config(
        cls, cfg: RunConfig, model_config: Any, dtype: torch.dtype, ranks: int, generates: bool
    ) -> "MemoryEstimate":
        model = build_meta_model(cfg.model, model_config).requires_grad_(not cfg.eval_only)
        linear, quantised = (
            _linear(model, model_config),
            bool(cfg.model.quantize or stored_nf4_config(model_config)),
        )
        if cfg.lora.rank and not cfg.eval_only:
            add_lora(model, cfg.lora, cfg.seed)
        teachers = tuple(map(TeacherSize.of, cfg.teachers.values()))
        text, counts = model_config.get_text_config(), _counts(model, linear)
        experts = max(
            (sum(map(torch.numel, adapted_parameters(each))) for each in transformer_blocks(model)), default=0
        )
        return cls(cfg, text, *counts, dtype, ranks, generates, teachers, quantised, experts)

    @property
    def state_bytes(self) -> int:
        """Weights, gradients and optimizer state at their peak, whatever the microbatch."""
        copied = self.model.plain(self.quantised) if self.generates and self._sharded else 0
        whole_copy = copied * self.dtype.itemsize
        return self._at_rest + max(self.update_bytes, whole_copy)

    @property
    def update_bytes(self) -> int:
        """The gradients, and what FSDP has gathered. Policy and critic take turns."""
        gradients = self._share(4 * self.model.trained)
        if not self._sharded:
            return gradients + self.teacher_bytes
        # The root and a block, each with the buffer that it came in, and their gradients in fp32.
        plain = self.root.plain(self.quantised) + self.block.plain(self.quantised)
        others = self.model.plain(self.quantised) - plain if self.stays_gathered else 0
        gathered = (2 * plain + others) * self.dtype.itemsize
        return gradients + gathered + 4 * (self.root.trained + 2 * self.block.trained) + self.teacher_bytes

    @property
    def teacher_bytes(self) -> int:
        """A teacher's chunk of logits, and what FSDP has gathered of it, its head among that."""
        if not self.teachers:
            return 0
        gathered = 2 * max(each.root + each.block for each in self.teachers) if self._sharded else 0
        return (gathered + CHUNK_LOGITS["cuda"]) * self.dtype.itemsize + 16 * BLOCK_LOGITS["cuda"]

    def activation_bytes(self, tokens: int) -> int:
        text, size = self.text_config, self.dtype.itemsize
        block = block_bytes(text, size, self.compiled)
        kept = text.hidden_size * size if self.cfg.train.gradient_checkpointing else block
        layers = 0 if self.cfg.eval_only else text.num_hidden_layers
        experts = 2 * self.adapted_experts * size  # with their adapters added, and the gradient of that sum
        return tokens * (layers * kept + 2 * block) + self._for_the_head(tokens) + self._unpacked + experts

    def _for_the_head(self, tokens: int) -> int:
        text, size = self.text_config, self.dtype.itemsize
        logits, weights = tokens * text.vocab_size, text.vocab_size * text.hidden_size
        is_trained = self.root.trained >= weights
        gradient = size * weights if is_trained else 0  # a microbatch's is whole before it joins the update's
        if not self.chunked_head:
            return 16 * logits + gradient
        chunk = min(logits, CHUNK_LOGITS["cuda"])
        if is_trained and size < 4 and logits > chunk:  # the chunks' gradients add up in fp32 first
            gradient += 4 * weights
        kept = logits if is_trained and not self.cfg.train.gradient_checkpointing else 0
        working = chunk * size if self.compiled else (8 + size) * min(logits, BLOCK_LOGITS["cuda"])
        return max(kept, chunk) * size + working + gradient

    def prefix_cache_bytes(self, budget: int, exclude_tokens: int = 0) -> int:
        """Keys and values that wait for later passes, and their gradients in fp32."""
        if self.largest_example <= budget:
            return 0
        text = self.text_config
        windows = attention_windows(text)
        if not self.compiled:  # which hides that some layers read another's keys
            windows = windows[: len(windows) - (getattr(text, "num_kv_shared_layers", None) or 0)]
        layers = sum(
            min(1, (window or budget) / budget) for window in windows
        )  # a window keeps a piece's end
        per_layer = 2 * attention_width(text, "num_key_value_heads") * (self.dtype.itemsize + 4)
        return int((self.prefix_tokens - exclude_tokens) * layers * per_layer)

    def token_budget(self, memory: int) -> int:
        room = USABLE * memory - self._at_rest - self.update_bytes

        def fits(tokens: int) -> bool:
            # What is kept is a worst case, which must not starve the budget before the trial has had its say.
            return self.activation_bytes(tokens) + min(self.prefix_cache_bytes(tokens), room / 2) <= room

        return next(filter(fits, range(MAX_TOKEN_BUDGET, 0, -TOKEN_BUDGET_STEP)), TOKEN_BUDGET_STEP)

    def keep_gathered_if_possible(self, memory: int) -> "MemoryEstimate":
        """With weights that stay gathered, if the microbatches that are left are large enough.

        A pass then moves half the bytes between ranks, which makes up for a budget of half the size.
        """
        microbatch, staying = self.cfg.microbatch, replace(self, stays_gathered=True)
        needed = microbatch.max_tokens or max(self.token_budget(memory) // 2, 2 * TOKEN_BUDGET_STEP)
        return (
            staying
            if self._sharded and staying.token_budget(memory) >= min(needed, MAX_TOKEN_BUDGET)
            else self
        )

    def __str__(self) -> str:
        what = "weights" if self.cfg.eval_only else "weights, gradients and optimizer state"
        return f"{self.state_bytes / GIB:,.1f} GiB of {what}{' on each GPU' if self.ranks > 1 else ''}"

    def advice(self, memory: int) -> str:
        ways = self.ways_to_fit(memory)
        fix = f"You can {', or '.join(ways)}." if ways else "Use a smaller model or a larger GPU."
        if not all(way.startswith(IN_4_BITS) for way in ways):
            return fix
        whole = ", since generation needs the whole model on each" if self.generates else ""
        if self.quantised:
            whole = ", since weights in 4 bits stay whole on each GPU"
        return f"LoRA, more GPUs and offload are not enough{whole}. {fix}"

    def ways_to_fit(self, memory: int) -> list[str]:
        """How else the run could hold its state in so much memory."""
        cfg, room, ways = self.cfg, USABLE * memory, []
        adapted, needs_lora = self, not (cfg.lora.rank or cfg.eval_only)
        if needs_lora:
            frozen = {name: getattr(self, name)._replace(trained=0) for name in ("model", "root", "block")}
            adapted = replace(self, cfg=replace(cfg, lora=replace(cfg.lora, rank=1)), **frozen)
            if adapted.state_bytes <= room:
                ways.append(
                    f"train LoRA adapters (lora=default needs about {adapted.state_bytes / GIB:,.1f} GiB)"
                )
        if not (ways or self.quantised) and (size := replace(adapted, quantised=True).state_bytes) <= room:
            how = "model.quantize=nf4" + " lora=default" * needs_lora
            ways.append(f"{IN_4_BITS} ({how} needs about {size / GIB:,.1f} GiB)")
        if cfg.distributed.name == "hsdp":
            for size in range(self._shard_size + 1, self.ranks):
                if self.ranks % size == 0 and self._with(shard_size=size).state_bytes <= room:
                    ways.append(f"shard over larger groups (distributed.shard_size={size})")
                    break
        fsdp = self._with(name="fsdp", shard_size=None)
        counts = sorted({self.ranks, *(2**power for power in range(11) if 2**power > self.ranks)})
        ranks = next((count for count in counts if replace(fsdp, ranks=count).state_bytes <= room), None)
        if ranks and (ranks > self.ranks or cfg.distributed.name != "fsdp"):
            how = "./launch.sh" if cfg.distributed.name == "fsdp" else "distributed=fsdp"
            ways.append(
                f"shard over {'more GPUs' if ranks > self.ranks else 'the GPUs'} ({ranks}, with {how})"
            )
        if not cfg.distributed.cpu_offload and fsdp._with(cpu_offload=True).state_bytes <= room:
            ways.append("offload to the host's memory (distributed.cpu_offload=true, with ./launch.sh)")
        return ways

    def _with(self, **distributed: Any) -> "MemoryEstimate":
        return replace(self, cfg=replace(self.cfg, distributed=replace(self.cfg.distributed, **distributed)))

    @property
    def _shard_size(self) -> int:
        return self.cfg.distributed.shard_size or self.ranks

    @property
    def _sharded(self) -> bool:
        return self.cfg.distributed.shards(self.ranks)

    @property
    def _unpacked(self) -> int:
        """One layer is unpacked at a time, and a block's are a bound on that."""
        return self.block.linear * self.quantised * self.dtype.itemsize

    @property
    def _at_rest(self) -> int:
        size, frozen = self.dtype.itemsize, self.model.plain(self.quantised) - self.model.trained
        # An fp32 master and Adam's two moments. FSDP casts as it gathers; otherwise the cast is kept.
        per_trained = 12 + (size if size < 4 and not self._sharded else 0)
        others = () if self.cfg.eval_only else getattr(getattr(self.cfg, "loss", None), "models", ())
        copies = 1 + ("critic" in others)
        learners = copies * (per_trained * self.model.trained + size * frozen)
        reference = size * self.model.all if "reference" in others and not self.cfg.lora.rank else 0
        shared = self._share(learners + reference + size * sum(each.all for each in self.teachers))
        packed = copies * self.model.linear * self.quantised + sum(each.packed for each in self.teachers)
        return shared + int(BYTES_A_WEIGHT * packed)  # which is neither sharded nor offloaded

    def _share(self, size: int) -> int:
        if not self._sharded:
            return size
        return 0 if self.cfg.distributed.cpu_offload else size // self._shard_size


def _linear(model: nn.Module, config: Any) -> set[nn.Parameter]:
    return {layer.weight for layer in layers_to_quantize(model, stored_nf4_config(config)).values()}


def _counts(
    model: nn.Module, linear: set[nn.Parameter]
) -> tuple[ParameterCount, ParameterCount, ParameterCount]:
    """Of the whole model, of its root, and of its largest block."""
    whole, by_block = (
        set(model.parameters()),
        [set(block.parameters()) for block in transformer_blocks(model)],
    )
    block = max((ParameterCount.of(each, linear) for each in by_block), default=ParameterCount(0, 0))
    return ParameterCount.of(whole, linear), ParameterCount.of(whole.difference(*by_block), linear), block


# MERGED: What one block keeps of a token for its backward pass, estimated from the model's config.


def block_bytes(text: Any, itemsize: int, compiled: bool) -> int:
    """`text` is the text config. The factors follow what traces on the meta device saved.

    A compiled block keeps little more than what its matrix products read and write. In eager mode its norms,
    of queries and keys too, keep fp32 copies beside that.
    """
    hidden, inner = text.hidden_size, _mlp_width(text)
    queries = attention_width(text, "num_attention_heads") or hidden
    if compiled:
        values = 4 * hidden + 3 * (queries + attention_width(text, "num_key_value_heads") + inner)
    else:
        values = 12 * hidden + 6 * queries + 4 * inner
    return itemsize * values + _plain_delta_rule_bytes(text)


def _mlp_width(text: Any) -> int:
    """Each expert that a token goes to also keeps a copy of the token, and its own output."""
    sizes = (getattr(text, name, None) for name in ("moe_intermediate_size", "intermediate_size"))
    inner = next((size for size in sizes if isinstance(size, int)), 4 * text.hidden_size)
    experts = getattr(text, "num_experts", None) or getattr(text, "num_local_experts", None)
    top_k = getattr(text, "num_experts_per_tok", None) if experts else None
    return top_k * (inner + 2 * text.hidden_size // 3) if isinstance(top_k, int) else inner


def _plain_delta_rule_bytes(text: Any) -> int:
    """What gated DeltaNet keeps of a token in fp32 without its kernel package, averaged over the layers."""
    if not hasattr(text, "linear_num_value_heads") or find_spec(PACKAGES[DeltaRule][0]):
        return 0
    width = text.linear_num_value_heads * text.linear_value_head_dim
    return 80 * width * text.layer_types.count("linear_attention") // len(text.layer_types)


def attention_width(text: Any, counted_by: str) -> int:
    """Of a token's queries or keys, averaged over the layers, since Gemma 4's differ."""
    widths = []
    for layer in text.per_layer_config if getattr(text, "is_heterogeneous", False) else [text]:
        heads = getattr(layer, "num_attention_heads", 0)
        dim = getattr(layer, "head_dim", None) or text.hidden_size // max(heads, 1)
        widths.append((getattr(layer, counted_by, None) or heads) * dim)
    return sum(widths) // len(widths)
