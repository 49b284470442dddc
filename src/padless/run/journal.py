"""Where a run's figures go: its folder, W&B and the terminal. Silent on all ranks but the main one."""

import secrets
import signal
from contextlib import suppress
from typing import Any

from padless.config import RunConfig
from padless.errors import UserError
from padless.parallel.ranks import Ranks
from padless.run.display import Display
from padless.run.folder import METRICS, RunFolder, is_in_use
from padless.run.launch import Launch
from padless.run.wandb_logger import WandbLogger


class Journal:
    def __init__(self, cfg: RunConfig, launch: Launch, ranks: Ranks) -> None:
        self._cfg, self.launch = cfg, launch
        self.display = Display(
            ranks.is_main, on_closed=lambda: setattr(ranks, "signal", ranks.signal or signal.SIGPIPE)
        )
        self.folder = RunFolder(launch.folder, bool(cfg.checkpoint.resume)) if ranks.is_main else None
        self.facts: dict[str, Any] = ranks.gather(self.folder.facts if self.folder else {})[0]
        self.wandb: WandbLogger | None = None
        self._samples_to_show: list[dict[str, Any]] = []
        self._opened = self.finished = False
        if not all(ranks.gather(is_in_use(launch.folder))):
            raise UserError(f"All machines must share the run's folder, and not all can see {launch.folder}.")

    def open(self, wandb_id: str | None, **facts: Any) -> str:
        """Returns the run's W&B id, which is new unless a resumed run brings its own."""
        launch, run_id = self.launch, wandb_id or secrets.token_hex(4)
        fresh = {
            "overrides": launch.overrides,
            "wandb_id": run_id,
            "status": "running",
            "error": None,
            "failed_in": None,
        }
        self.describe(**fresh | facts)
        self._opened = True
        if self.folder and self._cfg.logger.name == "wandb":
            naming = [
                each for each in launch.overrides if not each.startswith(("logger", "checkpoint.resume"))
            ]
            name, group = (
                " ".join([launch.recipe, *naming]),
                f"{launch.recipe} {launch.sweep.name}" if launch.sweep else None,
            )
            earlier = self.folder.history() if wandb_id else None
            self.wandb = WandbLogger(
                self._cfg.logger, launch.folder, run_id, name, group, launch.config, earlier
            )
        return run_id

    def introduce(self, choices: dict[str, str]) -> None:
        log = "\n".join([str(self.launch.folder), *([self.wandb.status] if self.wandb else [])])
        self.display.facts(choices | {"log": log})

    def describe(self, **facts: Any) -> None:
        self.facts |= facts
        if self.folder:
            self.folder.describe(**facts)

    def write_samples(self, file: str, rows: list[dict[str, Any]]) -> None:
        """W&B shows a step's first samples, with its metrics."""
        self._samples_to_show = self._samples_to_show or rows
        if self.folder:
            self.folder.append(file, rows)

    def write(self, metrics: dict[str, float]) -> None:
        if self.folder:
            self.folder.append(METRICS, [metrics])
        if self.wandb:
            self.wandb.log(metrics, self._samples_to_show)
        self._samples_to_show = []
        self.display.step(metrics)

    def __enter__(self) -> "Journal":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.display.stop()
        if self._opened:
            with suppress(OSError):  # which must not hide the error that ended the run
                if isinstance(error, Exception):
                    self.describe(status="failed", error=self.launch.storable(error))
                else:
                    self.describe(status="finished" if self.finished else "stopped")
        if self.wandb:
            self.wandb.finish(not self.finished)
        if self.folder:
            self.folder.close()
