"""Where a run's figures go: its folder, W&B and the terminal. Silent on all ranks but the main one."""

import secrets
from dataclasses import asdict
from typing import Any

from padless.config import RunConfig
from padless.errors import UserError
from padless.ranks import Ranks
from padless.run.display import Display
from padless.run.folder import METRICS, Launch, RunFolder, is_in_use
from padless.run.wandb_logger import WandbLogger


class Journal:
    def __init__(self, cfg: RunConfig, launch: Launch, ranks: Ranks) -> None:
        self._cfg, self.launch = cfg, launch
        self.display = Display(shown=ranks.is_main)
        self.folder = RunFolder(launch.folder, bool(cfg.checkpoint.resume)) if ranks.is_main else None
        self.facts: dict[str, Any] = ranks.gather(self.folder.facts if self.folder else {})[0]
        self.wandb: WandbLogger | None = None
        if not all(ranks.gather(is_in_use(launch.folder))):
            raise UserError(f"All machines must share the run's folder, and not all can see {launch.folder}.")

    def open(self, wandb_id: str | None, **facts: Any) -> str:
        """Returns the run's W&B id, which is new unless a resumed run brings its own."""
        launch, run_id = self.launch, wandb_id or secrets.token_hex(4)
        self.describe(overrides=launch.overrides, wandb_id=run_id, **facts)
        if self.folder and self._cfg.logger.name == "wandb":
            naming = [
                each for each in launch.overrides if not each.startswith(("logger", "checkpoint.resume"))
            ]
            name, group = (
                " ".join([launch.recipe, *naming]),
                f"{launch.recipe} {launch.sweep.name}" if launch.sweep else None,
            )
            self.wandb = WandbLogger(
                self._cfg.logger, launch.folder, run_id, name, group, asdict(self._cfg), bool(wandb_id)
            )
        return run_id

    def introduce(self, choices: dict[str, str]) -> None:
        log = "\n".join([str(self.launch.folder), *([self.wandb.status] if self.wandb else [])])
        self.display.facts(choices | {"log": log})

    def describe(self, **facts: Any) -> None:
        self.facts |= facts
        if self.folder:
            self.folder.describe(**facts)

    def write(self, metrics: dict[str, float], samples: dict[str, list[dict[str, Any]]]) -> None:
        """`samples` maps a file's name to its new rows."""
        if self.folder:
            for name, rows in (samples | {METRICS: [metrics]}).items():
                self.folder.append(name, rows)
        if self.wandb:
            self.wandb.log(metrics, next(filter(None, samples.values()), []))
        self.display.step(metrics)

    def close(self, failed: bool) -> None:
        self.display.stop()
        if self.wandb:
            self.wandb.finish(failed)
        if self.folder:
            self.folder.close()
