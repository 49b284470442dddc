"""What a checkpoint holds of the models in training, and their folders at the end of a run."""

import copy
import shlex
import tempfile
from pathlib import Path

import torch

from padless.checkpoints.store import latest_in
from padless.errors import UserError
from padless.job import Job
from padless.learner import Learner
from padless.model.export import Export, Tensors, WriteFailed, saved_dtype, writing
from padless.model.identity import Record
from padless.model.source import side_files
from padless.model.weights import whole_tensor


def checkpoint_tensors(trained: dict[str, Learner]) -> Tensors:
    """The live tensors, so that loading into them restores the models and their optimizers."""
    state = {
        f"{name}/{key}": tensor
        for name, learner in trained.items()
        if learner.optimizer
        for key, tensor in learner.optimizer.state().items()
    }
    return state | {f"policy/weight/{key}": each for key, each in _stored_buffers(trained["policy"]).items()}


def worth_saving(rates: dict[str, float]) -> list[str]:
    """Of the models that were updated, given with their learning rates. A rate of 0 leaves one as it was."""
    return [name for name, lr in rates.items() if lr] or list(rates)


class Saver:
    """`base` says which weights the run began with. `trained` may still grow."""

    def __init__(self, job: Job, trained: dict[str, Learner], base: Record) -> None:
        self.job, self.trained, self._base = job, trained, base
        self._weights = trained["policy"].weights
        # Read now: the source may change or go while the run lasts.
        self._side_files = side_files(job.cfg.model) if self._weights.ranks.is_main else {}

    def write_model_files(self, folder: Path) -> None:
        """What an export needs beside the weights."""
        model, chat = self._weights.module.model, self.job.chat
        config = copy.deepcopy(model.config)
        config.dtype = self._weights.dtype  # for `padless export`
        config.save_pretrained(folder)
        for name, content in self._side_files.items():
            (folder / name).write_bytes(content)
        if not model.can_generate():
            chat.save_for_scoring(folder)
            return
        chat.save(folder)
        generation = copy.deepcopy(model.generation_config)
        generation.eos_token_id, generation.pad_token_id = sorted(chat.stop_ids), chat.pad_id
        generation._from_model_config = False
        try:
            generation.save_pretrained(folder)
        except ValueError:  # transformers loads settings that it refuses to save
            plain = type(generation)(eos_token_id=sorted(chat.stop_ids), pad_token_id=chat.pad_id)
            plain.save_pretrained(folder)

    def export(self, folder: Path) -> dict[str, Path]:
        """What was trained, into the run's folder. Returns each new folder, by its name."""
        rates = {
            name: learner.optimizer.cfg.lr
            for name, learner in self.trained.items()
            if learner.optimizer and learner.has_moved
        }
        cfg = self.job.cfg
        dtype = saved_dtype(cfg.model, cfg.lora, self._weights.dtype)
        has_adapter = cfg.lora.rank and self.job.needs.can_generate
        written: dict[str, Path] = {}
        for name in worth_saving(rates) if self.job.steps else ["policy"]:
            made = [name] if name != "policy" else ["model", "adapter"] if has_adapter else ["model"]
            tensors = _gathered(self.trained[name], torch.float32 if cfg.lora.rank else dtype)
            try:
                if self._weights.ranks.is_main:
                    self._write(name, tensors, dtype, folder / made[0])
            except WriteFailed as error:
                raise UserError(f"{error}{_what_is_intact(folder, written)}") from error
            written |= {each: folder / each for each in made}
        return written

    def _write(self, name: str, tensors: Tensors, dtype: torch.dtype, to: Path) -> None:
        cfg = self.job.cfg
        with tempfile.TemporaryDirectory() as temporary:
            export = Export(Path(temporary), cfg.model, self._base, cfg.lora, dtype)
            with writing(to):
                self.write_model_files(export.files)
            (export.policy if name == "policy" else export.critic)(tensors, to)


def _gathered(learner: Learner, dtype: torch.dtype) -> Tensors:
    """Collective. Only the main rank keeps the weights."""
    ranks = learner.weights.ranks
    if learner.weights.sharded:
        ranks.barrier()  # the main rank may still be writing, for longer than a shard group would wait
    tensors = {key: buffer.cpu() for key, buffer in _stored_buffers(learner).items()}
    for key, master in learner.weights.masters.items():
        tensor = whole_tensor(master, ranks.device, dtype)
        if ranks.is_main:
            tensors[key] = tensor.cpu()
    return tensors


def _stored_buffers(learner: Learner) -> Tensors:
    module = learner.weights.module
    stored = module.state_dict().keys()
    return {name: buffer for name, buffer in module.named_buffers() if name in stored}


def _what_is_intact(folder: Path, written: dict[str, Path]) -> str:
    if written:
        return "".join(f" The {name} is in {path}." for name, path in written.items())
    if latest := latest_in(folder / "checkpoints"):
        command = f"padless export {shlex.quote(str(latest))} FOLDER"
        return f" The checkpoints are intact. To try elsewhere: {command}"
    return ""
