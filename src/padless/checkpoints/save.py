"""Saves a run's sharded checkpoints and, when it ends, its `model/`, `adapter/` and `critic/` folders.

A checkpoint is the folder `checkpoints/step_N/`, which appears by one rename and holds:

    state.json     the run's config and progress, a record of each optimizer, and the other files' checksums
    run_state_*    the tensors of the recipe's `run.state`, if it has any
    tensors/       trained weights and optimizer state, in torch.distributed.checkpoint's format
    model_files/   configs and tokenizer files, which an export needs beside the trained weights
"""

import math
import shlex
import shutil
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from padless.chat.tokenizer import ChatTokenizer
from padless.checkpoints.config_edits import set_image_settings
from padless.checkpoints.export import Exporter, WriteFailed, export_dtype, fp32_tensor_infos
from padless.checkpoints.load import (
    STATE,
    DamagedCheckpoint,
    SafeReader,
    checkpoint_step,
    checksums,
    explain_checkpoint_errors,
    find_damage,
    latest_checkpoint,
    list_checkpoints,
    parse_state,
    read_index,
    report_as_damage,
    require_intact,
    serialize_state,
)
from padless.checkpoints.migrate import upgrade_progress
from padless.checkpoints.model_files import ModelFiles
from padless.checkpoints.run_state import TENSOR_FILES
from padless.config import CheckpointConfig, RunConfig
from padless.errors import UserError
from padless.learner import Learner
from padless.logging.headline import RankingKey, ranking_key
from padless.model.fsdp import unshard_tensor
from padless.model.identity import ModelIdentity
from padless.model.multimodal import has_towers
from padless.model.parameters import frozen_adapters
from padless.model.stored_weights import StateDict
from padless.parallel.ranks import Ranks
from padless.paths import draft_folder, publish_drafts, write_atomically
from padless.terminal import warn

_DRAFT = ".partial"  # the name of a checkpoint while it is being written or deleted


