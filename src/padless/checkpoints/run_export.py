"""Exports a live run's trained models into its folder, as `model/`, `adapter/` and `critic/`."""

import math
import shlex
from pathlib import Path

import torch

from padless.chat.tokenizer import ChatTokenizer
from padless.checkpoints.export import Exporter, WriteFailed, export_dtype, fp32_tensor_infos
from padless.checkpoints.load import latest_checkpoint
from padless.checkpoints.model_files import ModelFiles
from padless.checkpoints.save import persistent_buffers
from padless.config import RunConfig
from padless.errors import UserError
from padless.learner import Learner
from padless.model.identity import ModelIdentity
from padless.model.stored_weights import StateDict
from padless.parallel.fsdp import unshard_tensor


def models_to_export(learning_rates: dict[str, float]) -> list[str]:
    """Return which of the updated models to export: those with a non-zero learning rate, or else all."""
    return [name for name, lr in learning_rates.items() if lr] or list(learning_rates)


class RunExporter:
    """Gathers a run's trained weights from all ranks, and exports them on the main rank.

    `base` identifies the weights that the run started from. `learners` is read at export time, so a recipe
    may still add a critic to it.
    """

    def __init__(
        self, cfg: RunConfig, chat: ChatTokenizer, learners: dict[str, Learner], base: ModelIdentity
    ) -> None:
        self._cfg, self._learners, self._base = cfg, learners, base
        self._policy = learners["policy"].weights
        if self._policy.ranks.is_main:
            self._files = self._read_model_files(chat)  # the source may change or vanish during the run

    def write_model_files(self, folder: Path) -> None:
        """Write a checkpoint's `model_files/`: what an export needs beside the trained weights."""
        self._files.write(folder)

    def export(self, run_folder: Path, has_steps: bool) -> dict[str, Path]:
        """Export the models that training changed, and return the new folders by name. Collective.

        A run of zero steps (`has_steps` is false) exports its policy as loaded.
        """
        cfg, ranks = self._cfg, self._policy.ranks
        learning_rates = {
            name: learner.optimizer.cfg.lr
            for name, learner in self._learners.items()
            if learner.optimizer and learner.has_moved
        }
        dtype = export_dtype(cfg.model, cfg.lora, self._policy.dtype)
        gather_dtype = torch.float32 if cfg.lora.rank else dtype
        # Tensors that stay in fp32 are matched by size, as only the exporter maps names to the source's keys.
        fp32_infos = fp32_tensor_infos(self._files.tensor_infos) if ranks.is_main else []
        fp32_sizes = ranks.gather({math.prod(info.shape) for info in fp32_infos})[0]

        names = models_to_export(learning_rates) if has_steps else ["policy"]
        written: dict[str, Path] = {}
        for name in names:
            folder = run_folder / ("model" if name == "policy" else name)
            tensors = _gather_state_dict(self._learners[name], gather_dtype, fp32_sizes)
            if ranks.is_main:
                exporter = Exporter(self._files, cfg.model, self._base, cfg.lora, dtype)
                export = exporter.export_policy if name == "policy" else exporter.export_critic
                try:
                    export(tensors, folder)
                except WriteFailed as error:
                    raise UserError(f"{error}{_describe_intact(run_folder, written)}") from error
            written[folder.name] = folder
            if name == "policy" and cfg.lora.rank and self._policy.module.model.can_generate():
                written["adapter"] = run_folder / "adapter"
        return written

    def _read_model_files(self, chat: ChatTokenizer) -> ModelFiles:
        source, model = self._cfg.model, self._policy.module.model
        tokenizer = chat.tokenizer if model.can_generate() else chat.scoring_tokenizer()
        # A LoRA export reads the source again anyway, so the tensors that were not loaded can wait.
        files = ModelFiles.from_source(source, with_tensors=not self._cfg.lora.rank)
        return files.apply_run_changes(source, model, tokenizer, set(chat.stop_ids), self._policy.dtype)


def _gather_state_dict(learner: Learner, dtype: torch.dtype, fp32_sizes: set[int]) -> StateDict:
    """Unshard a learner's trained weights onto the main rank's CPU. Collective.

    Vectors, and matrices whose number of elements is in `fp32_sizes`, stay in fp32.
    """
    ranks = learner.weights.ranks
    if learner.weights.sharded:
        ranks.barrier()  # the main rank may still be writing, for longer than a shard group would wait
    tensors = {key: buffer.cpu() for key, buffer in persistent_buffers(learner).items()}
    for key, master in learner.weights.masters.items():
        keep_fp32 = master.ndim < 2 or master.numel() in fp32_sizes
        tensor = unshard_tensor(master, ranks.device, torch.float32 if keep_fp32 else dtype)
        if ranks.is_main:
            tensors[key] = tensor.cpu()
    return tensors


def _describe_intact(run_folder: Path, written: dict[str, Path]) -> str:
    """Return the sentences that tell the user what survived a failed export."""
    if written:
        return "".join(f" The {name} is in {path}." for name, path in written.items())
    if latest := latest_checkpoint(run_folder / "checkpoints"):
        command = f"padless export {shlex.quote(str(latest))} FOLDER"
        return f" The checkpoints are intact. To try elsewhere: {command}"
    return ""
