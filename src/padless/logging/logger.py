"""Where a run's figures go: its folder, W&B or TensorBoard, and the terminal. Only the main rank writes."""

import secrets
import signal
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from padless.config import RunConfig
from padless.errors import LogWriteError, UserError, first_line
from padless.logging.console import RunConsole
from padless.logging.files import METRICS, RunFolder, is_in_use, log_write_errors, read_history
from padless.logging.redaction import Redaction
from padless.logging.tensorboard_logger import TensorBoardLogger
from padless.logging.wandb_logger import WandbLogger
from padless.parallel.ranks import Ranks


@dataclass(frozen=True)
class RunInfo:
    """What the logs say a run is."""

    recipe: str
    overrides: list[str]
    folder: Path
    sweep: Path | None
    config: dict[str, Any] = field(default_factory=dict, kw_only=True)  # with no variable of the environment

    def storable(self, error: BaseException) -> str:
        """An error's words, unless they might quote a variable of the environment."""
        return type(error).__name__ if "oc.env" in f"{self.overrides}{self.config}" else first_line(error)


class Logger:
    def __init__(self, cfg: RunConfig, info: RunInfo, ranks: Ranks) -> None:
        self._cfg, self.info = cfg, info
        self.redacted = Redaction(cfg, info.config)
        self.console = RunConsole(
            ranks.is_main, on_closed=lambda: setattr(ranks, "signal", ranks.signal or signal.SIGPIPE)
        )
        self.folder = RunFolder(info.folder, bool(cfg.checkpoint.resume)) if ranks.is_main else None
        self.facts: dict[str, Any] = ranks.gather(self.folder.facts if self.folder else {})[0]
        self.wandb: WandbLogger | None = None
        self.tensorboard: TensorBoardLogger | None = None
        self._samples_to_show: list[dict[str, Any]] = []
        self._opened = self.finished = False
        if not all(ranks.gather(is_in_use(info.folder))):
            raise UserError(f"All machines must share the run's folder, and not all can see {info.folder}.")

    def open(self, wandb_id: str | None, **facts: Any) -> str:
        """Returns the run's W&B id, which is new unless a resumed run brings its own."""
        info, run_id = self.info, wandb_id or secrets.token_hex(4)
        fresh = {
            "overrides": info.overrides,
            "wandb_id": run_id,
            "status": "running",
            "error": None,
            "failed_in": None,
        }
        self.describe(**fresh | facts)
        self._opened = True
        if self.folder and self._cfg.logger.name == "wandb":
            self.wandb = self._start_wandb(run_id, self._comparable_history() if wandb_id else None)
        if self.folder and self._cfg.logger.name == "tensorboard":
            description = "\n".join([info.recipe, *info.overrides])
            with log_write_errors(f"TensorBoard's events in {info.folder}"):
                self.tensorboard = TensorBoardLogger(info.folder, description, self.folder.history())
        return run_id

    def _comparable_history(self) -> list[dict[str, float]]:
        """Without the held-out figures from before a resume changed the evaluation."""
        first = self.facts["comparable_from"]
        return [
            {key: x for key, x in line.items() if line["step"] >= first or not key.startswith("eval/")}
            for line in read_history(self.info.folder)
        ]

    def _start_wandb(self, run_id: str, earlier: list[dict[str, float]] | None) -> WandbLogger:
        info, settings = self.info, self._cfg.logger
        # A sweep's job that is resumed on its own is still one of that sweep.
        sweep = f"{info.recipe} {info.sweep.name}" if info.sweep else self.facts.get("wandb_sweep")
        self.describe(wandb_sweep=sweep)
        naming = [each for each in info.overrides if not each.startswith(("logger", "checkpoint.resume"))]
        name = " ".join(
            [settings.run_name or info.recipe, *(naming if sweep or not settings.run_name else [])]
        )
        return WandbLogger(settings, info.folder, run_id, name, settings.group or sweep, info.config, earlier)

    def introduce(self, choices: dict[str, str]) -> None:
        log = "\n".join([str(self.info.folder), *([self.wandb.status] if self.wandb else [])])
        self.console.facts(choices | {"log": log})

    def describe(self, **facts: Any) -> None:
        self.facts |= facts
        if self.folder:
            self.folder.describe(**facts)

    def write_samples(self, file: str, rows: list[dict[str, Any]]) -> None:
        """W&B shows a step's first samples, with its metrics."""
        rows = self.redacted(rows)
        self._samples_to_show = self._samples_to_show or rows
        if self.folder:
            self.folder.append(file, rows)

    def write(self, metrics: dict[str, float]) -> None:
        if self.folder:
            self.folder.append(METRICS, [metrics])
        if self.wandb:
            self.wandb.log(metrics, self._samples_to_show)
        if self.tensorboard:
            with log_write_errors(f"TensorBoard's events in {self.info.folder}"):
                self.tensorboard.log([metrics])
        self._samples_to_show = []
        self.console.step(metrics)

    def __enter__(self) -> "Logger":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.console.stop()
        if self._opened and self.folder:
            with suppress(LogWriteError):  # which must not hide the error that ended the run
                if isinstance(error, Exception):
                    self.folder.describe_end(status="failed", error=self.info.storable(error))
                else:
                    self.folder.describe_end(status="finished" if self.finished else "stopped")
        if self.wandb:
            self.wandb.finish(not self.finished)
        if self.folder:
            if self.tensorboard:
                with suppress(OSError):
                    if self._cfg.dry_run:  # which writes its whole plan straight to the folder
                        self.tensorboard.log(self.folder.history())
                    self.tensorboard.finish()
            self.folder.close()