@dataclass
class CheckpointManager:
    """Manages one run's `checkpoints/` folder. Every method but `latest` must be called on all ranks."""

    folder: Path
    cfg: CheckpointConfig
    ranks: Ranks
    evaluation: str = ""  # a digest of the evaluation settings; only checkpoints that share it are ranked
    _intact: set[Path] = field(default_factory=set)  # written or verified by this process
    _damaged: set[Path] = field(default_factory=set)  # never ranked or pruned. Main rank only
    # For each checkpoint, the bytes of its `state.json` and the `progress` entry parsed from them. Only the
    # main rank fills it.
    _progress_cache: dict[Path, tuple[bytes, dict[str, Any]]] = field(default_factory=dict)

    def save(
        self,
        step: int,
        state: dict[str, Any],
        tensors: StateDict,
        write_files: Callable[[Path], None],
        state_files: dict[str, bytes] | None = None,
    ) -> None:
        """Write the step's checkpoint, and prune older ones once it is complete.

        `write_files` is called on the main rank to fill `model_files/`. `state_files` are the files that
        `state` refers to, by name.
        """
        path = self.folder / f"step_{step:06d}"
        if self.ranks.is_main:
            shutil.rmtree(self.folder / _DRAFT, ignore_errors=True)  # a killed run may have left one
        with explain_checkpoint_errors(f"Cannot write {path}; earlier checkpoints are intact"):
            if not self.ranks.gather(path.exists())[0]:
                self._write(path, state, tensors, write_files, state_files or {})
                self._intact.add(path)
            elif self.ranks.is_main:  # the tensors are the same, but the step may have been evaluated since
                _replace_state(path, state, state_files or {})
        self._prune()
        self.ranks.barrier()

    def load(
        self, path: Path, tensors: StateDict | Callable[[], StateDict], optional: Collection[str] = ()
    ) -> None:
        """Load a checkpoint in place, whatever sharding it was saved with.

        The checksums are verified first, so a damaged checkpoint changes nothing. `tensors` may be a function
        that returns them, which is called after that. The tensors named in `optional` keep their values if
        the checkpoint lacks them.
        """
        require_intact(path, self.ranks)
        self._intact.add(path)
        tensors = tensors() if callable(tensors) else tensors
        with explain_checkpoint_errors(f"Cannot read {path}"):
            if optional:
                absent = set(optional) - read_index(path / "tensors").state_dict_metadata.keys()
                tensors = {name: tensor for name, tensor in tensors.items() if name not in absent}
            dcp.load(tensors, storage_reader=SafeReader(path / "tensors"), no_dist=self.ranks.size == 1)

    def latest(self) -> Path | None:
        return latest_checkpoint(self.folder)

    def best(self) -> Path | None:
        """Return the best intact checkpoint by the metric `checkpoint.best`, verified again on the disk."""
        self._intact.clear()  # it may have been written days ago
        best = self._find_best()
        return best[1] if best else None

    def is_best(self, metrics: dict[str, float]) -> bool:
        """Return whether a step with these metrics beats every saved checkpoint."""
        if not (self.cfg.best and self.cfg.best in metrics):
            return False
        best, key = self._find_best(), self._ranking_key(metrics)
        return self.ranks.gather(key is not None and (not best or key > best[0]))[0]

    def best_metrics(self) -> dict[str, float] | None:
        """Return the best checkpoint's step and `eval/` metrics, or None if there is no best one."""
        if not (best := self._find_best()):
            return None
        path = best[1]
        progress = self._progress_cache[path][1] if self.ranks.is_main else {}
        metrics = self.ranks.gather(progress)[0]["metrics"]
        held_out = {name: value for name, value in metrics.items() if name.startswith("eval/")}
        return {"step": checkpoint_step(path)} | held_out

    def find_stale_evaluations(self) -> dict[int, Path]:
        """Return, by step, the intact checkpoints that were evaluated under other evaluation settings."""
        stale = []
        if self.ranks.is_main:
            for path, progress in self._read_progress().items():
                was_evaluated = any(name.startswith("eval/") for name in progress["metrics"])
                if was_evaluated and progress["evaluation"] != self.evaluation:
                    stale.append(path)
        return {checkpoint_step(path): path for path in self.ranks.gather(stale)[0] if self._is_intact(path)}

    def replace_eval_metrics(self, path: Path, eval_metrics: dict[str, float]) -> dict[str, float]:
        """Replace the `eval/` metrics in a checkpoint's `state.json`, and return all its metrics."""
        metrics = {}
        if self.ranks.is_main:
            with explain_checkpoint_errors(f"Cannot write {path}"):
                state, files = parse_state(path)
                progress = state["progress"]
                metrics = {name: x for name, x in progress["metrics"].items() if not name.startswith("eval/")}
                metrics |= eval_metrics
                progress |= {"metrics": metrics, "evaluation": self.evaluation}
                write_atomically(path / STATE, serialize_state(state, files))
        return self.ranks.gather(metrics)[0]

    def _write(
        self,
        path: Path,
        state: dict[str, Any],
        tensors: StateDict,
        write_files: Callable[[Path], None],
        state_files: dict[str, bytes],
    ) -> None:
        draft = self.folder / _DRAFT
        with draft_folder(draft) if self.ranks.is_main else nullcontext():
            self.ranks.barrier()
            dcp.save(tensors, checkpoint_id=draft / "tensors", no_dist=self.ranks.size == 1)
            # Each rank checksums the shard that it wrote, which is still in its machine's page cache.
            shards = self.ranks.gather(checksums(draft, draft.glob(f"tensors/__{self.ranks.rank}_*")))
            if self.ranks.is_main:
                write_files(draft / "model_files")
                for name, content in state_files.items():
                    (draft / name).write_bytes(content)
                others = [file for file in draft.rglob("*") if file.is_file() and file.suffix != ".distcp"]
                files = {name: checksum for shard in shards for name, checksum in shard.items()}
                files |= checksums(draft, others)
                (draft / STATE).write_text(serialize_state(state, files), encoding="utf-8")
                publish_drafts({draft: path})

    def _prune(self) -> None:
        """Delete all but the latest `checkpoint.keep` checkpoints and the best one."""
        if self.cfg.keep is None:
            return
        best = self._find_best()
        if self.ranks.is_main:
            for path in self._list_undamaged()[: -self.cfg.keep]:
                if not best or path != best[1]:
                    # Renamed first, so that a kill never leaves half a checkpoint under a step's name.
                    shutil.rmtree(path.rename(self.folder / _DRAFT))

    def _find_best(self) -> tuple[RankingKey, Path] | None:
        if not self.cfg.best:
            return None
        ranked = self._rank_checkpoints() if self.ranks.is_main else []
        for key, path in self.ranks.gather(ranked)[0]:
            if self._is_intact(path):
                return key, path
        return None

    def _rank_checkpoints(self) -> list[tuple[RankingKey, Path]]:
        """Sort the checkpoints from best to worst by `checkpoint.best`. A tie goes to the earlier step.

        Checkpoints that lack that metric, or were evaluated under other settings, are left out.
        """
        ranked = []
        for path, progress in self._read_progress().items():
            if progress["evaluation"] == self.evaluation and (key := self._ranking_key(progress["metrics"])):
                ranked.append((key, path))
        return sorted(ranked, key=lambda pair: pair[0], reverse=True)

    def _ranking_key(self, metrics: dict[str, float]) -> RankingKey | None:
        """Return a step's sort key, or None if its `checkpoint.best` metric is missing or NaN."""
        assert self.cfg.best
        is_missing = math.isnan(metrics.get(self.cfg.best, math.nan))
        return None if is_missing else ranking_key(self.cfg.best, metrics)

    def _read_progress(self) -> dict[Path, dict[str, Any]]:
        """Return the `progress` entry of each undamaged `state.json`, in step order.

        The files are read on every call, so that if the best checkpoint is corrupted during a run, a later
        one can become the best. A file is parsed again only if it has changed.
        """
        cache = {}
        for path in self._list_undamaged():
            try:
                with report_as_damage(STATE):
                    content = (path / STATE).read_bytes()
                entry = self._progress_cache.get(path)
                if not entry or entry[0] != content:
                    entry = content, upgrade_progress(parse_state(path)[0]["progress"])
                cache[path] = entry
            except (DamagedCheckpoint, UserError) as reason:
                self._mark_damaged(path, str(reason))
        self._progress_cache = cache
        return {path: progress for path, (_, progress) in cache.items()}

    def _list_undamaged(self) -> list[Path]:
        return [path for path in list_checkpoints(self.folder) if path not in self._damaged]

    def _is_intact(self, path: Path) -> bool:
        if path not in self._intact and (reason := find_damage(path, self.ranks)):
            self._mark_damaged(path, reason)
            return False
        self._intact.add(path)
        return True

    def _mark_damaged(self, path: Path, reason: str) -> None:
        if self.ranks.is_main:
            self._damaged.add(path)
            warn(
                f"{path} is damaged: {reason}. It is left in place, and the best is chosen among the others."
            )


