"""`Logger`, which sends a run's metrics to its folder, to W&B or TensorBoard, and to the terminal."""

import os
import re
import secrets
import signal
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from padless.config import GenerateConfig, RunConfig
from padless.config.tree import KeyPath, get_nested, iter_leaves
from padless.data.columns import TEMPLATE_FIELD
from padless.errors import LogWriteError, UserError, first_line
from padless.logging.console import RunConsole
from padless.logging.files import METRICS, RunFolder, log_write_errors, read_history, sees_lock_file
from padless.logging.tensorboard_logger import TensorBoardLogger
from padless.logging.thumbnails import save_thumbnails
from padless.logging.wandb_logger import WandbLogger
from padless.parallel.ranks import Ranks

# Config keys whose values may show up in logged samples. So may those of any key that a recipe adds.
_QUOTABLE = frozenset({"system_prompt", "prompt_template", "template_kwargs", "env", "reward"})
_VARIABLE = re.compile(r"oc\.env:\s*(\w+)")
# A shorter variable, such as "5" or "en", occurs in text by chance, so it is not redacted on its own.
_SHORTEST_SECRET = 6


@dataclass(frozen=True)
class RunInfo:
    """What identifies a run in its logs: its recipe, overrides, folder and config."""

    recipe: str
    overrides: list[str]
    folder: Path
    sweep: Path | None  # the folder of the sweep that the run is a job of
    config: dict[str, Any] = field(default_factory=dict, kw_only=True)  # `${oc.env:...}` stays unresolved

    def error_for_log(self, error: BaseException) -> str:
        """Return an error's message for `run.json`, or just its type if it might quote a secret variable."""
        return type(error).__name__ if "oc.env" in f"{self.overrides}{self.config}" else first_line(error)


class Logger:
    """Logs one run. Every rank has a logger, and only the main rank's writes anything.

    As a context manager, it records on exit whether the run finished, stopped or failed.
    """

    def __init__(self, cfg: RunConfig, info: RunInfo, ranks: Ranks, reuses_folder: bool = False) -> None:
        self._cfg, self.info = cfg, info
        self.redact = Redaction(cfg, info.config)
        self.console = RunConsole(
            ranks.is_main, on_closed=lambda: setattr(ranks, "signal", ranks.signal or signal.SIGPIPE)
        )
        resuming = reuses_folder or bool(cfg.checkpoint.resume)
        self.folder = RunFolder(info.folder, resuming) if ranks.is_main else None
        self.metadata: dict[str, Any] = ranks.gather(self.folder.metadata if self.folder else {})[0]
        self.wandb: WandbLogger | None = None
        self.tensorboard: TensorBoardLogger | None = None
        self._samples_to_show: list[dict[str, Any]] = []
        self._opened = self.finished = False
        if not all(ranks.gather(sees_lock_file(info.folder))):
            raise UserError(f"All machines must share the run's folder, and not all can see {info.folder}.")

    def open(self, wandb_id: str | None, **entries: Any) -> str:
        """Mark the run as running, start W&B or TensorBoard, and return the run's W&B id.

        A resumed run passes its earlier id. The keyword arguments go into `run.json`.
        """
        info, run_id = self.info, wandb_id or secrets.token_hex(4)
        fresh = {
            "overrides": info.overrides,
            "wandb_id": run_id,
            "status": "running",
            "error": None,
            "failed_in": None,
        }
        self.update_metadata(**fresh | entries)
        self._opened = True
        if self.folder and self._cfg.logger.name == "wandb":
            self.wandb = self._start_wandb(run_id, self._comparable_history() if wandb_id else None)
        if self.folder and self._cfg.logger.name == "tensorboard":
            description = "\n".join([info.recipe, *info.overrides])
            with log_write_errors(f"TensorBoard's events in {info.folder}"):
                self.tensorboard = TensorBoardLogger(info.folder, description, self.folder.history())
        return run_id

    def _comparable_history(self) -> list[dict[str, float]]:
        """Return the logged metrics, minus evaluations from before a resume changed the eval settings."""
        first = self.metadata["comparable_from"]
        return [
            {key: x for key, x in line.items() if line["step"] >= first or not key.startswith("eval/")}
            for line in read_history(self.info.folder)
        ]

    def _start_wandb(self, run_id: str, earlier: list[dict[str, float]] | None) -> WandbLogger:
        info, settings = self.info, self._cfg.logger
        # A sweep's job that is resumed on its own stays in that sweep's W&B group.
        sweep = f"{info.recipe} {info.sweep.name}" if info.sweep else self.metadata.get("wandb_sweep")
        self.update_metadata(wandb_sweep=sweep)
        words = [settings.run_name or info.recipe]
        if sweep or not settings.run_name:
            words += [text for text in info.overrides if not text.startswith(("logger", "checkpoint.resume"))]
        name = " ".join(words)
        return WandbLogger(settings, info.folder, run_id, name, settings.group or sweep, info.config, earlier)

    def print_summary(self, rows: dict[str, str]) -> None:
        """Print the start-up summary: the given rows, and where the logs go."""
        log = "\n".join([str(self.info.folder), *([self.wandb.status] if self.wandb else [])])
        self.console.print_table(rows | {"log": log})

    def update_metadata(self, **entries: Any) -> None:
        """Merge entries into the run's metadata and its `run.json`."""
        self.metadata |= entries
        if self.folder:
            self.folder.update_metadata(**entries)

    def write_samples(self, file: str, rows: list[dict[str, Any]]) -> None:
        """Append samples, with secrets redacted, to a JSONL log. The next `write` sends a few to W&B."""
        if self.folder:
            save_thumbnails(rows, self.folder.path, file)
        rows = self.redact(rows)
        self._samples_to_show = self._samples_to_show or rows
        if self.folder:
            self.folder.append(file, rows)

    def write(self, metrics: dict[str, float]) -> None:
        """Log one step's metrics everywhere."""
        if self.folder:
            self.folder.append(METRICS, [metrics])
        if self.wandb:
            self.wandb.log(metrics, self._samples_to_show)
        if self.tensorboard:
            with log_write_errors(f"TensorBoard's events in {self.info.folder}"):
                self.tensorboard.log([metrics])
        self._samples_to_show = []
        self.console.show_step(metrics)

    def __enter__(self) -> "Logger":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.console.stop()
        if self._opened and self.folder:
            with suppress(LogWriteError):  # a failed write must not hide the error that ended the run
                if isinstance(error, Exception):
                    self.folder.record_end(status="failed", error=self.info.error_for_log(error))
                else:
                    self.folder.record_end(status="finished" if self.finished else "stopped")
        if self.wandb:
            self.wandb.finish(not self.finished)
        if self.folder:
            if self.tensorboard:
                with suppress(OSError):
                    if self._cfg.dry_run:  # a dry run writes its steps straight to the folder
                        self.tensorboard.log(self.folder.history())
                    self.tensorboard.finish()
            self.folder.close()


