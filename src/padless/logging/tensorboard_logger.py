"""A copy of `metrics.jsonl` as TensorBoard's events, in the run's folder."""

from pathlib import Path

from padless.terminal import printable

SUFFIX = ".padless"  # tells our events from those that a user's own code writes there


class TensorBoardLogger:
    def __init__(self, folder: Path, description: str, earlier: list[dict[str, float]]) -> None:
        """`earlier` is what a resumed run keeps of its metrics."""
        from torch.utils.tensorboard import SummaryWriter

        # Written afresh, since events cannot be taken back and a resume may repeat steps.
        for file in folder.glob(f"events.out.tfevents.*{SUFFIX}"):
            file.unlink()
        self._writer = SummaryWriter(str(folder), filename_suffix=SUFFIX)
        # TensorBoard renders Markdown, in which an indented line stays text.
        self._writer.add_text("run", "\n".join(f"    {printable(line)}" for line in description.splitlines()))
        self.log(earlier)

    def log(self, lines: list[dict[str, float]]) -> None:
        for metrics in lines:
            for name, value in metrics.items():
                if name != "step" and value is not None:
                    self._writer.add_scalar(name, value, int(metrics["step"]))
        self._writer.flush()

    def finish(self) -> None:
        self._writer.close()
