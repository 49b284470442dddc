"""What a checkpoint holds of the models in training, and their folders at the end of a run."""

import math
import shlex
from pathlib import Path

import torch

from padless.checkpoints.export import Exporter, WriteFailed, export_dtype, fp32_tensor_infos
from padless.checkpoints.load import latest_checkpoint
from padless.checkpoints.model_files import ModelFiles
from padless.checkpoints.save import persistent_buffers
from padless.errors import UserError
from padless.learner import Learner
from padless.model.identity import ModelIdentity
from padless.model.stored_weights import StateDict
from padless.parallel.fsdp import unshard_tensor
from padless.run.job import Job


def models_to_export(rates: dict[str, float]) -> list[str]:
    """Of the models that were updated, given with their learning rates. A rate of 0 leaves one as it was."""
    return [name for name, lr in rates.items() if lr] or list(rates)


class RunExporter:
    """`base` says which weights the run began with. `trained` may still grow."""

    def __init__(self, job: Job, trained: dict[str, Learner], base: ModelIdentity) -> None:
        self.job, self.trained, self._base = job, trained, base
        self._weights = trained["policy"].weights
        if self._weights.ranks.is_main:
            self._files = self._model_files()  # now, since the source may change or go while the run lasts

    def write_model_files(self, folder: Path) -> None:
        """What an export needs beside the trained weights."""
        self._files.write(folder)

    def export(self, folder: Path) -> dict[str, Path]:
        """What was trained, into the run's folder. Returns each new folder, by its name."""
        rates = {
            name: learner.optimizer.cfg.lr
            for name, learner in self.trained.items()
            if learner.optimizer and learner.has_moved
        }
        cfg = self.job.cfg
        dtype = export_dtype(cfg.model, cfg.lora, self._weights.dtype)
        has_adapter = cfg.lora.rank and self.job.needs.can_generate
        ranks = self._weights.ranks
        # Known by size, since only the export maps the model's names to the source's keys.
        entries = fp32_tensor_infos(self._files.entries) if ranks.is_main else []
        fp32_sizes = ranks.gather({math.prod(entry.shape) for entry in entries})[0]
        written: dict[str, Path] = {}
        for name in models_to_export(rates) if self.job.steps else ["policy"]:
            made = [name] if name != "policy" else ["model", "adapter"] if has_adapter else ["model"]
            tensors = _gathered(self.trained[name], torch.float32 if cfg.lora.rank else dtype, fp32_sizes)
            try:
                if ranks.is_main:
                    export = Exporter(self._files, cfg.model, self._base, cfg.lora, dtype)
                    (export.policy if name == "policy" else export.critic)(tensors, folder / made[0])
            except WriteFailed as error:
                raise UserError(f"{error}{_what_is_intact(folder, written)}") from error
            written |= {each: folder / each for each in made}
        return written

    def _model_files(self) -> ModelFiles:
        """Under LoRA an export needs the source anyway, so its unloaded tensors are not held."""
        source, model, chat = self.job.cfg.model, self._weights.module.model, self.job.chat
        tokenizer = chat.tokenizer if model.can_generate() else chat.scoring_tokenizer()
        files = ModelFiles.of_source(source, with_tensors=not self.job.cfg.lora.rank)
        return files.edited(source, model, tokenizer, set(chat.stop_ids), self._weights.dtype)


def _gathered(learner: Learner, dtype: torch.dtype, fp32_sizes: set[int]) -> StateDict:
    """Collective. Only the main rank keeps the weights. Vectors and matrices of `fp32_sizes` stay fp32."""
    ranks = learner.weights.ranks
    if learner.weights.sharded:
        ranks.barrier()  # the main rank may still be writing, for longer than a shard group would wait
    tensors = {key: buffer.cpu() for key, buffer in persistent_buffers(learner).items()}
    for key, master in learner.weights.masters.items():
        is_wide = master.ndim < 2 or master.numel() in fp32_sizes
        tensor = unshard_tensor(master, ranks.device, torch.float32 if is_wide else dtype)
        if ranks.is_main:
            tensors[key] = tensor.cpu()
    return tensors


def _what_is_intact(folder: Path, written: dict[str, Path]) -> str:
    if written:
        return "".join(f" The {name} is in {path}." for name, path in written.items())
    if latest := latest_checkpoint(folder / "checkpoints"):
        command = f"padless export {shlex.quote(str(latest))} FOLDER"
        return f" The checkpoints are intact. To try elsewhere: {command}"
    return ""
