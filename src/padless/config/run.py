"""`RunConfig`, the schema that every recipe extends, with its evaluation, checkpoint and logger sections."""

from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from padless.config.data import DataConfig, SamplerConfig
from padless.config.env import EnvConfig
from padless.config.fields import Resume, choice, number, section, setting
from padless.config.model import LoraConfig, ModelConfig, TeacherConfig
from padless.config.reward import RewardConfig
from padless.config.rollout import EngineConfig, RolloutConfig
from padless.config.sources import DataSource, build_sources
from padless.config.train import (
    DistributedConfig,
    MicrobatchConfig,
    OptimizerConfig,
    PaddingConfig,
    SchedulerConfig,
    TrainConfig,
)
from padless.errors import UserError


@dataclass
class EvalConfig:
    """When and how held-out data is scored. Keep the fields' order: checkpoints store a hash of them."""

    every: int | None = number(
        50,
        at_least=0,
        help="Evaluate every this many steps, as well as before the first step and after the last. With 0 "
        "or null, evaluate only at the start and the end.",
    )
    temperature: float = number(0.0, at_least=0, help="The sampling temperature in evaluation. 0 is greedy.")
    top_k: int | None = number(
        None,
        at_least=1,
        help="In evaluation, sample only from this many likeliest tokens, as transformers does. It needs a "
        "temperature above 0. Training always samples from the whole distribution.",
    )
    top_p: float | None = number(
        None,
        above=0,
        help="In evaluation, sample only from the likeliest tokens that make up this probability, at most 1. "
        "It needs a temperature above 0.",
    )
    max_new_tokens: int | None = number(
        None,
        at_least=1,
        help="The most tokens in one reply in evaluation. null is `rollout.max_new_tokens`. A higher value "
        "drops no extra prompts: sequences may then exceed `data.max_length` by the difference, but must "
        "fit the model's context.",
    )
    samples: int = number(
        1,
        at_least=1,
        help="The number of completions for each held-out prompt. With several, `eval/pass@k` is logged.",
    )
    max_examples: int | None = number(
        None,
        at_least=0,
        help="The most held-out examples to evaluate, taken from the start. null evaluates all.",
    )
    reference: str | None = setting(
        None,
        help="With `eval_only=true`, the reference model for DPO's and KTO's metrics. null means the model "
        "that padless fine-tuned into the evaluated model, or the evaluated model itself if padless did not "
        "train it.",
    )
    sets: dict[str, Any] = setting(
        {},
        help="Further held-out datasets by name, each with its own metrics, as in "
        "`+eval.sets.hard={path:hard.jsonl}`. Each takes the keys of `data`, and `max_examples`, `reward` "
        "and `env`.",
    )

    def check(self) -> None:
        if self.samples > 1 and self.temperature == 0:
            raise UserError("eval.samples above 1 needs eval.temperature above 0: greedy samples are equal.")
        if self.top_p is not None and self.top_p > 1:
            raise UserError(f"eval.top_p is a probability, at most 1, not {self.top_p:g}.")
        for key in ("top_k", "top_p"):
            if getattr(self, key) is not None and self.temperature == 0:
                raise UserError(f"eval.{key} needs eval.temperature above 0: greedy decoding ignores it.")


@dataclass
class CheckpointConfig:
    """When checkpoints are saved, which are kept, and which one the run starts from."""

    every: int | None = number(
        100,
        at_least=0,
        help="Save a checkpoint every this many steps, and at the end. 0 or null saves only when the run is "
        "interrupted.",
    )
    keep: int | None = number(
        2, at_least=1, help="How many of the latest checkpoints to keep. null keeps all."
    )
    best: str | None = setting(
        None,
        help="A metric such as `eval/reward`. The checkpoint that is best by it is kept too, and is exported "
        "as `model/`. A loss is best when lowest, and the starting model is not a candidate.",
    )
    resume: str | None = setting(
        None,
        help="The folder of a run to resume from its latest checkpoint. `auto` resumes if there is a "
        "checkpoint and starts afresh otherwise, in `hydra.run.dir` or else in a folder named by a hash of "
        "the arguments.",
    )
    branch: str | None = setting(
        None, help="Another run's checkpoint from which to start a new run, whose settings may differ."
    )
    accept_new_data: bool = setting(False, help="Resume although the tokenised training data has changed.")
    accept_new_code: bool = setting(
        False, help="Resume although the reward, the environment, a teacher or your own recipe has changed."
    )


