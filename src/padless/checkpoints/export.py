"""Exports a trained policy, reward model or critic as a Hugging Face model folder.

An export is a copy of the starting model's folder with the trained tensors replaced, so any tool that loads
the starting model loads the export too.
"""

import copy
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from padless.checkpoints import config_edits
from padless.checkpoints.export_adapter import (
    AdaptedTowers,
    ExportedAdapter,
    merge_tower_adapters,
    trained_tower_modules,
)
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
from padless.model.lora.nf4 import build_quantization_config, dequantize_model, nf4_layers, packed_tensors
from padless.model.lora.token_rows import add_token_rows, merge_token_rows
from padless.model.multimodal import TRAINED_TOWER, TextPart, is_in_tower
from padless.model.source import MERGED_ONTO_NF4, NF4_BASE, adapter_folder_for, adapter_stack
from padless.model.stored_weights import StateDict, TensorInfo, WeightKeys, save_safetensors
from padless.paths import write_folders_atomically

VALUE_HEAD = "value_head.safetensors"


class WriteFailed(UserError):
    """An export could not be written. Any folders that were there before are unchanged."""


@dataclass(frozen=True)
class Exporter:
    """Writes trained tensors into a folder that `from_pretrained` opens.

    The tensors must have the names that they have in a `Policy`, `RewardModel` or `Critic`.
    """

    files: ModelFiles
    source: ModelConfig  # the model that the run started from
    identity: ModelIdentity | None  # of that model. None for a checkpoint that did not record it
    lora: LoraConfig
    dtype: torch.dtype
    tower: StateDict = field(default_factory=dict)  # a trained vision tower, by the weight files' names

    def export_policy(self, trained: StateDict, folder: Path) -> None:
        """Export a policy or a reward model. Under LoRA, a policy's adapter is written beside `folder`."""
        if in_tower := {name for name in trained if name.startswith(TRAINED_TOWER)}:
            exporter = replace(
                self, tower={name.removeprefix(TRAINED_TOWER): trained[name] for name in in_tower}
            )
            exporter.export_policy({name: t for name, t in trained.items() if name not in in_tower}, folder)
            return
        has_score = is_reward_model(trained)
        trained = {name.removeprefix("model."): tensor for name, tensor in trained.items()}
        if has_score:
            self._export_reward_model(trained, folder)
        elif self.lora.rank:
            self._export_lora_policy(trained, folder)
        else:
            with _write_drafts(folder) as (draft,):
                model = self._build_untrained_model(draft)
                self._assign_trained(model, trained)
                self._save(model, model.state_dict(keep_vars=True), self.files, draft)

    def export_critic(self, trained: StateDict, folder: Path) -> None:
        """Export a critic as a backbone that `AutoModel` loads, plus its value head.

        The head is in `value_head.safetensors`, as the state dict of an `nn.Linear`.
        """
        from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

        backbone = {name.removeprefix("model."): tensor for name, tensor in trained.items()}
        with self._backbone_draft(backbone, folder) as (model, files, draft):
            with config_edits.edit_json(files.files, config_edits.CONFIG) as config:
                known = MODEL_MAPPING_NAMES.get(config.get("model_type", ""))
                config["architectures"] = [known or type(model.base_model).__name__]
            self._save(model, _backbone_tensors(model), files, draft)
            head = {name: trained[f"value_{name}"].float() for name in ("weight", "bias")}
            save_safetensors(head, draft / VALUE_HEAD)

    def _export_reward_model(self, trained: StateDict, folder: Path) -> None:
        """Export a reward model as a sequence classifier, with any LoRA adapter merged into it.

        No separate adapter is written, because peft would load it on a classifier whose head, pad token or
        module names differ from the trained one's.
        """
        backbone = {name.partition(".")[2]: tensor for name, tensor in trained.items()}
        head = {"score.weight": trained["score.weight"].to(self.dtype)}
        with self._backbone_draft(backbone, folder) as (model, files, draft):
            self._save(model, _backbone_tensors(model), replace(files, unloaded=files.unloaded | head), draft)

    def _export_lora_policy(self, trained: StateDict, folder: Path) -> None:
        """Export the merged model to `folder`, and its adapter to the folder beside it."""
        source, changes = self._verified_source, AdapterChanges()
        config = load_config(source)
        model, nf4_base = _load_starting_model(source, changes)
        text_part = TextPart.find(model, config)
        peft_model = add_lora(model, self.lora, seed=0)
        add_token_rows(model, _trained_token_ids(trained))
        self._assign_trained(model, trained)

        adapter = ExportedAdapter.from_peft_model(peft_model)
        model = _merge_trained(peft_model, changes)
        if changes.are_stacked:
            tied = getattr(config, "tie_word_embeddings", False)
            adapter = ExportedAdapter.from_changes(model, changes, tied)
        adapter.add_rows(model, changes.rows)
        adapter.rename_for_peft(model)
        towers = merge_tower_adapters(source)
        if text_part:
            adapter.add_multimodal_names(text_part)
        adapter.add_full_modules(towers.tensors | trained_tower_modules(source, self.tower))
        files = self._files_for_merged(model, towers)
        del towers  # it may hold a second copy of the whole model

        base = pin_source(source, base_identity(self.identity or identify_model(source)))
        adapter_folder = adapter_folder_for(folder)
        with _write_drafts(folder, adapter_folder) as (draft, adapter_draft):
            # With a `config.json` beside the adapter, transformers would not look for the adapter's base.
            write_files({k: v for k, v in files.files.items() if k != config_edits.CONFIG}, adapter_draft)
            if nf4_base:  # on the unquantised weights, the adapter would give another model
                _save_nf4_base(nf4_base, adapter_stack(source)[0], text_part, adapter_draft / NF4_BASE)
                base = ModelConfig(str(adapter_folder.resolve() / NF4_BASE))
            adapter.save(adapter_draft, base)
            self._save(model, model.state_dict(keep_vars=True), files, draft)

    @contextmanager
    def _backbone_draft(self, backbone: StateDict, folder: Path) -> Iterator[tuple[Any, ModelFiles, Path]]:
        """Yield a language model with the trained `backbone`, its `ModelFiles`, and a folder to fill.

        That folder is temporary, and is renamed to `folder` if the block succeeds.
        """
        files = replace(self.files, files=dict(self.files.files))
        if self.lora.rank:
            source = self._verified_source
            model = dequantize_model(load_model(source))
            peft_model = add_lora(model, self.lora, seed=0)
            add_token_rows(model, _trained_token_ids(backbone) if source.add_tokens else [])
            self._assign_trained(model.base_model, backbone)
            model = _merge_trained(peft_model, AdapterChanges())
            files = self._files_for_merged(model, merge_tower_adapters(source))
        with _write_drafts(folder) as (draft,):
            if not self.lora.rank:
                model = self._build_untrained_model(draft)
                self._assign_trained(model.base_model, backbone)
            yield model, files, draft

    def _files_for_merged(self, merged: Any, towers: AdaptedTowers) -> ModelFiles:
        """Return the config files and untrained tensors to export with a merged LoRA model.

        The config is updated if merging untied the LM head. The tensors that training did not load, such as a
        vision encoder's, are read from the starting model.
        """
        source, files = self._verified_source, dict(self.files.files)
        original = build_meta_model(source, load_config(source))
        config_edits.set_embeddings(files, original.config, merged.config)
        return replace(self.files, files=files).read_unloaded(source, towers)

    @cached_property
    def _verified_source(self) -> ModelConfig:
        return verify_source(self.source, self.identity)

    def _build_untrained_model(self, draft: Path) -> Any:
        """Build the model on the meta device, from the config and code that are copied into `draft`.

        The folder of the model that the run started from may have been deleted, so it is not read. Only under
        `model.freeze` is that model loaded, since a checkpoint does not hold the frozen weights.
        """
        if self.source.freeze:
            return load_model(self._verified_source)
        write_files(self.files.files, draft)
        source = ModelConfig(str(draft), trust_remote_code=self.source.trust_remote_code)
        return build_meta_model(source, load_config(source)).requires_grad_(True)

    def _assign_trained(self, model: nn.Module, trained: StateDict) -> None:
        """Put the trained tensors in place of the model's trainable parameters and its buffers."""

        def choose(name: str, old: nn.Parameter) -> Tensor:
            is_absent = name not in trained and (self.source.freeze or is_in_tower(name))
            return old if is_absent or not old.requires_grad else trained[name]

        replace_parameters(model, choose)
        buffers = {name: trained[name] for name, _ in model.named_buffers() if name in trained}
        model.load_state_dict(buffers, strict=False, assign=True)

    def _save(self, model: Any, tensors: StateDict, files: ModelFiles, folder: Path) -> None:
        edited = dict(files.files)
        config_edits.set_dtype(edited, self.dtype)
        write_files(edited, folder)
        keys = WeightKeys(model, files.tensor_infos)
        metadata = MERGED_ONTO_NF4 if self.lora.rank and is_quantized(self._verified_source) else {}
        unloaded = _resize_unloaded_embeddings(files.unloaded, model, keys)
        fp32_infos = fp32_tensor_infos(files.tensor_infos)
        unloaded = unloaded | {
            key: tensor.to(torch.float32 if files.tensor_infos[key] in fp32_infos else self.dtype)
            for key, tensor in self.tower.items()
        }
        # A Gemma model has towers, even if the run kept them apart from it.
        tensors = {name: tensor for name, tensor in tensors.items() if keys.stored_key(name) not in unloaded}
        _write_weights(folder, tensors, keys, self.dtype, unloaded, metadata)


