"""An unknown key, flag or option is refused, with a hint at the right one."""

import re
import sys

import pytest

import padless
from padless.config.hints import ADVICE, EQUIVALENTS
from padless.config.keys import has_key
from padless.errors import UserError
from padless.launch.arguments import CommandLine
from padless.launch.recipe import load_recipe
from padless.launch.recipe_schema import list_bundled_recipes, read_bundled_schema
from padless.launch.typos import check_for_typos
from padless.paths import bundled
from tests.recipes.forked import Forked
from tests.recipes.lab import finish


def check(command):
    recipe, *arguments = command.split()
    check_for_typos(read_bundled_schema(recipe), CommandLine.parse(recipe, arguments))


def error_of(command):
    with pytest.raises(UserError) as caught:
        check(command)
    return str(caught.value)


@pytest.mark.parametrize(
    ("command", "hint"),
    [
        ("grpo learning_rate=1e-5", "For TRL's learning_rate, use optimizer.lr."),
        ("grpo +learning_rate=1e-5", "use optimizer.lr."),
        ("grpo ++train.learning_rate=1e-5", "use optimizer.lr."),
        ("generate top_p=0.9", "Did you mean rollout.top_p?"),
        ("generate max_new_tokens=9", "Did you mean rollout.max_new_tokens?"),
        ("generate lora=default", "give its folder as model.name_or_path"),
        ("grpo learnin_rate=1e-5", "use optimizer.lr."),
        ("grpo --learning_rate 1e-5", "use optimizer.lr."),
        ("grpo --learning-rate=1e-5", "use optimizer.lr."),
        ("grpo --optimizer.lr 1e-5", "Write optimizer.lr=<value>."),
        ("grpo actor_rollout_ref.rollout.n=8", "For verl's rollout.n, use rollout.group_size."),
        ("grpo +actor_rollout_ref.actor.optim.lr=1e-6", "use optimizer.lr."),
        ("grpo data.train_files=a.parquet", "use data=file data.path."),
        ("sft per_device_train_batch_size=4", "Set train.batch_size"),
        ("sft warmup_ratio=0.1", "use scheduler.warmup_ratio."),
        ("grpo optimizer.lrr=1e-5", "Did you mean optimizer.lr?"),
        ("grpo optimiser.lr=1e-5", "Did you mean optimizer.lr?"),
        ("grpo lr=1e-5", "Did you mean optimizer.lr?"),
        ("grpo batchsize=4", "Did you mean train.batch_size?"),
        ("grpo model.name=x", "Did you mean model.name_or_path?"),
        ("grpo +optimizer={lrr:1}", "Did you mean optimizer.lr?"),
        ("grpo ~optimizer.lrr", "Did you mean optimizer.lr?"),
        ("grpo rollout.max_tokens=8", "Did you mean rollout.max_new_tokens?"),
        ("sft lora=true", "There is no option lora=true. The options of lora are default, none."),
        ("sft model=gpt2", "write model.name_or_path=gpt2."),
        ("grpo samplr=bucketed", "Did you mean sampler?"),
        (
            "grpo loss=gpso",
            "Did you mean loss=gspo? The options of loss are cispo, dapo, dr_grpo, grpo, gspo.",
        ),
        ("grpo reward=[f1,exactt]", "Did you mean reward=exact?"),
        ("grpo model=Qwen/Qwen3-8B", "write model.name_or_path=Qwen/Qwen3-8B."),
        ("sft data=rows.jsonl", "data=file data.path=rows.jsonl"),
        ("grpo -m loss=grpo,gpso", "Did you mean loss=gspo?"),
        ("grpo -m seed=1,2 learning_rate=1e-5,1e-6", "use optimizer.lr."),
        ("grpo -m learning_rate=interval(0,1)", "use optimizer.lr."),
        ("grpo learning_rate=1 --cfg job", "use optimizer.lr."),
        ("grpo loss.gamma=0.9", "Only these recipes have it: ppo."),
        ("sft beta=0.1", "use loss.beta, which only these recipes have: distill, dpo, grpo, kto, ppo."),
        ("sft env=tools", "Only these recipes have it: distill, generate, grpo, ppo."),
        ("sft loss=gspo", "Only these recipes have it: distill, dpo, grpo"),
        ("dpo loss=gspo", "loss=gspo is for the recipe grpo. The options of loss are apo_down, "),
        ("dpo loss=jsd", "loss=jsd is for the recipe distill. The options of loss are apo_down, "),
        ("kto -m loss=kto,ipo", "loss=ipo is for the recipe dpo."),
        ("grpo zzzz=1", "There is no key zzzz.\n"),
    ],
)
def test_a_typo_gets_a_short_hint(command, hint):
    error = error_of(command)
    assert hint in error and error.count("\n") == 1


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("learning_rate: 1e-5", "learning_rate (set in experiment/mine.yaml). For TRL's"),
        ("optimizer: {lrr: 1e-5}", "Did you mean optimizer.lr?"),
        ("defaults: [{override /loss: gpso}]", "Did you mean loss=gspo?"),
        ("hydra: {sweeper: {params: {learning_rate: '1,2'}}}", "use optimizer.lr."),
    ],
)
def test_a_typo_in_a_yaml_file_gets_a_hint(text, hint, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(f"# @package _global_\n{text}\n")
    assert hint in error_of(f"grpo --config-dir {tmp_path} experiment=mine")
    assert hint in error_of(f"grpo --config-dir {tmp_path} -m experiment=grpo_laptop,mine")


@pytest.mark.parametrize(
    "command",
    [
        "grpo loss=gspo reward=[f1,exact] +reward.weights.math=2 experiment=grpo_laptop debug=smoke",
        "sft data=mix +data.sources.a={path:a.csv} +data.template_kwargs.enable_thinking=false",
        "grpo -m loss=grpo,gspo sampler=glob(*) seed=range(3) hydra/launcher=joblib hydra.launcher.n_jobs=2",
        "sft --cfg job --resolve -p optimizer",
        "sft --multi seed=1,2",
        "sft seed=abc",  # not a typo in a name: Hydra's own message says it well
    ],
)
def test_valid_keys_and_options_pass_the_typo_check(command):
    check(command)


def test_options_from_hydras_search_path_pass_the_typo_check(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("# @package _global_\nseed: 3\n")
    check(f"sft hydra.searchpath=[file://{tmp_path}] experiment=mine")


def test_both_the_cli_and_the_python_api_give_typo_hints(tmp_path):
    command = [sys.executable, str(bundled("recipes") / "sft.py"), "learning_rate=1e-5"]
    result = finish(Forked(command, tmp_path), fails=True)
    assert result.returncode == 1 and result.stderr.startswith(
        "Error: There is no key learning_rate. For TRL"
    )
    with pytest.raises(UserError, match=r"use optimizer\.lr"):
        padless.train("sft", {"learning_rate": 1e-5, "hydra.run.dir": tmp_path / "run"})
    with pytest.raises(UserError, match=r"use optimizer\.lr"):
        load_recipe("sft").configure(["+learning_rate=1e-5"])


def test_every_key_and_option_that_a_hint_names_exists():
    schemas = [read_bundled_schema(name).schema for name in list_bundled_recipes()]
    named = " ".join(EQUIVALENTS).split() + re.findall(r"\w+[.=]\w[\w.]*\w", " ".join(ADVICE))
    for setting in set(named) - {"hydra.run.dir"}:
        key, _, value = setting.partition("=")
        assert any(has_key(schema, key) for schema in schemas), setting
        if value and "." not in key:
            assert (bundled("conf") / key / f"{value}.yaml").is_file(), setting


def test_each_trl_or_verl_key_has_one_hint_and_is_not_accepted():
    names = " ".join([*ADVICE.values(), *(" ".join(pair) for pair in EQUIVALENTS.values())]).split()
    assert len(names) == len(set(names))
    schema = read_bundled_schema("ppo").schema
    assert [name for name in names if has_key(schema, name)] == ["rollout.temperature"]  # the same in verl
