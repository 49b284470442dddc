"""An export is the source's folder with the trained tensors replaced, so it opens wherever the source did."""

import copy
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from padless.checkpoints import config_edits
from padless.checkpoints.export_adapter import ExportedAdapter, adapted_towers
from padless.checkpoints.model_files import ModelFiles, write_files
from padless.config import LoraConfig, ModelConfig
from padless.errors import UserError, first_line
from padless.model.blocks import replace_parameters
from padless.model.identity import (
    ModelIdentity,
    base_identity,
    describe_difference,
    identify_model,
    pin_source,
)
from padless.model.loading import (
    PRECISIONS,
    apply_adapters_and_tokens,
    build_meta_model,
    is_quantized,
    is_stored_quantized,
    load_base,
    load_config,
    load_model,
)
from padless.model.lora.apply import add_lora
from padless.model.lora.merge import AdapterChanges, merge_peft_model
from padless.model.lora.nf4 import nf4_layers
from padless.model.lora.quantize import build_quantization_config, dequantize_model, packed_tensors
from padless.model.lora.token_rows import add_token_rows, merge_token_rows
from padless.model.multimodal import TextPart
from padless.model.source import MERGED_ONTO_NF4, NF4_BASE, adapter_folder_for, adapter_stack
from padless.model.stored_weights import StateDict, TensorInfo, WeightKeys, save_safetensors
from padless.paths import write_folders_atomically


class WriteFailed(UserError):
    """The folders that were there before are as they were."""


@dataclass(frozen=True)
class Exporter:
    """Its methods take the tensors of a `Policy`, `RewardModel` or `Critic`, under their names there."""

    files: ModelFiles
    source: ModelConfig
    record: ModelIdentity | None  # of the weights that LoRA was trained on
    lora: LoraConfig
    dtype: torch.dtype

    def policy(self, trained: StateDict, to: Path) -> None:
        """Or a reward model. Under LoRA, a policy's adapter goes beside `to`."""
        trained = {name.removeprefix("model."): tensor for name, tensor in trained.items()}
        if "score.weight" in trained:
            self._reward_model(trained, to)
        elif self.lora.rank:
            self._adapted_policy(trained, to)
        else:
            with _replacing(to) as (draft,):
                _fill(model := self._empty(draft), trained)
                self._save(model, model.state_dict(keep_vars=True), self.files, draft)

    def critic(self, trained: StateDict, to: Path) -> None:
        """The backbone, for `AutoModel`, and beside it the value head, for `nn.Linear`."""
        from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

        backbone = {name.removeprefix("model."): tensor for name, tensor in trained.items()}
        with self._with_backbone(backbone, to) as (model, files, draft):
            with config_edits.edit_json(files.files, config_edits.CONFIG) as config:
                known = MODEL_MAPPING_NAMES.get(config.get("model_type", ""))
                config["architectures"] = [known or type(model.base_model).__name__]
            self._save(model, _backbone_tensors(model), files, draft)
            head = {part: trained[f"value_{part}"].float() for part in ("weight", "bias")}
            save_safetensors(head, draft / "value_head.safetensors")

    def _reward_model(self, trained: StateDict, to: Path) -> None:
        """No adapter is saved: peft would open it on a classifier with another head, pad or module names."""
        backbone = {name.partition(".")[2]: tensor for name, tensor in trained.items()}
        head = {"score.weight": trained["score.weight"].to(self.dtype)}
        with self._with_backbone(backbone, to) as (model, files, draft):
            self._save(model, _backbone_tensors(model), replace(files, unloaded=files.unloaded | head), draft)

    def _adapted_policy(self, trained: StateDict, to: Path) -> None:
        source, changes = self._base, AdapterChanges()
        model, nf4_base = _starting_model(source, changes)
        part, adapted = TextPart.find(model, load_config(source)), add_lora(model, self.lora, seed=0)
        add_token_rows(model, _trained_rows(trained))
        _fill(model, trained)
        adapter = ExportedAdapter.of(adapted)
        model = _merged(adapted, changes)
        if changes.are_stacked:
            adapter = ExportedAdapter.stacked(
                model, changes, getattr(load_config(source), "tie_word_embeddings", False)
            )
        adapter.add_rows(model, changes.rows)
        adapter.name_as_peft_reads(model)
        if part:
            adapter.fit_whole_model(part)
            adapter.hold_whole(adapted_towers(source)[1])

        base = pin_source(source, base_identity(self.record or identify_model(source)))
        files = self._merged_files(model, source)
        with _replacing(to, adapter_folder_for(to)) as (draft, adapter_draft):
            # With a config beside it, transformers would not look for the adapter's base.
            write_files({k: v for k, v in files.files.items() if k != config_edits.CONFIG}, adapter_draft)
            if nf4_base:  # on the unquantised weights, the adapter would give another model
                _save_quantised(nf4_base, adapter_stack(source)[0], part, adapter_draft / NF4_BASE)
                base = ModelConfig(str(adapter_folder_for(to).resolve() / NF4_BASE))
            adapter.save(adapter_draft, base)
            self._save(model, model.state_dict(keep_vars=True), files, draft)

    @contextmanager
    def _with_backbone(self, backbone: StateDict, to: Path) -> Iterator[tuple[Any, ModelFiles, Path]]:
        """Yields the language model around the trained backbone, its files, and the draft of `to`."""
        files = replace(self.files, files=dict(self.files.files))
        if self.lora.rank:
            source = self._base
            adapted = add_lora(model := dequantize_model(load_model(source)), self.lora, seed=0)
            add_token_rows(model, _trained_rows(backbone) if source.add_tokens else [])
            _fill(model.base_model, backbone)
            files = self._merged_files(model := _merged(adapted, AdapterChanges()), source)
        with _replacing(to) as (draft,):
            if not self.lora.rank:
                _fill((model := self._empty(draft)).base_model, backbone)
            yield model, files, draft

    def _merged_files(self, merged: Any, source: ModelConfig) -> ModelFiles:
        """Merging may have untied the head. The unloaded tensors, which a LoRA run lacks, are read now."""
        files = dict(self.files.files)
        config_edits.set_embeddings(
            files, build_meta_model(source, load_config(source)).config, merged.config
        )
        return replace(self.files, files=files).with_tensors(source)

    @cached_property
    def _base(self) -> ModelConfig:
        """What LoRA was trained on."""
        return verify_source(self.source, self.record)

    def _empty(self, draft: Path) -> Any:
        """Built from the export's own files, which include any remote code: the source may be gone."""
        write_files(self.files.files, draft)
        folder = ModelConfig(str(draft), trust_remote_code=self.source.trust_remote_code)
        return build_meta_model(folder, load_config(folder)).requires_grad_(True)

    def _save(self, model: Any, tensors: StateDict, files: ModelFiles, folder: Path) -> None:
        config_edits.set_dtype(edited := dict(files.files), self.dtype)
        write_files(edited, folder)
        keys = WeightKeys(model, files.entries)
        mark = MERGED_ONTO_NF4 if self.lora.rank and is_quantized(self._base) else {}
        write_weights(folder, tensors, keys, self.dtype, _with_new_tokens(files.unloaded, model, keys), mark)