def is_reward_model(trained: StateDict) -> bool:
    """Return whether a run's trained tensors are those of a `RewardModel`, and not of a `Policy`."""
    return "model.score.weight" in trained


def verify_source(source: ModelConfig, identity: ModelIdentity | None) -> ModelConfig:
    """Check that the starting model still has the content hashes recorded in `identity`.

    Returns `source` pointed at the recorded path or Hub commit. Raises `UserError` if the model has changed.
    """
    if not identity:
        return source
    source = pin_source(source, identity)
    if changed := describe_difference(identity, identify_model(source)):
        task = "export the model's frozen weights" if source.freeze else "merge the LoRA adapter"
        raise UserError(
            f"Cannot {task}, because its base model is not the one that it was trained on: "
            f"{changed}. Run `padless export` with `--base` set to the original model."
        )
    return source


def export_dtype(source: ModelConfig, lora: LoraConfig, compute_dtype: torch.dtype) -> torch.dtype:
    """Resolve `model.save_precision`. `auto` is fp32 under LoRA, and else the run's compute dtype."""
    if source.save_precision == "auto":  # bf16 would round an adapter's small changes away
        return torch.float32 if lora.rank else compute_dtype
    return next(dtype for dtype, name in PRECISIONS.items() if name == source.save_precision)