class Redaction:
    """Hides environment variables in logged samples, by putting `${oc.env:NAME}` back for their values."""

    def __init__(self, cfg: RunConfig, stored: dict[str, Any]) -> None:
        """Find the secrets by comparing `cfg` with `stored`, the same config with `${...}` unresolved."""
        resolved, self._replacements = asdict(cfg), dict[str, str]()
        for key, written in iter_leaves(stored):
            if (value := get_nested(resolved, key)) == written or not _is_quotable(key, cfg):
                continue
            for name in _VARIABLE.findall(str(written)):
                self._add(os.environ.get(name, ""), f"${{oc.env:{name}}}")
            if isinstance(value, str) and isinstance(written, str):
                self._add(value, written)
                # A prompt template's fields get filled in, so also redact the text between its fields.
                pieces, written_pieces = (TEMPLATE_FIELD.split(text)[::2] for text in (value, written))
                if len(pieces) == len(written_pieces):
                    for piece, written_piece in zip(pieces, written_pieces):
                        self._add(piece, written_piece)
        longest_first = sorted(self._replacements, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)))

    def __call__(self, value: Any) -> Any:
        """Return a redacted copy of a JSON value, or the value itself if there is nothing to redact."""
        if not self._replacements:
            return value
        if isinstance(value, str):
            return self._pattern.sub(lambda match: self._replacements[match[0]], value)
        if isinstance(value, dict):
            return {key: self(item) for key, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list | tuple) else value

    def _add(self, text: str, replacement: str) -> None:
        if len(text) >= _SHORTEST_SECRET and text != replacement:
            self._replacements[text] = replacement


def _is_quotable(key: KeyPath, cfg: RunConfig) -> bool:
    schema = GenerateConfig if isinstance(cfg, GenerateConfig) else RunConfig
    built_in = {"loss", *(spec.name for spec in fields(schema))}
    return not _QUOTABLE.isdisjoint(key) or key[0] not in built_in