def verify_source(source: ModelConfig, record: ModelIdentity | None) -> ModelConfig:
    """Where the run's starting model is, if it still has the weights and the config of `record`."""
    if not record:
        return source
    source = pin_source(source, record)
    if changed := describe_difference(record, identify_model(source)):
        raise UserError(
            f"Cannot merge the adapter into another base than it was trained on: {changed}. "
            "Run `padless export --base` with the original."
        )
    return source


def export_dtype(source: ModelConfig, lora: LoraConfig, computed_in: torch.dtype) -> torch.dtype:
    if source.save_precision == "auto":
        return torch.float32 if lora.rank else computed_in  # bf16 would round an adapter's small changes away
    return next(dtype for dtype, name in PRECISIONS.items() if name == source.save_precision)


def _starting_model(source: ModelConfig, changes: AdapterChanges) -> tuple[Any, Any]:
    """In fp32. And its base in 4 bits, if the run made that."""
    base = load_base(source)
    nf4_base = copy.deepcopy(base) if source.quantize and not is_stored_quantized(source) else None
    return dequantize_model(apply_adapters_and_tokens(base, source, changes)), nf4_base


def _save_quantised(model: Any, base: ModelConfig, part: TextPart | None, folder: Path) -> None:
    """The base's folder, with the layers that the run quantised replaced."""
    files = ModelFiles.from_source(base)
    keys, packed = WeightKeys(build_meta_model(base, load_config(base)), files.entries), StateDict()
    for path, layer in nf4_layers(model).items():
        packed |= packed_tensors(layer, keys.key_of(f"{path}.weight"), model.dtype)
    config_edits.set_quantization(files.files, build_quantization_config(model, part))
    write_files(files.files, folder)
    write_weights(folder, model.state_dict(keep_vars=True), keys, model.dtype, files.unloaded | packed, {})