def _load_starting_model(source: ModelConfig, changes: AdapterChanges) -> tuple[Any, Any]:
    """Return the run's starting model in fp32, and a 4-bit copy of its base model or None.

    The 4-bit copy is made only if the run quantised the base model itself, with `model.quantize=nf4`.
    """
    base = load_base(source)
    nf4_base = copy.deepcopy(base) if source.quantize and not is_stored_quantized(source) else None
    return dequantize_model(apply_adapters_and_tokens(base, source, changes)), nf4_base


def _save_nf4_base(model: Any, base: ModelConfig, part: TextPart | None, folder: Path) -> None:
    """Write the base model's folder, with the layers that the run quantised stored in NF4."""
    files = ModelFiles.from_source(base)
    keys, packed = WeightKeys(build_meta_model(base, load_config(base)), files.tensor_infos), StateDict()
    for path, layer in nf4_layers(model).items():
        packed |= packed_tensors(layer, keys.packed_key(f"{path}.weight"), model.dtype)
    config_edits.set_quantization(files.files, build_quantization_config(model, part))
    write_files(files.files, folder)
    _write_weights(folder, model.state_dict(keep_vars=True), keys, model.dtype, files.unloaded | packed, {})


def _resize_unloaded_embeddings(unloaded: StateDict, model: Any, keys: WeightKeys) -> StateDict:
    """Resize the extra embedding tables in `unloaded` to the model's new vocabulary size.

    `unloaded` holds the checkpoint's tensors that transformers does not load. A multi-token prediction layer
    among them may have its own embedding and LM head.
    """
    table = model.get_input_embeddings().weight
    names = (name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter is table)
    shape = next((info.shape for info in map(keys.stored_info, names) if info), None)
    if not shape or shape[0] == len(table) or shape[1:] != [table.shape[1]]:
        return unloaded

    def resized(rows: Tensor) -> Tensor:
        new = rows.mean(0, dtype=torch.float32).to(rows).expand(max(0, len(table) - len(rows)), -1)
        return torch.cat([rows[: len(table)], new])

    return {key: resized(t) if list(t.shape) == shape else t for key, t in unloaded.items()}


def _backbone_tensors(model: Any) -> StateDict:
    return model.base_model.state_dict(prefix=f"{model.base_model_prefix}.", keep_vars=True)


