"""Trained tensors to folders that `from_pretrained` opens."""

import copy
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn

from padless.config import LoraConfig, ModelConfig
from padless.data.vocabulary import load_tokenizer
from padless.errors import UserError, first_line
from padless.model.adapter import Adapter
from padless.model.blocks import replace_parameters
from padless.model.classifier import as_classifier, is_classifier
from padless.model.identity import Record, base_of, difference, identify, pinned
from padless.model.loading import PRECISIONS, built_on, comes_quantised, load_base, load_config, load_model
from padless.model.lora import add_lora
from padless.model.merging import Changes, merge
from padless.model.quantising import dequantise, save_quantised
from padless.model.source import NF4_BASE, stack
from padless.model.text_part import TextPart
from padless.model.token_rows import add_token_rows, merge_token_rows

Tensors = dict[str, Tensor]  # named as in a `Policy` or a `Critic`


class WriteFailed(UserError):
    """The folders that were there before are as they were."""


@dataclass(frozen=True)
class Export:
    files: Path  # the configs, the tokenizer and the source's side files
    source: ModelConfig
    record: Record | None  # of the weights that LoRA was trained on
    lora: LoraConfig
    dtype: torch.dtype

    def policy(self, trained: Tensors, to: Path) -> None:
        """Or a reward model. Under LoRA, a policy's adapter goes beside `to`."""
        trained = {name.removeprefix("model."): tensor for name, tensor in trained.items()}
        if not self.lora.rank:
            _fill(model := self._empty(), trained)
            with _replacing(to) as (draft,):
                self._save(model, draft)
            return
        if "score.weight" in trained:
            self._merged_reward_model(trained, to)
            return

        source, changes = self._checked_source(), Changes()
        model, nf4_base = _starting_model(source, changes)
        part, adapted = TextPart.of(model, load_config(source)), add_lora(model, self.lora, seed=0)
        add_token_rows(model, _trained_rows(trained))
        _fill(model, trained)
        adapter = Adapter.of(adapted)
        model = _merged(adapted, changes)
        if changes.are_stacked:
            adapter = Adapter.stacked(
                model, changes, getattr(load_config(source), "tie_word_embeddings", False)
            )
        adapter.add_rows(model, changes.rows)
        if part and not nf4_base:  # which is only the text part
            adapter.fit_whole_model(part)

        base = pinned(source, base_of(self.record or identify(source)))
        with _replacing(to, adapter_folder(to)) as (draft, adapter_draft):
            self._copy_files(adapter_draft)
            if nf4_base:  # on the unquantised weights, the adapter would give another model
                save_quantised(nf4_base, adapter_draft / NF4_BASE)
                tokenizer = load_tokenizer(replace(stack(source)[0], add_tokens=[]))
                tokenizer.save_pretrained(adapter_draft / NF4_BASE)
                base = ModelConfig(str(adapter_folder(to).resolve() / NF4_BASE))
            adapter.save(adapter_draft, base)
            self._save(model, draft)

    def critic(self, trained: Tensors, to: Path) -> None:
        """The backbone, for `AutoModel`, and beside it the value head, for `nn.Linear`."""
        backbone = {name.removeprefix("model."): tensor for name, tensor in trained.items()}
        if self.lora.rank:
            model = self._with_merged_backbone(backbone)
        else:
            _fill((model := self._empty()).base_model, backbone)
        with _replacing(to) as (draft,):
            self._save(model.base_model, draft)
            head = {part: trained[f"value_{part}"].float() for part in ("weight", "bias")}
            save_file(head, draft / "value_head.safetensors")

    def _merged_reward_model(self, trained: Tensors, to: Path) -> None:
        """No adapter is saved: peft would open it on a classifier with another head, pad or module names."""
        backbone = {name.partition(".")[2]: tensor for name, tensor in trained.items()}
        pad_id, trust = self._config().get_text_config().pad_token_id, self.source.trust_remote_code
        model = as_classifier(self._with_merged_backbone(backbone), trained["score.weight"], pad_id, trust)
        with _replacing(to) as (draft,):
            self._save(model, draft)

    def _with_merged_backbone(self, backbone: Tensors) -> Any:
        adapted = add_lora(model := dequantise(load_model(self._checked_source())), self.lora, seed=0)
        add_token_rows(model, _trained_rows(backbone) if self.source.add_tokens else [])
        _fill(model.base_model, backbone)
        return _merged(adapted, Changes())

    def _checked_source(self) -> ModelConfig:
        if not self.record:
            return self.source
        source = pinned(self.source, self.record)
        if changed := difference(self.record, identify(source)):
            raise UserError(
                f"Cannot merge the adapter into another base than it was trained on: {changed}. "
                "Run `padless export --base` with the original."
            )
        return source

    def _config(self) -> Any:
        return transformers.AutoConfig.from_pretrained(
            self.files, trust_remote_code=self.source.trust_remote_code
        )

    def _empty(self) -> Any:
        from accelerate import init_empty_weights

        config, trust = self._config(), self.source.trust_remote_code
        auto = (
            transformers.AutoModelForSequenceClassification
            if is_classifier(config)
            else transformers.AutoModelForCausalLM
        )
        with init_empty_weights(include_buffers=False):
            model = auto.from_config(config, dtype=torch.float32, trust_remote_code=trust)
        model.tie_weights()
        return model.requires_grad_(True)

    def _save(self, model: Any, folder: Path) -> None:
        self._copy_files(folder)
        replace_parameters(model, lambda _, parameter: parameter.detach().to(self.dtype))
        for config in (model.config, *(getattr(model.config, name) for name in model.config.sub_configs)):
            if config is not None:
                config.dtype = self.dtype
        if model.can_generate():
            model.generation_config = transformers.GenerationConfig.from_pretrained(self.files)
        model.save_pretrained(folder)

    def _copy_files(self, folder: Path) -> None:
        for file in self.files.rglob("*"):
            if file.is_file() and file.name != "config.json":
                (target := folder / file.relative_to(self.files)).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, target)