def _replace_state(checkpoint: Path, state: dict[str, Any], state_files: dict[str, bytes]) -> None:
    """Replace a checkpoint's `state.json` and the files that it refers to, in one atomic change."""
    files = parse_state(checkpoint)[1]
    outdated = [file for file in checkpoint.glob(TENSOR_FILES) if file.name not in state_files]
    for name, content in state_files.items():
        if not (checkpoint / name).exists():  # its name has a hash of its content
            write_atomically(checkpoint / name, content)
    if files is not None:
        files = {name: checksum for name, checksum in files.items() if checkpoint / name not in outdated}
        files |= checksums(checkpoint, (checkpoint / name for name in state_files))
    write_atomically(checkpoint / STATE, serialize_state(state, files))
    for file in outdated:
        file.unlink()


def checkpoint_tensors(learners: dict[str, Learner], records: dict[str, Any] | None = None) -> StateDict:
    """Return the tensors that a checkpoint stores: trained weights, optimizer state and the policy's buffers.

    The result holds the live tensors, not copies. To load a checkpoint into them, pass its optimizers'
    `records`, which the optimizers take on.
    """
    tensors = StateDict()
    for name, learner in learners.items():
        if learner.optimizer:
            state = learner.optimizer.restore(records[name]) if records else learner.optimizer.state()
            state |= {f"weight/{key}": p for key, p in frozen_adapters(learner.weights.module).items()}
            tensors |= {f"{name}/{key}": tensor for key, tensor in state.items()}
    buffers = persistent_buffers(learners["policy"])
    return tensors | {f"policy/weight/{key}": buffer for key, buffer in buffers.items()}


def persistent_buffers(learner: Learner) -> StateDict:
    """Return the model's buffers that are part of its `state_dict`, such as a router's bias."""
    module = learner.weights.module
    persistent = module.state_dict().keys()
    return {name: buffer for name, buffer in module.named_buffers() if name in persistent}


def models_to_export(learning_rates: dict[str, float]) -> list[str]:
    """Return the names of the models to export, given the learning rate of each updated model.

    These are the models with a non-zero learning rate, or all of them if none has one.
    """
    return [name for name, lr in learning_rates.items() if lr] or list(learning_rates)


class RunExporter:
    """Gathers a run's trained weights from all ranks, and exports them on the main rank.

    `base` holds the content hashes of the model that the run started from. `learners` is not read until the
    export, so a recipe may add a critic to that dict later.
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
        """Export the models that training changed, and return the new folders by name.

        All ranks must call it. A run of zero steps (`has_steps` is false) exports its policy as loaded.
        """
        cfg, ranks = self._cfg, self._policy.ranks
        learning_rates = {
            name: learner.optimizer.cfg.lr
            for name, learner in self._learners.items()
            if learner.optimizer and learner.has_moved
        }
        dtype = export_dtype(cfg.model, cfg.lora, self._policy.dtype)
        gather_dtype = torch.float32 if cfg.lora.rank else dtype
        # Some tensors are stored in fp32 and must stay so. They are recognised by their size here, because
        # their names in the starting model's files are not worked out until the export.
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
        # A LoRA export reloads the starting model anyway, so it can read the tensors that training does not
        # load (such as a vision encoder's) at that time.
        files = ModelFiles.from_source(source, not self._cfg.lora.rank, keeps_towers=has_towers(model))
        if image_kwargs := self._cfg.data.image_kwargs:
            set_image_settings(files.files, dict(image_kwargs))
        return files.apply_run_changes(source, model, tokenizer, set(chat.stop_ids), self._policy.dtype)


def _gather_state_dict(learner: Learner, dtype: torch.dtype, fp32_sizes: set[int]) -> StateDict:
    """Gather one model's full trained weights onto the main rank's CPU. All ranks must call it.

    Vectors, and matrices whose number of elements is in `fp32_sizes`, stay in fp32.
    """
    ranks = learner.weights.ranks
    if learner.weights.sharded:
        ranks.barrier()  # the main rank may still be writing, for longer than a shard group would wait
    tensors = {key: buffer.cpu() for key, buffer in persistent_buffers(learner).items()}
    for key, master in (learner.weights.masters | frozen_adapters(learner.weights.module)).items():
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