@dataclass
class LoggerConfig:
    """Where metrics go besides the run's `metrics.jsonl`."""

    name: str = choice(
        "local",
        "wandb",
        "tensorboard",
        help="Where metrics go besides `metrics.jsonl`. Set it with `logger=`.",
    )
    mode: str = choice(
        "auto",
        "online",
        "offline",
        "disabled",
        help="The W&B mode. `auto` and `online` follow `WANDB_MODE` if it is set, and otherwise go online if "
        "there is an API key.",
    )
    project: str = setting("padless", help="The W&B project.")
    entity: str | None = setting(None, help="The W&B user or team. null is your default one.")
    run_name: str | None = setting(
        None,
        help="The run's name in W&B. null names it after the recipe and the overrides. In a sweep, each "
        "job's overrides are added to the name.",
    )
    group: str | None = setting(
        None, help="The run's group in W&B. null puts the runs of each sweep in a group of their own."
    )
    tags: list[str] = setting([], help="The run's tags in W&B, as in `logger.tags=[baseline,lora]`.")

    def check(self) -> None:
        if self.name != "wandb" and (self.entity or self.project != LoggerConfig.project):
            raise UserError("logger.project and logger.entity need logger=wandb.")
        if self.name != "wandb" and (self.run_name or self.group or self.tags):
            raise UserError(
                "logger.run_name, logger.group and logger.tags need logger=wandb. "
                "With other loggers a run is named by its folder, hydra.run.dir."
            )
        if self.name == "tensorboard" and self.mode != "auto":
            raise UserError("logger.mode needs logger=wandb.")
        if self.name == "tensorboard" and not find_spec("tensorboard"):
            raise UserError("logger=tensorboard needs TensorBoard: pip install 'padless[tensorboard]'")


@dataclass
class DryRunConfig:
    """The hardware and completion lengths that `dry_run=true` assumes when it estimates a run's cost."""

    ranks: int | None = number(
        None,
        at_least=1,
        help="The number of ranks (processes) that `dry_run=true` assumes. null is the number launched.",
    )
    gpu_gib: float | None = number(
        None,
        above=0,
        help="The GiB of GPU memory that `dry_run=true` assumes, along with bf16 unless `train.precision` "
        "says otherwise. null uses this machine's device.",
    )
    completion_length: int | None = number(
        None,
        at_least=1,
        help="The length in tokens that `dry_run=true` assumes for each sampled completion. null spreads "
        "the lengths evenly up to `rollout.max_new_tokens`.",
    )