def _with_new_tokens(unloaded: StateDict, model: Any, keys: WeightKeys) -> StateDict:
    """A multi-token prediction layer may have its own embedding and head, which must fit the vocabulary."""
    table = model.get_input_embeddings().weight
    names = (name for name, each in model.named_parameters(remove_duplicate=False) if each is table)
    shape = next((entry.shape for entry in map(keys.entry_of, names) if entry), None)
    if not shape or shape[0] == len(table) or shape[1:] != [table.shape[1]]:
        return unloaded

    def resized(rows: Tensor) -> Tensor:
        new = rows.mean(0, dtype=torch.float32).to(rows).expand(max(0, len(table) - len(rows)), -1)
        return torch.cat([rows[: len(table)], new])

    return {key: resized(t) if list(t.shape) == shape else t for key, t in unloaded.items()}


def _backbone_tensors(model: Any) -> StateDict:
    return model.base_model.state_dict(prefix=f"{model.base_model_prefix}.", keep_vars=True)


def _trained_rows(trained: StateDict) -> list[int]:
    return next((ids.tolist() for name, ids in trained.items() if name.endswith(".token_rows.ids")), [])


def _merged(adapted: Any, changes: AdapterChanges) -> Any:
    model = merge_peft_model(adapted, changes)
    for name, rows in merge_token_rows(model).items():
        changes.rows[name] |= rows
    return model


def _fill(model: nn.Module, trained: StateDict) -> None:
    replace_parameters(model, lambda name, old: trained[name] if old.requires_grad else old)
    buffers = {name: trained[name] for name, _ in model.named_buffers() if name in trained}
    model.load_state_dict(buffers, strict=False, assign=True)


@contextmanager
def explain_write_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # safetensors and tokenizers each have their own for a full disk
        reason = (error.strerror if isinstance(error, OSError) else None) or first_line(error)
        kept = " The one from before is still there." if (folder / "config.json").exists() else ""
        raise WriteFailed(f"Cannot write {folder}: {reason.rstrip('.')}.{kept}") from error


@contextmanager
def _replacing(*folders: Path) -> Iterator[list[Path]]:
    with explain_write_errors(folders[0]), write_folders_atomically(*folders) as drafts:
        yield drafts


# MERGED: Writes a model's tensors as safetensors, under the keys and in the shards of its source.


def write_weights(
    folder: Path,
    tensors: StateDict,
    keys: WeightKeys,
    dtype: torch.dtype,
    as_they_are: StateDict,
    metadata: dict[str, str],
) -> None:
    """`tensors` have the model's names, and `as_they_are` the checkpoint's keys.

    One shard at a time is cast and converted, so that the weights are never in memory twice.
    """
    names, kept = defaultdict[int, list[str]](list), defaultdict[int, StateDict](dict)
    for name in _to_store(tensors, keys):
        names[_shard(keys.entry_of(name))].append(name)
    for key, tensor in as_they_are.items():
        weight = "".join(key.partition(".weight")[:2])  # a 4-bit weight's scales go into its shard
        kept[_shard(keys.entries.get(key) or keys.entries.get(weight))][key] = tensor

    shards, weight_map, size = sorted({*names, *kept}), dict[str, str](), 0
    in_fp32 = fp32_tensor_infos(keys.entries)

    def cast(name: str, tensor: Tensor) -> Tensor:
        """Buffers keep their precision."""
        stays_fp32 = keys.entry_of(name) in in_fp32
        is_buffer = not isinstance(tensor, nn.Parameter)
        return tensor.detach().to(torch.float32 if stays_fp32 else tensor.dtype if is_buffer else dtype)

    for number, shard in enumerate(shards, 1):
        stored = kept[shard] | keys.to_stored_keys({name: cast(name, tensors[name]) for name in names[shard]})
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else "model.safetensors"
        save_safetensors(stored, folder / file, metadata)
        weight_map |= dict.fromkeys(stored, file)
        size += sum(tensor.nbytes for tensor in stored.values())
        del stored
    if shards[1:]:
        index = {"metadata": {"total_size": size}, "weight_map": dict(sorted(weight_map.items()))}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def fp32_tensor_infos(entries: dict[str, TensorInfo]) -> list[TensorInfo]:
    """What a source in half precision holds in fp32, such as `A_log` or a router, stays so in an export."""
    is_half_precision = _main_dtype(entries) != "float32"
    return [entry for entry in entries.values() if is_half_precision and entry.dtype == "float32"]


def _to_store(tensors: StateDict, keys: WeightKeys) -> list[str]:
    """A tied tensor goes under each key that the source has for it, and under no other."""
    names = [name for name in tensors if keys.entry_of(name)]
    seen = {id(tensors[name]) for name in names}
    for name, tensor in tensors.items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            names.append(name)
    return names


def _shard(entry: TensorInfo | None) -> int:
    return entry.shard if entry else 0


def _main_dtype(entries: dict[str, TensorInfo]) -> str:
    sizes = Counter[str]()
    for entry in entries.values():
        sizes[entry.dtype] += math.prod(entry.shape) * ("float" in entry.dtype)
    return sizes.most_common(1)[0][0]
