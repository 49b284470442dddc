"""Each key's help text and resume policy, for the bundled schemas and for a recipe's own."""

from dataclasses import dataclass, field, replace

import pytest

from padless.config import (
    DataConfig,
    EvalConfig,
    GRPOLossConfig,
    ModelConfig,
    Resume,
    RewardConfig,
    RunConfig,
    TeacherConfig,
    setting,
    validate,
)
from padless.config.keys import iter_keys, resume_policy
from padless.config.train import TrainConfig
from padless.errors import UserError
from padless.launch.recipe_schema import list_bundled_recipes, read_bundled_schema

LOCATIONS = ("name_or_path", "revision", "base", "base_revision")
FREE = (
    *("padding.", "microbatch.", "distributed.", "eval.", "checkpoint.", "logger.", "engine."),
    *("train.epochs", "train.precision", "train.gradient_checkpointing", "train.compile"),
    *("train.max_steps", "train.max_steps_without_signal", "model.save_precision", "rollout.cache_gib"),
    *(
        "reward.timeout",
        "reward.concurrency",
        "reward.url",
        "reward.api_key_env",
        "reward.max_retries",
        "reward.max_tokens",
    ),
    *("env.timeout", "env.concurrency", "env.main_thread", "env.max_failing_steps", "env.max_failed"),
)


def expected_policy(key):
    if key.startswith(FREE):
        return Resume.FREE
    if key in ("reward.path", "env.path") or key in [
        f"{s}.{k}" for s in ("model", "teacher") for k in LOCATIONS
    ]:
        return Resume.SAME_FILES
    if key in ("data.compat_version", "model.router_aux_loss_coef"):
        return Resume.BRANCH
    if key.startswith(("model.", "lora.", "assume.", "dry_run", "eval_only")):
        return Resume.NEVER
    return Resume.SAME_DATA if key.startswith("data.") else Resume.BRANCH


@pytest.mark.parametrize("recipe", list_bundled_recipes())
def test_every_key_has_help_text(recipe):
    keys = iter_keys(read_bundled_schema(recipe).schema)
    assert [key.name for key in keys if not key.help.endswith(".")] == []


@pytest.mark.parametrize("recipe", [name for name in list_bundled_recipes() if name != "generate"])
def test_the_keys_that_can_change_on_resume_match_earlier_releases(recipe):
    schema = read_bundled_schema(recipe).schema
    keys = [key.name for key in iter_keys(schema)]
    assert {key: resume_policy(schema, key) for key in keys} == {key: expected_policy(key) for key in keys}


@pytest.mark.parametrize(
    ("key", "policy"),
    [
        ("data.sources.math.path", Resume.SAME_DATA),
        ("data.sources.math.columns.prompt", Resume.SAME_DATA),
        ("data.sources.reward.path", Resume.SAME_DATA),  # a source that is named `reward`
        ("data.sources.math.weight", Resume.BRANCH),
        ("data.sources.math.reward", Resume.BRANCH),
        ("data.sources.math.reward.weights.f1", Resume.BRANCH),
        ("data.sources.math.reward.timeout", Resume.FREE),
        ("data.sources.game.env.path", Resume.SAME_FILES),
        ("data.template_kwargs.enable_thinking", Resume.SAME_DATA),
        ("eval.sets.hard.reward.weights.f1", Resume.FREE),
        ("reward.weights.exact", Resume.BRANCH),
        ("logger.removed_since", Resume.FREE),
        ("removed_since", Resume.BRANCH),
    ],
)
def test_dict_entries_and_removed_keys_inherit_their_sections_resume_rule(key, policy):
    assert resume_policy(RunConfig, key) is policy


@dataclass
class OwnTrain(TrainConfig):
    max_steps: int | None = 100
    noise: float = 0.0


@dataclass
class OwnEval(EvalConfig):
    verbose: bool = False


@dataclass
class OwnConfig(RunConfig):
    train: OwnTrain = field(default_factory=OwnTrain)
    eval: OwnEval = field(default_factory=OwnEval)
    judge: ModelConfig = field(default_factory=ModelConfig)
    expert: TeacherConfig = field(default_factory=TeacherConfig)
    scale: float = 1.0
    print_every: int = setting(10, help="Print this often.", resume=Resume.FREE)


def test_plain_dataclass_fields_added_by_a_recipe_get_default_resume_rules():
    policies = {
        "scale": Resume.BRANCH,
        "train.noise": Resume.BRANCH,
        "train.max_steps": Resume.FREE,
        "eval.verbose": Resume.FREE,
        "judge.name_or_path": Resume.BRANCH,
        "expert.name_or_path": Resume.SAME_FILES,
        "print_every": Resume.FREE,
    }
    assert {key: resume_policy(OwnConfig, key) for key in policies} == policies
    help_texts = {key.name: key.help for key in iter_keys(OwnConfig)}
    assert help_texts["scale"] == "" and help_texts["train.max_steps"].startswith("The number of steps")


def test_a_nested_section_reports_its_full_key_but_equals_a_top_level_one():
    reward = replace(RewardConfig(location="data.sources.math.reward"), timeout=60.0)
    assert (
        reward.key("path") == "data.sources.math.reward.path" and RewardConfig().key("path") == "reward.path"
    )
    assert reward == RewardConfig() and repr(reward) == repr(RewardConfig())
    eval_set = DataConfig(location="eval.sets.hard")
    assert (eval_set.key("eval_path"), eval_set.option("hub")) == ("eval.sets.hard.path", "source=hub")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"path": "a.csv", "subset": "x"}, "data.sources.a.subset needs source=hub."),
        ({"path": "a.csv", "encoding": "data.path"}, "a.encoding must be a text encoding, not 'data.path'."),
        ({"path": "a.csv", "reward": {"label": "x"}}, "data.sources.a.reward.label needs reward=model."),
        ({"env": {"name": "text", "path": "e.py", "max_turns": 0}}, "data.sources.a.env.max_turns must be"),
        ({"paht": "a.csv"}, "Did you mean `path`?"),
    ],
)
def test_an_error_in_a_mixed_dataset_names_its_full_config_key(entry, message):
    with pytest.raises(UserError) as caught:
        validate(RunConfig(data=DataConfig("mix", sources={"a": entry})))
    assert message in str(caught.value)


def test_a_teachers_messages_name_its_own_section():
    assert OwnConfig().teachers["expert"].key("base") == "expert.base"


def test_a_number_without_a_lower_bound_must_still_be_finite():
    with pytest.raises(UserError, match="entropy_coef must be finite, not -inf"):
        validate(GRPOLossConfig(entropy_coef=float("-inf")))