def _trained_token_ids(trained: StateDict) -> list[int]:
    """Return the ids of the tokens whose embedding rows were trained along with LoRA (`lora.tokens`)."""
    return next((ids.tolist() for name, ids in trained.items() if name.endswith(".token_rows.ids")), [])


def _merge_trained(peft_model: Any, changes: AdapterChanges) -> Any:
    """Merge the trained LoRA adapter and embedding rows into the model, and record them in `changes`."""
    model = merge_peft_model(peft_model, changes)
    for name, rows in merge_token_rows(model).items():
        changes.rows[name] |= rows
    return model


@contextmanager
def explain_write_errors(folder: Path) -> Iterator[None]:
    """Turn any error from writing `folder` into a `WriteFailed`."""
    try:
        yield
    except Exception as error:  # safetensors and tokenizers each have their own class for a full disk
        reason = (error.strerror if isinstance(error, OSError) else None) or first_line(error)
        note = " The earlier export there is unchanged." if (folder / "config.json").exists() else ""
        raise WriteFailed(f"Cannot write {folder}: {reason.rstrip('.')}.{note}") from error


@contextmanager
def _write_drafts(*folders: Path) -> Iterator[list[Path]]:
    with explain_write_errors(folders[0]), write_folders_atomically(*folders) as drafts:
        yield drafts


def _write_weights(
    folder: Path,
    tensors: StateDict,
    keys: WeightKeys,
    dtype: torch.dtype,
    verbatim: StateDict,
    metadata: dict[str, str],
) -> None:
    """Write safetensors files with the same tensor names and shards as the starting model's files.

    `tensors` are named as in the loaded model, so they are cast to `dtype` and renamed by `keys`. `verbatim`
    tensors are already named as in the files, and are written unchanged. One shard is converted at a time, so
    that the weights are never in memory twice.
    """
    names_by_shard, verbatim_by_shard = defaultdict[int, list[str]](list), defaultdict[int, StateDict](dict)
    for name in _names_to_store(tensors, keys):
        names_by_shard[_shard_index(keys.stored_info(name))].append(name)
    for key, tensor in verbatim.items():
        weight_key = "".join(key.partition(".weight")[:2])  # an NF4 weight's scales go into its shard
        info = keys.tensor_infos.get(key) or keys.tensor_infos.get(weight_key)
        verbatim_by_shard[_shard_index(info)][key] = tensor
    fp32_infos = fp32_tensor_infos(keys.tensor_infos)

    def cast(name: str) -> Tensor:
        tensor = tensors[name]
        if keys.stored_info(name) in fp32_infos:
            return tensor.detach().float()
        return tensor.detach().to(dtype if isinstance(tensor, nn.Parameter) else tensor.dtype)  # not buffers

    shards = sorted({*names_by_shard, *verbatim_by_shard})
    is_sharded = len(shards) > 1
    weight_map, total_size = dict[str, str](), 0
    for number, shard in enumerate(shards, 1):
        stored = verbatim_by_shard[shard] | keys.to_stored_keys({n: cast(n) for n in names_by_shard[shard]})
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if is_sharded else "model.safetensors"
        save_safetensors(stored, folder / file, metadata)
        weight_map |= dict.fromkeys(stored, file)
        total_size += sum(tensor.nbytes for tensor in stored.values())
        del stored
    if is_sharded:
        index = {"metadata": {"total_size": total_size}, "weight_map": dict(sorted(weight_map.items()))}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def fp32_tensor_infos(infos: dict[str, TensorInfo]) -> list[TensorInfo]:
    """Return the tensors that a half-precision checkpoint stores in fp32, such as Mamba's `A_log`.

    An export keeps those tensors in fp32 too.
    """
    sizes = Counter[str]()
    for info in infos.values():
        sizes[info.dtype] += math.prod(info.shape) if "float" in info.dtype else 0
    is_half_precision = sizes.most_common(1)[0][0] != "float32"
    return [info for info in infos.values() if is_half_precision and info.dtype == "float32"]


def _names_to_store(tensors: StateDict, keys: WeightKeys) -> list[str]:
    """Return the names of the tensors to write to an export.

    A tied tensor is written under every name that the starting model's files have for it, or else once.
    """
    names = [name for name in tensors if keys.stored_info(name)]
    seen = {id(tensors[name]) for name in names}
    for name, tensor in tensors.items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            names.append(name)
    return names


def _shard_index(info: TensorInfo | None) -> int:
    return info.shard if info else 0
