"""What `padless.train` returns."""

from dataclasses import dataclass, field
from pathlib import Path

from padless.logging.files import read_history
from padless.logging.headline import read_headline


@dataclass(frozen=True)
class Result:
    folder: Path
    model: Path | None  # None after a dry run or an evaluation
    adapter: Path | None  # under LoRA
    figure: float | None  # held out, of the model that was saved
    figure_name: str | None  # such as eval/reward
    metrics: dict[str, float] = field(repr=False)  # the last value of each
    history: list[dict[str, float]] = field(repr=False)  # one dict a step

    @classmethod
    def of(cls, folder: Path) -> "Result":
        history, figure = read_history(folder), read_headline(folder)
        model, adapter = (path if (path := folder / name).is_dir() else None for name in ("model", "adapter"))
        return cls(
            folder,
            model,
            adapter,
            figure.value if figure else None,
            figure.key if figure else None,
            {key: value for line in history for key, value in line.items()},
            history,
        )
