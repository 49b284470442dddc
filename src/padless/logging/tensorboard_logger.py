"""Mirrors `metrics.jsonl` as TensorBoard event files in the run's folder."""

from pathlib import Path

from padless.terminal import printable

SUFFIX = ".padless"  # tells padless's event files from those that a user's own code writes there


class TensorBoardLogger:
    """Writes every metric as a TensorBoard scalar."""

    def __init__(self, folder: Path, description: str, earlier: list[dict[str, float]]) -> None:
        """Start new event files in `folder`, and write `earlier`, a resumed run's metrics so far, to them."""
        from torch.utils.tensorboard import SummaryWriter

        # Rewrite all events, because a resume may repeat steps and TensorBoard cannot delete an event.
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
