"""Logs metrics and a table of samples to Weights & Biases."""

import os
import statistics
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from padless.chat.call_tree import tree_text
from padless.chat.readable import ImageLabel, dialogue_text, message_parts
from padless.config import LoggerConfig
from padless.errors import first_line
from padless.logging.headline import ranking_key
from padless.logging.thumbnails import find_thumbnail
from padless.terminal import console, printable

SAMPLE_COLUMNS = ("step", "prompt", "completion", "reward")
EPISODE_COLUMNS = ("step", "messages", "reward", "turns", "end", "tool_calls", "tool_errors")
SAMPLES_PER_STEP = 8
MAX_TABLE_ROWS = 512
STEPS_BETWEEN_TABLES = 20  # W&B uploads the entire table each time, as an artifact
WAIT_SECONDS = 20  # for an unresponsive server. This is less than torchrun waits after SIGTERM


class WandbLogger:
    """One W&B run. It never prompts for a login, and no W&B error stops training.

    `status` is a line for the user: the run's URL, or the reason why W&B is offline or disabled.
    """

    def __init__(
        self,
        settings: LoggerConfig,
        folder: Path,
        run_id: str,
        name: str,
        group: str | None,
        config: dict[str, Any],
        earlier: list[dict[str, float]] | None,  # a resumed run's metrics so far
    ) -> None:
        self.status = "W&B off"
        self._run: Any = None
        self._folder, self._warned = folder, False
        self._history = {int(metrics["step"]): metrics for metrics in earlier or ()}
        self._samples: deque[dict[str, Any]] = deque(maxlen=MAX_TABLE_ROWS)
        self._samples_changed = False
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        init_kwargs = {"dir": folder, "id": run_id, "name": name, "group": group, "config": config}
        try:
            self._start(settings, init_kwargs, resumed=earlier is not None)
        except Exception as error:
            self.status = f"W&B off ({_describe_error(error)})"

    def log(self, metrics: dict[str, float], samples: list[dict[str, Any]]) -> None:
        if self._run is None:
            return
        with self._warn_on_error():
            step = int(metrics["step"])
            self._history[step] = self._history.get(step, {}) | metrics
            for sample in samples[:SAMPLES_PER_STEP]:
                self._samples.append(_table_row(sample) | self._image_cell(sample))
                self._samples_changed = True
            # `step` is a metric, not W&B's own counter, which would drop the steps that a resume repeats.
            self._run.log(dict(metrics))
            if step % STEPS_BETWEEN_TABLES == 1:
                self._publish(step)

    def finish(self, failed: bool = False) -> None:
        if self._run is None:
            return
        with self._warn_on_error():
            if self._history:
                self._publish(max(self._history))
        with self._warn_on_error():
            self._run.finish(exit_code=int(failed))
        self._run = None

    def _start(self, settings: LoggerConfig, init_kwargs: dict[str, Any], resumed: bool) -> None:
        """Start the run online if that is wanted and possible, and otherwise offline."""
        import wandb

        def start(mode: Any) -> None:
            self._run = wandb.init(
                project=settings.project,
                entity=settings.entity,
                tags=settings.tags or None,
                mode=mode,
                resume="allow" if resumed and mode == "online" else None,
                allow_val_change=resumed,  # a resume may change the layout or the run's length
                reinit="finish_previous",
                settings=wandb.Settings(
                    console="off",  # capturing the terminal garbles the progress bar
                    silent=True,
                    init_timeout=WAIT_SECONDS,
                    finish_timeout=WAIT_SECONDS,
                ),
                **init_kwargs,
            )
            self._run.define_metric("step")
            self._run.define_metric("*", step_metric="step")

        mode, reason = settings.mode, f"logger.mode={settings.mode}"
        if mode in ("auto", "online"):
            mode, reason = wandb.setup().settings.mode, "WANDB_MODE"
        if mode == "disabled":
            self.status = f"W&B off ({reason})"
            return
        if mode not in ("offline", "dryrun"):
            try:
                if wandb.login(prompt=False, verify=False):
                    start("online")
                    self.status = f"W&B {self._run.url}"
                    return
                reason = "no API key"
            except Exception as error:
                reason = _describe_error(error)
        start("offline")
        self.status = f"W&B offline ({reason}): {Path(self._run.dir).parent}"

    def _image_cell(self, sample: dict[str, Any]) -> dict[str, Any]:
        """Return the column `image` with the sample's first image, or no column if it has no thumbnail."""
        import wandb
        from PIL import Image

        messages = sample.get("messages", sample.get("prompt"))
        for message in messages if isinstance(messages, list) else ():
            for _, text in message_parts(message):
                if isinstance(text, ImageLabel) and (file := find_thumbnail(self._folder, text.part)):
                    with Image.open(file) as image:  # W&B copies it, so it outlasts the thumbnail
                        return {"image": wandb.Image(image, file_type="jpeg")}
        return {}

    def _publish(self, step: int) -> None:
        """Update the run's summary, and upload the table of samples if it has changed."""
        import wandb

        self._run.summary.update(summary_metrics(list(self._history.values())))
        if self._samples_changed:
            self._samples_changed = False
            # In a mix, some rows may be episodes and others single completions.
            columns: list[Any] = list(dict.fromkeys(name for row in self._samples for name in row))
            table = wandb.Table(columns, [list(map(row.get, columns)) for row in self._samples])
            self._run.log({"step": step, "samples": table})

    @contextmanager
    def _warn_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._warned:
                console(stderr=True).print(
                    f"W&B failed ({_describe_error(error)}). metrics.jsonl is still complete."
                )
            self._warned = True


def summary_metrics(history: list[dict[str, float]]) -> dict[str, float]:
    """Return totals, medians and best values to sort runs by. W&B's own summary has only the last step."""

    def values(key: str) -> list[float]:
        return [metrics[key] for metrics in history if metrics.get(key) is not None]

    summary = {
        name: reduce(values(key))
        for name, key, reduce in (
            ("run/computed_tokens", "padding/computed_tokens", sum),
            ("run/pad_tokens", "padding/pad_tokens", sum),
            ("run/seconds_per_step", "time/step", statistics.median),
            ("run/tokens_per_s", "perf/tokens_per_s", statistics.median),
        )
        if values(key)
    }
    for name, key in (("run/best_eval_loss", "eval/loss"), ("run/best_eval_reward", "eval/reward")):
        if evaluated := [metrics for metrics in history if metrics.get(key) is not None]:
            summary[name] = max(evaluated, key=partial(ranking_key, key))[key]
    if summary.get("run/computed_tokens"):
        summary["run/padding_ratio"] = summary.get("run/pad_tokens", 0) / summary["run/computed_tokens"]
    return summary


def _table_row(sample: dict[str, Any]) -> dict[str, Any]:
    """Return a sample's row of the W&B samples table. Messages become text, as a column has one type."""
    columns, dialogue = (EPISODE_COLUMNS, "messages") if "messages" in sample else (SAMPLE_COLUMNS, "prompt")
    text = tree_text(sample["calls"]) if "calls" in sample else dialogue_text(sample[dialogue])
    return {name: sample[name] for name in (*columns, "error") if name in sample} | {dialogue: text}


def _describe_error(error: Exception) -> str:
    return printable(first_line(error))
