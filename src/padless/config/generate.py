"""`GenerateConfig`, the schema of `padless generate`."""

from dataclasses import asdict, dataclass
from fnmatch import fnmatch
from pathlib import Path

from padless.config.data import as_list
from padless.config.fields import Resume, choice, number, section, setting
from padless.config.rollout import RolloutConfig
from padless.config.run import RunConfig
from padless.config.train import TrainConfig
from padless.config.tree import get_nested, iter_leaves
from padless.errors import UserError

# The keys and sections of `RunConfig` that only training reads.
UNUSED_KEYS = (
    *("dry_run", "eval_only", "lora", "sampler", "microbatch", "optimizer", "scheduler", "eval", "assume"),
    *("model.save_precision", "model.router_aux_loss_coef", "rollout.forfeit", "engine.max_staleness"),
    *("train.max_steps", "train.epochs", "train.count_resampled", "train.minibatches", "train.update_epochs"),
    *("train.max_grad_norm", "train.gradient_checkpointing", "train.max_steps_without_signal"),
    *("checkpoint.every", "checkpoint.keep", "checkpoint.best", "checkpoint.resume", "checkpoint.branch"),
    *("checkpoint.accept_new_data", "model.freeze", "model.train_vision"),
)
_HINTS = {
    "lora": "To generate with an adapter, give its folder as model.name_or_path.",
    "checkpoint": "To go on after a stop, repeat the command.",
    "eval": "The keys under `rollout` say how to sample, and max_rows limits the rows.",
    "train": "It generates for each row once, or for the first max_rows.",
}


@dataclass
class GenerateRolloutConfig(RolloutConfig):
    """How `padless generate` samples. Nothing is trained, so it may decode greedily or filter tokens."""

    temperature: float = number(1.0, at_least=0, help="The sampling temperature. 0 is greedy.")
    top_k: int | None = number(None, at_least=1, help="Sample only from this many likeliest tokens.")
    top_p: float | None = number(
        None, above=0, help="Sample only from the likeliest tokens that make up this probability, at most 1."
    )
    forfeit: bool = False  # the lowest reward of a batch would depend on the batch size

    def check(self) -> None:
        super().check()
        if self.top_p is not None and self.top_p > 1:
            raise UserError(f"rollout.top_p is a probability, at most 1, not {self.top_p:g}.")
        if not self.temperature and (self.group_size > 1 or self.top_k or self.top_p):
            raise UserError(
                "rollout.temperature=0 is greedy, so it takes no rollout.group_size above 1, no "
                "rollout.top_k and no rollout.top_p."
            )


@dataclass
class GenerateBatchConfig(TrainConfig):
    """The `train` section of `padless generate`, whose batch size affects only speed."""

    batch_size: int | None = number(  # type: ignore[assignment]
        None,
        at_least=1,
        resume=Resume.FREE,
        help="The number of rows that are generated, over all ranks, between two writes to the output file. "
        "null picks enough to keep the engine busy.",
    )


@dataclass
class GenerateConfig(RunConfig):
    """The keys of `padless generate`: those of a recipe that affect generation, and what to write."""

    output: str | None = setting(
        None,
        resume=Resume.FREE,
        help="The JSONL file to write. If an earlier command left it unfinished, generation goes on there.",
    )
    keep: str = choice(
        "all",
        "best",
        help="Whether to write every sample, or each row's finished sample with the highest reward.",
    )
    min_reward: float | None = number(
        None,
        help="Write only finished samples with at least this reward. With null, `keep=best` leaves out just "
        "the samples that the built-in `math`, `exact` or `f1` reward scores 0.",
    )
    max_rows: int | None = number(
        None, at_least=1, help="Generate only for this many rows from the start of each dataset."
    )
    eval_only: bool = True  # the model is loaded frozen, without an optimizer or master weights
    train: GenerateBatchConfig = section(GenerateBatchConfig)
    rollout: GenerateRolloutConfig = section(GenerateRolloutConfig)

    @property
    def selects(self) -> bool:
        """Whether the reward decides which samples are written."""
        return self.keep == "best" or self.min_reward is not None

    @classmethod
    def why_unused(cls, key: str) -> str | None:
        if not any(f"{key}.".startswith(f"{unused}.") for unused in UNUSED_KEYS):
            return None
        hint = _HINTS.get(key.partition(".")[0], "")
        return f"{key} has no meaning for padless generate, which trains nothing. {hint}".rstrip()

    def check(self) -> None:
        defaults = asdict(GenerateConfig())
        for path, value in iter_leaves(asdict(self)):
            if value != get_nested(defaults, path) and (problem := self.why_unused(".".join(path))):
                raise UserError(problem)
        super().check()
        if not (self.output or "").endswith(".jsonl"):
            raise UserError("Name the JSONL file to write, as in output=samples.jsonl.")
        for source in self.data_sources.values():
            for name in (*as_list(source.data.path), *as_list(source.data.eval_path)):
                if _includes(str(name), str(self.output)):
                    raise UserError(
                        f"The data is read from {name}, which would include the output {self.output}. "
                        "Write the output elsewhere."
                    )
            if source.weight is not None:
                raise UserError(f"Remove {source.key}.weight: padless generate takes each row once.")
            if self.selects and not (source.reward.weights or source.env.active):
                key = "keep=best" if self.keep == "best" else "min_reward"
                where = f" for {source.key}" if source.name else ""
                raise UserError(
                    f"{key} needs a reward{where}: reward=math, exact or f1 against an answer column, "
                    "reward=file reward.path=<your function>, or reward=model."
                )


def _includes(data_path: str, file: str) -> bool:
    """Return whether `data_path`, a file, a folder or a glob, covers a file that may not exist yet."""
    data, path = (Path(name).expanduser().resolve() for name in (data_path, file))
    if "**" in data_path:
        return fnmatch(str(path), str(data).replace("**/", "*"))
    return any(place == data or place.match(str(data)) for place in (path, *path.parents))