def saved_dtype(source: ModelConfig, lora: LoraConfig, computed_in: torch.dtype) -> torch.dtype:
    if source.save_precision == "auto":
        return torch.float32 if lora.rank else computed_in  # bf16 would round an adapter's small changes away
    return next(dtype for dtype, name in PRECISIONS.items() if name == source.save_precision)


def adapter_folder(model: Path) -> Path:
    return model.with_name("adapter" if model.name == "model" else f"{model.name}-adapter")


def _starting_model(source: ModelConfig, changes: Changes) -> tuple[Any, Any]:
    """In fp32. And its base in 4 bits, if the run made that."""
    base = load_base(source)
    nf4_base = copy.deepcopy(base) if source.quantize and not comes_quantised(source) else None
    return dequantise(built_on(base, source, changes)), nf4_base


def _trained_rows(trained: Tensors) -> list[int]:
    return next((ids.tolist() for name, ids in trained.items() if name.endswith(".token_rows.ids")), [])


def _merged(adapted: Any, changes: Changes) -> Any:
    model = merge(adapted, changes)
    for name, rows in merge_token_rows(model).items():
        changes.rows[name] |= rows
    return model


def _fill(model: nn.Module, trained: Tensors) -> None:
    replace_parameters(model, lambda name, old: trained[name] if old.requires_grad else old)
    model.load_state_dict(
        {name: trained[name] for name, _ in model.named_buffers() if name in trained}, False
    )


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # safetensors and tokenizers each have their own for a full disk
        reason = (error.strerror if isinstance(error, OSError) else None) or first_line(error)
        kept = " The one from before is still there." if (folder / "config.json").exists() else ""
        raise WriteFailed(f"Cannot write {folder}: {reason.rstrip('.')}.{kept}") from error


@contextmanager
def _replacing(*folders: Path) -> Iterator[list[Path]]:
    """Yields a draft of each. They take the folders' places only once all of them are whole on the disk."""
    drafts = [folder.with_name(f".{folder.name}.partial") for folder in folders]
    with writing(folders[0]), ExitStack() as undo:
        for draft in drafts:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            undo.callback(shutil.rmtree, draft, ignore_errors=True)
        yield drafts
        for draft in drafts:
            for file in filter(Path.is_file, draft.rglob("*")):
                file.chmod(draft.stat().st_mode & 0o666)  # safetensors ignores the umask
                with file.open("rb") as opened:
                    os.fsync(opened.fileno())
        for draft, folder in reversed(list(zip(drafts, folders))):
            _swap(draft, folder)


def _swap(draft: Path, folder: Path) -> None:
    earlier = folder.with_name(f".{folder.name}.earlier")
    if folder.is_dir() and not folder.is_symlink():
        shutil.rmtree(earlier, ignore_errors=True)
        folder.rename(earlier)
    try:
        draft.rename(folder)
    finally:
        if earlier.exists() and not folder.exists():
            earlier.rename(folder)
    shutil.rmtree(earlier, ignore_errors=True)