@dataclass
class RunConfig:
    """The keys that every recipe has. A recipe's schema adds its `loss`, and any keys of its own."""

    seed: int = number(
        0,
        at_least=0,
        below=2**32,
        help="The random seed for data order, generation, minibatches, LoRA and value-head initialisation, "
        "and the built-in toy datasets.",
    )
    dry_run: bool = setting(
        False,
        resume=Resume.NEVER,
        help="Estimate every step's padding and memory, without loading weights or training.",
    )
    eval_only: bool = setting(
        False,
        resume=Resume.NEVER,
        help="Evaluate the model without training it. If no data is held out, the training data is scored.",
    )
    model: ModelConfig = section(ModelConfig, resume=Resume.NEVER)
    lora: LoraConfig = section(LoraConfig, resume=Resume.NEVER)
    data: DataConfig = section(DataConfig, resume=Resume.SAME_DATA)
    sampler: SamplerConfig = section(SamplerConfig)
    padding: PaddingConfig = section(PaddingConfig, resume=Resume.FREE)
    microbatch: MicrobatchConfig = section(MicrobatchConfig, resume=Resume.FREE)
    train: TrainConfig = section(TrainConfig)
    optimizer: OptimizerConfig = section(OptimizerConfig)
    scheduler: SchedulerConfig = section(SchedulerConfig)
    rollout: RolloutConfig = section(RolloutConfig)
    engine: EngineConfig = section(EngineConfig, resume=Resume.FREE)
    env: EnvConfig = section(EnvConfig)
    reward: RewardConfig = section(RewardConfig)
    eval: EvalConfig = section(EvalConfig, resume=Resume.FREE)
    checkpoint: CheckpointConfig = section(CheckpointConfig, resume=Resume.FREE)
    distributed: DistributedConfig = section(DistributedConfig, resume=Resume.FREE)
    logger: LoggerConfig = section(LoggerConfig, resume=Resume.FREE)
    assume: DryRunConfig = section(DryRunConfig, resume=Resume.NEVER)

    def check(self) -> None:
        if self.dry_run and self.eval_only:
            raise UserError("Choose one of dry_run and eval_only.")
        if self.eval.reference and not self.eval_only:
            raise UserError(
                "eval.reference needs eval_only=true. In training, the reference is the starting model."
            )
        for key in ("resume", "branch"):
            if getattr(self.checkpoint, key) and (self.dry_run or self.eval_only):
                raise UserError(
                    f"checkpoint.{key} continues training; it cannot be used with dry_run or eval_only."
                )
        if self.data.source == "env" and not self.env.active:
            raise UserError("data=env takes its prompts from an environment. Choose one with env=.")
        self._check_data_sources()
        if self.engine.is_remote:
            self._check_vllm_sampling()
        if self.assume != DryRunConfig() and not self.dry_run:
            raise UserError("assume.* needs dry_run=true.")

    @classmethod
    def why_unused(cls, key: str) -> str | None:
        """Return an error message if a subclass has no use for this key or config group."""
        return None

    @property
    def teachers(self) -> dict[str, ModelConfig]:
        """The model settings of each `TeacherConfig` section in the schema, by the section's name."""
        return {
            name: replace(value.source, location=name)
            for name, value in vars(self).items()
            if isinstance(value, TeacherConfig)
        }

    @property
    def turn_discount(self) -> float | None:
        """`loss.turn_discount`, or None if the recipe's schema has no such key."""
        return getattr(getattr(self, "loss", None), "turn_discount", None)

    @cached_property
    def data_sources(self) -> dict[str, DataSource]:
        """All of the run's datasets by name: first those that it trains on, and then those of `eval.sets`."""
        run = DataSource("", self.data, self.reward, self.env, max_examples=self.eval.max_examples)
        return build_sources(run, self.eval.sets)

    def _check_data_sources(self) -> None:
        sources = self.data_sources.values()
        if all(source.is_eval_set for source in sources) and not (sources and self.eval_only):
            raise UserError("data=mix needs sources, such as '+data.sources.math={path:math.csv,weight:2}'.")
        for data in (source.data for source in sources if not source.is_eval_set):
            if data.streaming and self.sampler.name == "bucketed":
                raise UserError(
                    f"sampler=bucketed sorts the whole dataset by length, so it cannot go with "
                    f"{data.key('streaming')}. Use sampler=shuffled or sampler=sequential."
                )
        # `eval_only` turns on the f1 reward by default, so that alone does not count as the user's choice.
        has_reward = bool(self.reward.weights) and not (self.eval_only and self.reward.weights == {"f1": 1})
        for name, is_chosen in (("reward", has_reward), ("env", self.env.active)):
            if is_chosen and all(name in source.own_sections for source in sources):
                raise UserError(
                    f"No dataset would use the top-level {name} setting, since each has its own. "
                    f"Pass {name}=none, or set data.sources.<name>.{name}."
                )

    def _check_vllm_sampling(self) -> None:
        if self.rollout.cache_gib:
            raise UserError("rollout.cache_gib needs engine=local. A server sizes its own cache.")
        for key, value in (("rollout", self.rollout.temperature), ("eval", self.eval.temperature)):
            if value and not 0.01 <= value <= 2:
                raise UserError(
                    f"vLLM samples at temperatures from 0.01 to 2, and {key}.temperature is {value}."
                )
